"""What `check` asks of a worker. The parent imports this, so `_gate` imports the worker's side."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from tritonbench_attn.backends.backend import BaseBackend
from tritonbench_attn.gate.steps import GateJob, Plan, Step, Update
from tritonbench_attn.problem import Problem
from tritonbench_attn.process.protocol import Request, Stream
from tritonbench_attn.results.row import Row
from tritonbench_attn.tracing.trace import Trace

if TYPE_CHECKING:
    import torch

    from tritonbench_attn.gate.worker_side import Gate


_PLANNING_SECONDS = 60  # a short --timeout is meant for one trial, not for listing them all


class Host(Hashable, Protocol):
    """What the gate needs of the process that it runs in. A worker's `Session` is one."""

    device: torch.device
    is_healthy: bool

    def backend(self, name: str) -> BaseBackend: ...

    def running(self, backend: str) -> contextlib.AbstractContextManager[None]: ...

    def blaming(
        self, backend: str, least_seconds: float = 0
    ) -> contextlib.AbstractContextManager[None]: ...

    def one_thread(self) -> contextlib.AbstractContextManager[None]: ...

    def restart_timeouts(self) -> None: ...

    def require_revision_in(self, backend: str) -> None: ...


@functools.lru_cache(maxsize=1)
def _gate(host: Host, job: GateJob) -> Gate:
    """Returns the job's gate. It is cached only because listing the trials again would be slow."""
    from tritonbench_attn.gate.worker_side import Gate

    return Gate(host, job)


@contextlib.contextmanager
def _planning(host: Host, job: GateJob) -> Iterator[Gate]:
    """Blames the backend for a crash or a hang, since planning calls its declarations."""
    host.restart_timeouts()
    with host.blaming(job.backend, _PLANNING_SECONDS):
        yield _gate(host, job)


def _threads_for(host: Host, step: Step) -> contextlib.AbstractContextManager[None]:
    """Picks torch's threads by the step and not by the pool, as their number can change a sum."""
    return contextlib.nullcontext() if step.is_large else host.one_thread()


@dataclass(frozen=True)
class MakePlan(Request[Plan]):
    job: GateJob
    problems: tuple[Problem, ...]

    def answer(self, session: Host) -> Plan:
        with _planning(session, self.job) as gate:
            return gate.planner.plan(self.problems)


@dataclass(frozen=True)
class PlanSearch(Request[list[Step]]):
    """Asks for one more round of generated trials, for --minutes."""

    job: GateJob
    round: int

    def answer(self, session: Host) -> list[Step]:
        with _planning(session, self.job) as gate:
            return gate.planner.search(self.round)


@dataclass(frozen=True)
class Steer(Request[list[Step]]):
    """Asks for steps that go where the generated ones, with these traces, have not been."""

    job: GateJob
    traced: Sequence[tuple[Step, Trace]]

    def answer(self, session: Host) -> list[Step]:
        with _planning(session, self.job) as gate:
            return gate.steer(self.traced)


@dataclass(frozen=True)
class RunStep(Stream[Update]):
    job: GateJob
    step: Step

    def answers(self, session: Host) -> Iterator[Update]:
        with _threads_for(session, self.step):
            for update in _gate(session, self.job).run(self.step):
                if update.row.verdict:
                    session.require_revision_in(self.job.backend)
                yield update
                if update.is_final and not session.is_healthy:
                    return


@dataclass(frozen=True)
class RehearseStep(Request[None]):
    """Has a worker that only compiles make a step's calls."""

    job: GateJob
    step: Step

    def answer(self, session: Host) -> None:
        from tritonbench_attn.emulator.compiling import compile_steered_launches

        with _threads_for(session, self.step), compile_steered_launches():
            _gate(session, self.job).rehearse(self.step)


@dataclass(frozen=True)
class Shrink(Request[Row]):
    job: GateJob
    step: Step
    row: Row
    seconds: float

    def answer(self, session: Host) -> Row:
        with _threads_for(session, self.step):
            return _gate(session, self.job).shrink(self.step, self.row, self.seconds)


@dataclass(frozen=True)
class Dump(Request[None]):
    """Has a worker write the tensors and the script of a failed row in a folder."""

    job: GateJob
    step: Step
    row: Row
    folder: Path

    def answer(self, session: Host) -> None:
        with _threads_for(session, self.step):
            _gate(session, self.job).dump(self.step, self.row, self.folder)


@dataclass(frozen=True)
class FindSlip(Request[str | None]):
    job: GateJob
    dtype: str

    def answer(self, session: Host) -> str | None:
        return _gate(session, self.job).find_slip(self.dtype)
