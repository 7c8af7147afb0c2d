"""Takes one kernel through the gate's phases, for the command, the function and `--against`.

1. Plan: a worker lists the steps.
2. Run: the pool runs each of them. A crash or a hang costs that step alone.
3. Steer: further steps go to the sides of the kernel's own conditions that none has tried.
4. Complete: steps run again until each configuration of an autotuner has been tried.
5. Search: with --minutes, the pool runs newly generated steps until the time is up.
6. Diagnose: the failures are grouped by cause, and an example of each cause is shrunk.

Steps finish in any order, but their rows are taken in the order of the plan. So the rows, and the
place at which the gate stops early, are the same for any number of workers.
"""

import contextlib
import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from tritonbench_attn.gate.causes import Cause, Diagnosis, causes_of, with_shrunk
from tritonbench_attn.gate.losses import Losses
from tritonbench_attn.gate.requests import (
    FindSlip,
    MakePlan,
    PlanSearch,
    RehearseStep,
    Shrink,
    Steer,
)
from tritonbench_attn.gate.step_result import StepResult, run_step, run_steps
from tritonbench_attn.gate.steps import GateJob, Step, StepName
from tritonbench_attn.problem import Mode, Problem
from tritonbench_attn.process.compile_ahead import CompileAhead
from tritonbench_attn.process.pool import Pool
from tritonbench_attn.process.supervisor import WorkerLost
from tritonbench_attn.results.complaints import is_rejected
from tritonbench_attn.results.repeats import group_by
from tritonbench_attn.results.row import Row
from tritonbench_attn.tracing.trace import Trace

# Once all shrinking has taken the second of these, each further example gets only the third.
_SHRINKING_SECONDS, _ALL_SHRINKING_SECONDS, _HURRIED_SECONDS = 10, 30, 1
_QUICK_SHRINKING_SECONDS = 2  # for all of it, at the quick level
_STEERING_ROUNDS = 3  # each gets into the branches that lie within those of the last

Excuse = Callable[[Step, Row], Row]  # marks a row as waived, if its failure is not to count


class GateDriver:
    """Making a driver plans the gate. `rows` goes through the next four phases."""

    def __init__(
        self,
        pool: Pool,
        job: GateJob,
        problems: Sequence[Problem] = (),
        excuses: Sequence[Excuse] = (),
        ahead: CompileAhead | None = None,
    ) -> None:
        self._pool, self._job, self._excuses, self._ahead = pool, job, excuses, ahead
        self._config = job.config
        self._losses = Losses(job.config.timeout)
        self._waiting: dict[int, StepResult] = {}  # for the steps before them to finish
        self.results: list[StepResult] = []
        self.plan = pool.ask(MakePlan(job, tuple(problems)))

    def rows(
        self,
        first: Collection[StepName] = (),
        on_finished: Callable[[StepResult], None] = lambda _: None,
    ) -> Iterator[Row]:
        """Yields the rows. The steps named in `first` start before the others.

        `on_finished` gets each result as soon as it is known, which may be before its turn.
        """
        steps = self.plan.steps
        if self._config.stops_at_a_failure:  # they must not then wait for their turn
            steps = sorted(steps, key=lambda step: step.name not in first)
        phases = itertools.chain(
            self._in_turn(steps, on_finished, first),
            self._steer(on_finished),
            self._complete(on_finished),
            self._search(on_finished),
        )
        for result in phases:
            self.results.append(result)
            self._losses.note(result)
            yield from result.rows
            is_failed = any(is_rejected(row, strict=self._config.strict) for row in result.rows)
            if self._losses.are_too_many or (is_failed and self._config.stops_at_a_failure):
                return

    def rows_out_of_turn(self) -> list[Row]:
        """After an interruption, takes the rows that were still waiting for earlier steps."""
        waiting = [self._waiting.pop(index) for index in sorted(self._waiting)]
        self.results += waiting
        return [row for result in waiting for row in result.rows]

    def run(self, step: Step) -> list[Row]:
        """Runs one step, which need not be of the plan, and records nothing."""
        return self._pool.do(functools.partial(run_step, self._job, step)).rows

    def step_of(self, row: Row) -> Step:
        return next(each.step for each in self.results if any(own is row for own in each.rows))

    def causes(self) -> list[Cause]:
        return causes_of(self._all_rows())

    def traces(self) -> list[Trace]:
        return [trace for result in self.results for _, trace in result.traces]

    def diagnose(self) -> Diagnosis:
        causes = self.causes()
        if not causes or self._config.debug:  # each further call might stop in the debugger
            return Diagnosis(causes, None)
        if self._config.shrink:
            causes = self._with_smallest_cases(causes)
        slip = None
        if not self._losses.stops:  # or it would most likely end the same way
            with contextlib.suppress(WorkerLost):
                slip = self._pool.ask(FindSlip(self._job, self.plan.steps[0].case.dtype))
        return Diagnosis(causes, slip)

    def _all_rows(self) -> list[Row]:
        return [row for result in self.results for row in result.rows]

    def _in_turn(
        self,
        steps: Sequence[Step],
        on_finished: Callable[[StepResult], None],
        first: Collection[StepName] = (),
    ) -> Iterator[StepResult]:
        """Runs steps in the pool, and yields their results in the order given."""
        turn = 0
        starts = sorted(range(len(steps)), key=lambda index: steps[index].name not in first)
        for place, result in run_steps(self._pool, self._job, [steps[index] for index in starts]):
            result = self._waiting[starts[place]] = self._excused(result)
            on_finished(result)
            while turn in self._waiting:
                yield self._waiting.pop(turn)
                turn += 1
            self._compile_ahead(steps[turn:])

    def _excused(self, result: StepResult) -> StepResult:
        rows = result.rows
        for excuse in self._excuses:
            rows = [excuse(result.step, row) for row in rows]
        return dataclasses.replace(result, rows=rows)

    def _compile_ahead(self, steps: Sequence[Step]) -> None:
        if self._ahead and steps and (architecture := self._ahead.wanted_for(self._job.backend)):
            small = [step for step in steps if not (step.obstacle or step.is_large)]
            self._ahead.start(architecture, [RehearseStep(self._job, step) for step in small])

    def _steer(self, on_finished: Callable[[StepResult], None]) -> Iterator[StepResult]:
        done: set[Step] = set()
        for _ in range(_STEERING_ROUNDS):
            traced = [
                (dataclasses.replace(result.step, case=row.case, mode=Mode(row.mode)), trace)
                for result in self.results
                for row, trace in result.traces
                if trace.readings
            ]
            proposed = self._pool.ask(Steer(self._job, traced)) if traced else []
            if not (steps := [step for step in proposed if step not in done]):
                return
            done.update(steps)
            yield from self._in_turn(steps, on_finished)

    def _complete(self, on_finished: Callable[[StepResult], None]) -> Iterator[StepResult]:
        """Runs steps again in untried configurations. Each of the user's cases gets them all."""
        groups = group_by(self.results, lambda result: result.step if result.step.op else None)
        for group in groups.values():
            tried = _configs_tried(group)
            for earlier in group:
                while not tried.issuperset(earlier.offered_configs):
                    step = dataclasses.replace(earlier.step, tried_configs=tried)
                    (result,) = self._in_turn([step], on_finished)
                    yield result
                    new = _configs_tried([result]) - tried
                    if not new:
                        break
                    tried |= new

    def _search(self, on_finished: Callable[[StepResult], None]) -> Iterator[StepResult]:
        deadline = time.monotonic() + 60 * self._config.minutes
        for number in itertools.count():
            if time.monotonic() >= deadline:
                return
            steps = self._pool.ask(PlanSearch(self._job, number))
            if not steps:
                return
            for result in self._in_turn(steps, on_finished):
                yield result
                if time.monotonic() >= deadline:
                    return

    def _with_smallest_cases(self, causes: Sequence[Cause]) -> list[Cause]:
        started, found = time.monotonic(), []
        for cause in causes:
            row, shrunk = cause.example, None
            # A crash or a hang would cost a worker at each try.
            if row.verdict == "fail" and row.status in ("ok", "error"):
                seconds = self._shrinking_seconds(time.monotonic() - started)
                with contextlib.suppress(WorkerLost):  # which changes no verdict
                    shrunk = self._pool.ask(Shrink(self._job, self.step_of(row), row, seconds))
            found.append(with_shrunk(cause, shrunk, self._all_rows()) if shrunk else cause)
        return found

    def _shrinking_seconds(self, spent: float) -> float:
        if self._config.level == "quick":
            return max(0, _QUICK_SHRINKING_SECONDS - spent)
        return _HURRIED_SECONDS if spent > _ALL_SHRINKING_SECONDS else _SHRINKING_SECONDS


def _configs_tried(results: Iterable[StepResult]) -> frozenset[str]:
    rows = [row for result in results for row in result.rows]
    return frozenset(
        name for row in rows for name in (*row.autotuned, *row.same_configs, *row.left_out)
    )
