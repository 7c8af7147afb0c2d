"""A kernel as it was at a git revision, which tells a new failure from one that was known."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

from tritonbench_attn.gate.catalog import COMBINATIONS
from tritonbench_attn.gate.causes import Cause, causes_of
from tritonbench_attn.gate.losses import Losses
from tritonbench_attn.gate.requests import MakePlan
from tritonbench_attn.gate.step_result import StepResult, run_step, run_steps
from tritonbench_attn.gate.steps import GateJob, Step
from tritonbench_attn.problem import Problem
from tritonbench_attn.process.pool import Pool
from tritonbench_attn.progress import progress
from tritonbench_attn.results.complaints import is_rejected
from tritonbench_attn.results.records import SinceRevision
from tritonbench_attn.results.row import Row, severity


class OldSelf:
    """Runs today's steps on the old kernel: the same case, values and configurations' turn."""

    def __init__(
        self, pool: Pool, job: GateJob, label: str, problems: Sequence[Problem] = ()
    ) -> None:
        self._pool, self._job, self._label, self._problems = pool, job, label, problems
        self._results: dict[Step, StepResult] = {}
        self._known_reason = f"it was known at {label}"

    def excuse(self, step: Step, row: Row) -> Row:
        """Marks a failure as waived if the old kernel fails that step too, in the same way."""
        if not self._is_rejected(row):
            return row
        if any(_is_as_bad(old, row) for old in self._old_rows(step, row)):
            return dataclasses.replace(row, waived=self._known_reason)
        return row

    def result_of(self, step: Step) -> StepResult | None:
        """Returns what the old kernel does in a step, or None if it has no such trial."""
        if step not in self._results and (own := self._own_step(step)):
            self._results[step] = self._pool.do(functools.partial(run_step, self._job, own))
        return self._results.get(step)

    def run_the_rest(self, results: Sequence[StepResult]) -> None:
        """Runs the steps that pass today, to learn which of them have been fixed."""
        steps = [each.step for each in results if each.step not in self._results]
        pairs = [(step, own) for step in steps if (own := self._own_step(step))]
        owns, losses = [own for _, own in pairs], Losses(self._job.config.timeout)
        with progress(len(owns)) as advance:
            for index, result in run_steps(self._pool, self._job, owns):
                self._results[pairs[index][0]] = result
                advance(f"{self._job.backend}: {result.step.probe}")
                losses.note(result)
                if losses.are_too_many:
                    return

    def compare(self, results: Sequence[StepResult]) -> SinceRevision:
        """Sorts today's results by what the old kernel did, as far as it has been run."""
        rows = [row for result in results for row in result.rows]
        fixed, unchecked = [], 0
        for result in results:
            old = self._results[result.step].rows if result.step in self._results else []
            verdicts = {row.verdict for row in result.rows}
            if not any(verdicts):
                unchecked += any(row.verdict for row in old)
            elif not any(row.waived or self._is_rejected(row) for row in result.rows):
                checked = {row.mode for row in result.rows if row.verdict}
                fixed += [row for row in old if self._is_rejected(row) and row.mode in checked]
        return {
            "revision": self._label,
            "new": sum(map(self._is_rejected, rows)),
            "known": sum(map(self._is_known, rows)),
            "fixed": len(fixed),
            "fixed_probes": list(dict.fromkeys(row.probe or "" for row in fixed)),
            "no_longer_checked": unchecked,
        }

    def known_causes(self, rows: Sequence[Row]) -> list[Cause]:
        known = [dataclasses.replace(row, waived=None) for row in rows if self._is_known(row)]
        return causes_of([*known, *(row for row in rows if row.verdict == "pass")])

    def _is_known(self, row: Row) -> bool:
        return row.waived == self._known_reason

    def _old_rows(self, step: Step, row: Row) -> Iterator[Row]:
        """Yields its rows for the step. If need be, it then runs in that row's configurations."""
        if not (result := self.result_of(step)):
            return
        yield from result.rows
        others = result.offered_configs - set(row.autotuned)
        if any(others.intersection(old.autotuned) for old in result.rows):
            again = self.result_of(dataclasses.replace(step, tried_configs=others))
            yield from again.rows if again else ()

    def _is_rejected(self, row: Row) -> bool:
        return is_rejected(row, strict=self._job.config.strict)

    @functools.cached_property
    def _plan(self) -> list[Step]:
        return self._pool.ask(MakePlan(self._job, tuple(self._problems))).steps

    def _own_step(self, step: Step) -> Step | None:
        """Finds the old kernel's step for the same trial. Its number may differ with its claims."""
        if step.probe == COMBINATIONS:  # a generated step holds all of its trial
            return dataclasses.replace(step, obstacle=None)
        of_probe = [own for own in self._plan if own.probe == step.probe]
        alike = [own for own in of_probe if (own.case, own.mode) == (step.case, step.mode)]
        if len(alike) != 1:
            alike = [own for own in alike if own.number == step.number]
        if not alike:
            return None
        return dataclasses.replace(
            alike[0], config_turn=step.config_turn, tried_configs=step.tried_configs
        )


def _is_as_bad(old: Row, new: Row) -> bool:
    """Whether an old row accounts for all that is wrong in a new one."""
    if (old.case, old.mode) != (new.case, new.mode) or old.verdict in (None, "pass"):
        return False
    if old.status != "ok" or new.status != "ok":
        return old.status == new.status
    was = {name: severity(each["verdict"]) for name, each in old.tensors.items()}
    return all(
        each["verdict"] == "pass" or was.get(name, -1) >= severity(each["verdict"])
        for name, each in new.tensors.items()
    )
