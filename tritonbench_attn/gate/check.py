"""`check`: from a config to each kernel's rows, coverage and causes, and to the results file."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tritonbench_attn.backends.selection import select
from tritonbench_attn.config import CheckConfig
from tritonbench_attn.gate.catalog import choose_probes
from tritonbench_attn.gate.causes import Cause
from tritonbench_attn.gate.coverage import coverage_of
from tritonbench_attn.gate.driver import Answerer, GateDriver
from tritonbench_attn.gate.steps import GateJob, Plan
from tritonbench_attn.gate.waivers import Waiver, read_waivers, uses_of
from tritonbench_attn.problem import Problem
from tritonbench_attn.process.workers import Workers
from tritonbench_attn.progress import log, progress
from tritonbench_attn.results.complaints import is_rejected
from tritonbench_attn.results.records import Code, Coverage, Environment, Header
from tritonbench_attn.results.row import Row
from tritonbench_attn.results.writer import ResultsWriter


@dataclass(frozen=True)
class Subject:
    """A kernel that is to be gated, and who runs it."""

    worker: Answerer
    job: GateJob
    is_required: bool = True  # it was asked for, so it must be checked enough
    imported_code: Callable[[], Code] = dict


@dataclass(frozen=True)
class Lineup:
    """The kernels of one `check`, loaded and ready."""

    subjects: list[Subject]
    problems: list[Problem]  # the user's own cases
    environment: Environment


@dataclass(frozen=True)
class Checked:
    """All that the gate found of one kernel."""

    rows: list[Row]
    plan: Plan
    coverage: Coverage
    causes: list[Cause]
    environment: Environment


@contextlib.contextmanager
def in_workers(config: CheckConfig) -> Iterator[Lineup]:
    """Loads the kernels that the config names, each in a worker process."""
    with Workers(config) as workers:
        workers.load()
        selection = select(
            workers.backends, only=config.only, skip=config.skip, kernels=workers.own()
        )
        problems = [] if config.workload.is_default else workers.problems()
        workers.keep_only(selection.backends)
        subjects = []
        for name in selection.backends:
            is_loaded_alone = name in workers.kernels.values() and name not in config.only
            selecting = () if is_loaded_alone else ("--only", name)
            job = GateJob(name, config, workers.rerun_command("check", name, *selecting))
            code = functools.partial(workers.code, [name])
            subjects.append(Subject(workers.of(name), job, name in selection.required, code))
        yield Lineup(subjects, problems, workers.environment)


def check(
    config: CheckConfig,
    load: Callable[[CheckConfig], contextlib.AbstractContextManager[Lineup]] = in_workers,
) -> Iterator[Checked]:
    """Yields each kernel as it is finished. Rows are saved if the config names a file."""
    choose_probes(config)  # which refuses bad flags before anything starts
    waivers = read_waivers(config.waivers) if config.waivers is not None else ()
    with contextlib.ExitStack() as stack:
        writer = stack.enter_context(ResultsWriter(config.save)) if config.save else None
        lineup = stack.enter_context(load(config))
        file = _File(writer, config, lineup.environment)
        for subject in lineup.subjects:
            checked = _check_one(subject, lineup, waivers, file)
            yield checked
            is_failed = any(is_rejected(row, strict=config.strict) for row in checked.rows)
            if config.fail_fast and is_failed:
                return  # with no end line, as the file lacks the rest of the trials
        file.end()


def _check_one(
    subject: Subject, lineup: Lineup, waivers: Sequence[Waiver], file: "_File"
) -> Checked:
    name, config = subject.job.backend, subject.job.config
    driver = GateDriver(subject.worker, subject.job, lineup.problems, waivers)
    rows: list[Row] = []
    started: set[str | None] = set()
    with progress(len(driver.plan.probes)) as advance:
        for row in driver.rows():
            file.add(row, subject.imported_code())
            rows.append(row)
            has_finished_a_probe = bool(started) and row.probe not in started
            advance(f"{name}: {row.probe}", int(has_finished_a_probe))
            started.add(row.probe)

    causes, slip = driver.diagnose()
    coverage = coverage_of(name, rows, driver.plan, config, is_required=subject.is_required)
    if uses := uses_of(waivers, name, rows):
        coverage["waivers"] = uses
    if causes:
        coverage["causes"] = [cause.record() for cause in causes]
    if slip:
        coverage["slip"] = slip
    shrunk = [(cause.example, cause.shrunk) for cause in causes if cause.shrunk]
    file.finish_kernel(shrunk, coverage)
    by_identity = {id(old): new for old, new in shrunk}
    rows = [by_identity.get(id(row), row) for row in rows]
    return Checked(rows, driver.plan, coverage, causes, lineup.environment)


class _File:
    """The results file, if there is one. It starts with the first row, so bad flags leave none."""

    def __init__(
        self, writer: ResultsWriter | None, config: CheckConfig, environment: Environment
    ) -> None:
        self._writer = writer
        self._header: Header = {
            "command": list(config.command_line),
            "environment": environment,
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
