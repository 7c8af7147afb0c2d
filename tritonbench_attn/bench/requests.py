"""What `run` asks of its workers.

To measure one problem it sends Prepare, then each Stage and TakeSample for each backend, then
Finish and Release. The parent imports this module, so `_measurement` imports the worker's side.
"""

import functools
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, ClassVar

from tritonbench_attn.bench.entry import Facts, PlanEntry
from tritonbench_attn.bench.peaks import Peaks
from tritonbench_attn.bench.timers import Reading
from tritonbench_attn.compiler.figures import Compilation
from tritonbench_attn.config import RunConfig
from tritonbench_attn.launches.targets import TARGETS
from tritonbench_attn.problem import Problem
from tritonbench_attn.process.protocol import Request
from tritonbench_attn.reasons import Reason
from tritonbench_attn.results.row import Row

if TYPE_CHECKING:
    from tritonbench_attn.bench.measurement import Measurement
    from tritonbench_attn.process.session import Session


@functools.cache
def _measurement(session: "Session") -> "Measurement":
    from tritonbench_attn.bench.measurement import Measurement

    return Measurement(session)


@dataclass(frozen=True)
class RehearseProblem(Request[None]):
    """Has a worker that only compiles call a backend, in each configuration of its autotuners."""

    backend: str
    problem: Problem
    architecture: str

    def answer(self, session: "Session") -> None:
        from tritonbench_attn.compiler.dry_call import dry_call

        target = TARGETS[self.architecture]
        compilation = Compilation(
            self.backend, target, all_configs=True, with_listings=False, is_shared_out=True
        )
        with session.one_thread():
            dry_call(session, self.problem, compilation)


@dataclass(frozen=True)
class RequireTimer(Request[None]):
    """Refuses a timer that the device lacks."""

    config: RunConfig

    def answer(self, session: "Session") -> None:
        _measurement(session).require_timer(self.config)


@dataclass(frozen=True)
class FindPeaks(Request[Peaks | None]):
    dtypes: frozenset[str]
    is_thorough: bool = False  # if they have to be measured

    def answer(self, session: "Session") -> Peaks | None:
        return _measurement(session).find_peaks(self)


@dataclass(frozen=True)
class CountWork(Request[Facts]):
    problem: Problem

    def answer(self, session: "Session") -> Facts:
        return _measurement(session).count_work(self.problem)


@dataclass(frozen=True)
class Decide(Request[PlanEntry]):
    """Fills in whether the backend will run."""

    entry: PlanEntry
    is_named: bool  # by --only

    def answer(self, session: "Session") -> PlanEntry:
        return _measurement(session).decide(self.entry, is_named=self.is_named)


@dataclass(frozen=True)
class FindConfigs(Request[list[str]]):
    """Asks which configurations the backend's autotuners have for this problem."""

    entry: PlanEntry
    config: RunConfig

    def answer(self, session: "Session") -> list[str]:
        return _measurement(session).find_configs(self.entry, self.config)


@dataclass(frozen=True)
class Stopped:
    """The backend can go no further."""

    row: Row
    has_spoiled_worker: bool = False  # or the inputs that the worker's backends share


@dataclass(frozen=True)
class Prepare(Request[Reason | None]):
    """Makes the problem's inputs. The answer says why they do not fit, or is None."""

    entries: tuple[PlanEntry, ...]
    config: RunConfig
    is_only_worker: bool  # all of the problem's backends are in this one

    def answer(self, session: "Session") -> Reason | None:
        return _measurement(session).prepare(self)


class Stage(Enum):
    """What a backend goes through, in order. Its samples are taken after START_TIMER."""

    VERIFY = auto()
    NVTX = auto()  # with --nvtx, one call for ncu in place of all that follows
    START_TIMER = auto()
    OBSERVE = auto()  # finds its kernels, its memory, and any work that escaped the timer
    VERIFY_AGAIN = auto()
    TRACE = auto()  # with --profile


@dataclass(frozen=True)
class Advance(Request[Stopped | None]):
    backend: str
    stage: Stage

    def answer(self, session: "Session") -> Stopped | None:
        return _measurement(session).advance(self.backend, self.stage)


@dataclass(frozen=True)
class TakeSample(Request[Reading | Stopped | None]):
    """Times one call. The answer is None if the rest of its work would then time out."""

    backend: str

    is_between_samples: ClassVar[bool] = True

    def answer(self, session: "Session") -> Reading | Stopped | None:
        return _measurement(session).sample(self.backend)


@dataclass(frozen=True)
class Finish(Request[Row]):
    backend: str
    readings: list[Reading]

    def answer(self, session: "Session") -> Row:
        return _measurement(session).finish(self.backend, self.readings)


@dataclass(frozen=True)
class Release(Request[None]):
    """Frees the problem's tensors."""

    def answer(self, session: "Session") -> None:
        _measurement(session).release()
