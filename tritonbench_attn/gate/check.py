"""`check`: from a config to each kernel's rows, coverage and causes, and to the results file."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tritonbench_attn.config import CheckConfig
from tritonbench_attn.gate.catalog import require_usable_probes
from tritonbench_attn.gate.causes import Cause, Diagnosis
from tritonbench_attn.gate.coverage import coverage_of, lines_never_run
from tritonbench_attn.gate.dump.folders import dump
from tritonbench_attn.gate.last_failures import LastFailures
from tritonbench_attn.gate.lineup import Lineup, Subject, in_workers, open_gate
from tritonbench_attn.gate.live import LiveReport
from tritonbench_attn.gate.steps import Plan
from tritonbench_attn.gate.waivers import Waiver, read_waivers, uses_of
from tritonbench_attn.progress import log, progress
from tritonbench_attn.results.complaints import is_rejected
from tritonbench_attn.results.records import Code, Coverage, Environment, Header
from tritonbench_attn.results.row import Row
from tritonbench_attn.results.writer import ResultsWriter


@dataclass(frozen=True)
class Checked:
    """All that the gate found of one kernel."""

    rows: list[Row]
    plan: Plan
    coverage: Coverage
    causes: list[Cause]
    environment: Environment
    known_causes: Sequence[Cause] = ()  # of the failures that its old self has too


def check(
    config: CheckConfig,
    load: Callable[[CheckConfig], contextlib.AbstractContextManager[Lineup]] = in_workers,
) -> Iterator[Checked]:
    """Yields each kernel as it is finished. Rows are saved if the config names a file.

    After Ctrl-C it yields what has been found of the current kernel, and then raises.
    """
    require_usable_probes(config)
    waivers = read_waivers(config.waivers) if config.waivers is not None else ()
    with contextlib.ExitStack() as stack:
        writer = stack.enter_context(ResultsWriter(config.save)) if config.save else None
        lineup = stack.enter_context(load(config))
        file = _File(writer, config, lineup)
        for subject in lineup.subjects:
            with contextlib.ExitStack() as pools:
                gating = _Gating(subject, lineup, waivers, file, pools)
                is_interrupted = not gating.run()
            checked = gating.conclude(is_interrupted=is_interrupted)
            yield checked
            if is_interrupted:
                raise KeyboardInterrupt
            is_failed = any(is_rejected(row, strict=config.strict) for row in checked.rows)
            if config.stops_at_a_failure and is_failed:
                return  # with no end line, as the file lacks the rest of the trials
        file.end()


class _Gating:
    """One kernel's way through `check`."""

    def __init__(
        self,
        subject: Subject,
        lineup: Lineup,
        waivers: Sequence[Waiver],
        file: "_File",
        stack: contextlib.ExitStack,
    ) -> None:
        self._subject, self._lineup, self._waivers, self._file = subject, lineup, waivers, file
        self._job, self._config = subject.job, subject.job.config
        self._pool, self._driver, self._old = open_gate(subject, stack, lineup.problems, waivers)
        self._last_failures = LastFailures(f"{self._job.spec} {self._job.backend}")
        self._diagnosis: Diagnosis | None = None
        self._is_unchanged = False  # since the revision of --against

    def run(self) -> bool:
        """Does all that needs a worker. Returns False if Ctrl-C cut that short."""
        try:
            self._run_trials()
            self._diagnosis = self._driver.diagnose()
            if self._config.dump:
                self._dump(self._diagnosis.causes, self._config.dump)
            self._is_unchanged = self._subject.is_unchanged()  # if so, nothing can be fixed
            if self._old and not (self._config.stops_at_a_failure or self._is_unchanged):
                self._old.run_the_rest(self._driver.results)
        except KeyboardInterrupt:
            for row in self._driver.rows_out_of_turn():
                self._file.add(row, self._subject.imported_code())
            return False
        return True

    def conclude(self, *, is_interrupted: bool) -> Checked:
        name, driver = self._job.backend, self._driver
        self._last_failures.update(driver.results)
        rows = [row for result in driver.results for row in result.rows]
        causes, slip = self._diagnosis or Diagnosis(driver.causes(), None)
        coverage = coverage_of(
            name, rows, driver.plan, self._config, is_required=self._subject.is_required
        )
        if is_interrupted and not self._diagnosis:
            coverage["shortfall"] = f"the gate of {name} was interrupted"
        if not (causes or coverage["shortfall"]) and (lines := lines_never_run(driver.traces())):
            coverage["never_ran"] = lines
        if uses := uses_of(self._waivers, name, rows):
            coverage["waivers"] = uses
        if causes:
            coverage["causes"] = [cause.record() for cause in causes]
        if slip:
            coverage["slip"] = slip
        known = []
        if self._old:
            coverage["against"] = self._old.compare(driver.results)
            coverage["against"]["is_unchanged"] = self._is_unchanged
            known = self._old.known_causes(rows)
        shrunk = [(cause.example, cause.shrunk) for cause in causes if cause.shrunk]
        self._file.finish_kernel(shrunk, coverage)
        by_identity = {id(old): new for old, new in shrunk}
        rows = [by_identity.get(id(row), row) for row in rows]
        return Checked(rows, driver.plan, coverage, causes, self._lineup.environment, known)

    def _run_trials(self) -> None:
        steps = self._driver.plan.steps
        planned = sum(not step.obstacle for step in steps)
        with progress(planned, then_seconds=60 * self._config.minutes) as advance:
            live = LiveReport(self._job, advance)
            for row in self._driver.rows(self._last_failures.names, live):
                self._file.add(row, self._subject.imported_code())

    def _dump(self, causes: list[Cause], parent: Path) -> None:
        for index, cause in enumerate(causes):
            step = self._driver.step_of(cause.example)
            folder = dump(self._pool, self._job, step, cause.shrunk or cause.example, parent)
            causes[index] = dataclasses.replace(cause, dump=folder)


class _File:
    """The results file, if there is one. It starts with the first row, so bad flags leave none."""

    def __init__(self, writer: ResultsWriter | None, config: CheckConfig, lineup: Lineup) -> None:
        self._writer = writer
        self._header: Header = {
            "command": list(config.command_line),
            "environment": lineup.environment,
            "definitions": lineup.definitions,
            "method": {"seed": config.seed},
        }

    def add(self, row: Row, code: Code) -> None:
        if not self._writer:
            return
        if self._writer.is_unused:
            self._writer.start_run(self._header)
            log(f"results: {self._writer.path}")
        self._writer.add_code(code)
        self._writer.add(row)

    def finish_kernel(self, shrunk: Sequence[tuple[Row, Row]], coverage: Coverage) -> None:
        if self._writer and not self._writer.is_unused:
            self._writer.replace_rows(shrunk)
            self._writer.add_coverage(coverage)

    def end(self) -> None:
        if self._writer and not self._writer.is_unused:
            self._writer.end_run()
