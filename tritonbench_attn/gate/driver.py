"""Takes one kernel through the gate's phases, for the command, the function and `--against`.

1. Plan: a worker lists the steps.
2. Run: it runs each of them. A crash or a hang costs the rest of that probe.
3. Complete: steps run again until each configuration of an autotuner has been tried.
4. Search: with --minutes, it runs newly generated steps until the time is up.
5. Diagnose: the failures are grouped by cause, and an example of each cause is shrunk.
"""

import contextlib
import dataclasses
import itertools
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol, TypeVar

from tritonbench_attn.gate.catalog import COMBINATIONS
from tritonbench_attn.gate.causes import Cause, Diagnosis, causes_of
from tritonbench_attn.gate.requests import FindSlip, MakePlan, PlanSearch, RunStep, Shrink
from tritonbench_attn.gate.steps import GateJob, Step, Update
from tritonbench_attn.gate.waivers import Waiver, waived
from tritonbench_attn.gate.wording import opening
from tritonbench_attn.problem import Problem
from tritonbench_attn.process.protocol import Request, Stream
from tritonbench_attn.process.supervisor import WorkerLost
from tritonbench_attn.reasons import Reason, Stop
from tritonbench_attn.results.complaints import is_rejected
from tritonbench_attn.results.records import Accuracy
from tritonbench_attn.results.repeats import group_by
from tritonbench_attn.results.row import Row

T = TypeVar("T")
# The first loss of a worker settles the verdict. More would only cost a restart or a timeout each.
_MOST_LOSSES, _MOST_TIMEOUTS, _MOST_LOSSES_IN_A_ROW = 8, 3, 3
# Once all shrinking has taken the second of these, each further example gets only the third.
_SHRINKING_SECONDS, _ALL_SHRINKING_SECONDS, _HURRIED_SECONDS = 10, 30, 1


class Answerer(Protocol):
    """A worker process, or the calling process in its place."""

    @property
    def is_running(self) -> bool: ...

    def ask(self, request: Request[T]) -> T: ...

    def stream(self, request: Stream[T]) -> Iterator[T]: ...


class Ran(NamedTuple):
    """A row, and the step that gave it."""

    step: Step
    row: Row
    offered_configs: tuple[str, ...]


class GateDriver:
    """Making a driver plans the gate. `rows` runs, completes and searches. `diagnose` ends it."""

    def __init__(
        self,
        worker: Answerer,
        job: GateJob,
        problems: Sequence[Problem] = (),
        waivers: Sequence[Waiver] = (),
    ) -> None:
        self._worker, self._job, self._waivers = worker, job, waivers
        self._ran: list[Ran] = []
        self._losses = _Losses()
        self.plan = worker.ask(MakePlan(job, tuple(problems)))

    def rows(self) -> Iterator[Row]:
        """Yields each row as soon as it is known."""
        config = self._job.config
        for step in self._steps():
            if step.probe in self._losses.abandoned_probes:
                continue
            for row in self.run(step):
                yield row
                if config.fail_fast and is_rejected(row, strict=config.strict):
                    return
            if self._losses.are_too_many:
                return

    def run(self, step: Step) -> list[Row]:
        """Runs one step. If that costs the worker, the next request starts a new one."""
        rows: list[Row] = []
        pending: Row | None = None
        try:
            for update in self._worker.stream(RunStep(self._job, step)):
                pending = None if update.is_final else update.row
                if update.is_final:
                    rows.append(self._record(step, update))
            loss = None if self._worker.is_running else Stop.CRASHED  # its device became unusable
        except WorkerLost as lost:
            if pending is None:
                raise
            rows.append(self._record(step, Update(_lost(pending, lost))))
            loss = lost.reason.stop
        self._losses.note(step, rows, loss)
        return rows

    def diagnose(self) -> Diagnosis:
        causes = causes_of([ran.row for ran in self._ran])
        if not causes:
            return Diagnosis([], None)
        slip = None
        with contextlib.suppress(WorkerLost):  # which ends the diagnosis, and changes no verdict
            if self._job.config.shrink:
                self._shrink_examples(causes)
            if not self._losses.stops:  # or it would most likely end the same way
                slip = self._worker.ask(FindSlip(self._job, self.plan.steps[0].case.dtype))
        return Diagnosis(causes, slip)

    def _record(self, step: Step, update: Update) -> Row:
        row = waived(update.row, self._waivers)
        self._ran.append(Ran(step, row, update.offered_configs))
        return row

    def _steps(self) -> Iterator[Step]:
        """Yields the steps of three phases. The plan's can run in any order.

        Each of the second phase's depends on the rows so far, so it must have run before the next.
        """
        yield from self.plan.steps
        yield from self._for_untried_configs()
        yield from self._search()

    def _for_untried_configs(self) -> Iterator[Step]:
        """Yields steps to run again. Each of the user's cases is tried in every configuration."""
        groups = group_by(self._ran, lambda ran: ran.step if ran.step.op else None)
        for group in groups.values():
            tried = _configs_tried(group)
            for ran in group:
                while not tried.issuperset(ran.offered_configs):
                    count = len(self._ran)
                    yield dataclasses.replace(ran.step, tried_configs=tried)
                    new = _configs_tried(self._ran[count:]) - tried
                    if not new:
                        break
                    tried |= new

    def _search(self) -> Iterator[Step]:
        if not self._job.config.minutes:
            return
        deadline = time.monotonic() + 60 * self._job.config.minutes
        for number in itertools.count():
            steps = self._worker.ask(PlanSearch(self._job, number))
            if not steps or COMBINATIONS in self._losses.abandoned_probes:
                return
            for step in steps:
                if time.monotonic() >= deadline:
                    return
                yield step

    def _shrink_examples(self, causes: list[Cause]) -> None:
        steps = {id(ran.row): ran.step for ran in self._ran}
        started = time.monotonic()
        for index, cause in enumerate(causes):
            row = cause.example
            if row.verdict != "fail" or row.status not in ("ok", "error"):
                continue  # a crash or a hang would cost a worker at each try
            is_late = time.monotonic() - started > _ALL_SHRINKING_SECONDS
            seconds = _HURRIED_SECONDS if is_late else _SHRINKING_SECONDS
            shrunk = self._worker.ask(Shrink(self._job, steps[id(row)], row, seconds))
            causes[index] = dataclasses.replace(cause, shrunk=shrunk)


class _Losses:
    """Counts the workers that a kernel has cost, and decides what is not worth another."""

    def __init__(self) -> None:
        self.stops: list[Stop] = []
        self.abandoned_probes: set[str] = set()
        self._in_a_row = 0

    @property
    def are_too_many(self) -> bool:
        return (
            len(self.stops) >= _MOST_LOSSES
            or self.stops.count(Stop.TIMED_OUT) >= _MOST_TIMEOUTS
            or self._in_a_row >= _MOST_LOSSES_IN_A_ROW
        )

    def note(self, step: Step, rows: Sequence[Row], loss: Stop | None) -> None:
        if any(row.verdict == "pass" for row in rows):
            self._in_a_row = 0
        # After a waived failure or a skip the verdict is still open, so no trial may be left out.
        if loss is None or (rows and (rows[-1].waived or rows[-1].status == "skipped")):
            return
        self.stops.append(loss)
        self._in_a_row += 1
        if loss is not Stop.OUT_OF_MEMORY:  # which fails nothing, so it excuses no other trial
            self.abandoned_probes.add(step.probe)


def _configs_tried(ran: Iterable[Ran]) -> frozenset[str]:
    return frozenset(name for each in ran for name in (*each.row.autotuned, *each.row.left_out))


def _lost(pending: Row, lost: WorkerLost) -> Row:
    """Returns the row of a trial during which the worker was lost."""
    if lost.blamed is None:
        return pending.stopped(Reason(lost.reason.stop, f"outside the kernel: {lost.reason}"))
    row = pending.stopped(lost.reason)
    if row.status == "oom" or row.forced:
        return row
    assert row.probe is not None
    text = lost.reason.text
    explanation = opening(row.probe, row.case, text)
    accuracy: Accuracy = {"verdict": "fail", "summary": text, "explanation": explanation}
    return dataclasses.replace(row, accuracy=accuracy)
