"""All that passes between the parent and a worker. It is plain data, and needs no torch.

A `Request[T]` is answered with one T, and a `Stream[T]` with any number of them.
"""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Generic, NotRequired, TypedDict, TypeVar

from tritonbench_attn.bench.peaks import Peaks
from tritonbench_attn.bench.plan import Cost, PlanEntry
from tritonbench_attn.bench.timers import Reading
from tritonbench_attn.compiler.figures import Compilation, Inspection
from tritonbench_attn.config import CheckConfig, RunConfig
from tritonbench_attn.errors import RunError, UsageError
from tritonbench_attn.families.softmax.case import Case
from tritonbench_attn.gate.catalog import Outline
from tritonbench_attn.gate.causes import Diagnosis
from tritonbench_attn.results.records import Environment
from tritonbench_attn.results.row import Row
from tritonbench_attn.workloads.workload import CaptureRequest, Problem, Workload

T = TypeVar("T", covariant=True)
FILE = "the file"


class Request(Generic[T]):
    pass


class Stream(Generic[T]):
    pass


@dataclass(frozen=True)
class Reply(Generic[T]):
    value: T
    is_last: bool
    is_healthy: bool  # if not, the worker is replaced once it has answered
    imported: dict[str, str]  # since the last reply: see imports.py


@dataclass(frozen=True)
class Failure:
    """In place of a reply: an error to raise as it is, or the summary of any other."""

    error: UsageError | RunError | str


# What there is to run.


@dataclass(frozen=True)
class Installed:
    environment: Environment
    backends: tuple[str, ...]
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class Describe(Request[Installed]):
    """Asked before any user's code is loaded, as that may change the answer."""


@dataclass(frozen=True)
class Loaded:
    location: str  # of the file or module, as the user gave it
    flag: tuple[str, ...]  # which loads it again, from any folder; empty if no command can
    kernel: str | None  # the backend's name, for a --kernel
    backends: dict[str, str]  # each that it added, and where its function is defined
    has_operators: bool
    identity: dict[str, str]  # what tells it from other code under the same backend's name

    @property
    def digest(self) -> str | None:
        return self.identity.get(FILE)


@dataclass(frozen=True)
class Load(Request[Loaded]):
    spec: str
    is_kernel: bool


class OperatorEntry(TypedDict):
    name: str
    description: str
    flags: list[str]


class BackendEntry(TypedDict):
    """One that crashes its worker has only the two that are required."""

    name: str
    description: NotRequired[str]
    fwd_only: NotRequired[bool]
    dtypes: NotRequired[list[str]]
    features: NotRequired[list[str]]
    limits: NotRequired[list[str]]
    unavailable: str | None


@dataclass(frozen=True)
class ListOperators(Request[list[OperatorEntry]]):
    pass


@dataclass(frozen=True)
class ListBackend(Request[BackendEntry]):
    backend: str


# Planning.


@dataclass(frozen=True)
class BuildProblems(Request[list[Problem]]):
    workload: Workload
    with_gpu_sizes: bool = False  # whatever the device


@dataclass(frozen=True)
class RequireTimer(Request[None]):
    """Refuses a timer that the device lacks."""

    config: RunConfig


@dataclass(frozen=True)
class FindPeaks(Request[Peaks | None]):
    dtypes: frozenset[str]
    is_thorough: bool = False  # if they have to be measured


@dataclass(frozen=True)
class CountWork(Request[Cost]):
    problem: Problem


@dataclass(frozen=True)
class Decide(Request[PlanEntry]):
    """Fills in whether the backend will run."""

    entry: PlanEntry
    is_named: bool  # by --only


@dataclass(frozen=True)
class FindConfigs(Request[list[str]]):
    """Those that the backend's autotuners have for this problem."""

    entry: PlanEntry
    config: RunConfig


# Measuring one problem: Prepare, each Stage and Sample for each backend, Finish, Release.


@dataclass(frozen=True)
class Stopped:
    """The backend can go no further."""

    row: Row
    has_spoiled_worker: bool = False  # or the inputs that the worker's backends share


@dataclass(frozen=True)
class Prepare(Request[str | None]):
    """The answer is why the inputs do not fit, if they do not."""

    entries: tuple[PlanEntry, ...]
    config: RunConfig
    is_alone: bool  # no other worker takes part


class Stage(Enum):
    VERIFY = auto()
    NVTX = auto()
    START_TIMER = auto()
    PROFILE = auto()
    VERIFY_AGAIN = auto()
    TRACE = auto()


@dataclass(frozen=True)
class Advance(Request[Stopped | None]):
    backend: str
    stage: Stage


@dataclass(frozen=True)
class Sample(Request[Reading | Stopped | None]):
    """None: one more would put the rest of its work past the timeout."""

    backend: str


@dataclass(frozen=True)
class Finish(Request[Row]):
    backend: str
    readings: list[Reading]


@dataclass(frozen=True)
class Release(Request[None]):
    pass


# The other commands.


@dataclass(frozen=True)
class TrialRow:
    step: int
    row: Row
    is_final: bool  # if not, it is what to record should the worker die before the next


@dataclass(frozen=True)
class GateEnded:
    """Missing if the kernel leaves the device unusable."""


@dataclass(frozen=True)
class RunGate(Stream[Outline | TrialRow | GateEnded]):
    backend: str
    config: CheckConfig
    problems: tuple[Problem, ...]
    command: tuple[str, ...]
    first_step: int


@dataclass(frozen=True)
class Diagnose(Request[Diagnosis]):
    gate: RunGate
    examples: list[Row]


@dataclass(frozen=True)
class Inspect(Request[Inspection]):
    problem: Problem
    compilation: Compilation


@dataclass(frozen=True)
class Captured:
    cases: list[Case]
    errors: list[float | None]  # of the model's own output
    refused: list[str]  # why each other call was left out


@dataclass(frozen=True)
class Capture(Request[Captured]):
    request: CaptureRequest
