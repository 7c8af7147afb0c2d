"""`run --against`: repeats each case in new processes until it is decided, and concludes."""

import contextlib
import dataclasses
import itertools
import time
from collections.abc import Iterator, Mapping, Sequence

from tritonbench_attn.bench.run import Finished, OpenRun
from tritonbench_attn.bench.sweep import Task
from tritonbench_attn.compiler.inspect import inspect
from tritonbench_attn.config import RunConfig
from tritonbench_attn.errors import Complaint, ExitCode
from tritonbench_attn.launches.targets import TARGETS
from tritonbench_attn.problem import Mode, Problem
from tritonbench_attn.reasons import Stop
from tritonbench_attn.results.row import Row
from tritonbench_attn.revisions.change import REGRESSIONS, Kind
from tritonbench_attn.revisions.paired import Against, changes_against
from tritonbench_attn.revisions.short_gate import gate_briefly
from tritonbench_attn.revisions.two_revisions import TwoRevisions


def run_against(config: RunConfig) -> tuple[Finished, Against]:
    """Runs the user's backends beside their old selves, and says what became of each."""
    with contextlib.ExitStack() as stack:
        running = OpenRun(config, stack, TwoRevisions)
        workers, olds = running.pools[0], running.selection.olds
        assert isinstance(workers, TwoRevisions)
        running.measure(running.missing_tasks())
        for tasks in further_repeats(running.rows, running.shard, olds, config):
            for pool in running.pools:
                pool.restart(running.selection.backends)
            running.measure(tasks)
        against = conclude(running.rows_in_order(), olds, workers, config)
        for change in against.changes:
            if change.row.probe:  # so that a report of this file shows the failure too
                running.writer.add(change.row)
        finished = running.finish()
    finished.complaints.extend(complaints_of(against))
    return finished, with_figures(against, config)


def further_repeats(
    rows: Sequence[Row], problems: Sequence[Problem], olds: Mapping[str, str], config: RunConfig
) -> Iterator[list[Task]]:
    """Yields the tasks of each further repeat. The caller must add their rows to `rows`."""
    deadline = time.monotonic() + 60 * config.minutes
    by_key = {(each.op, each.case.id, each.mode.value): each for each in problems}
    for repeat in itertools.count(config.repeats):
        undecided: dict[Problem, tuple[str, ...]] = {}
        for change in changes_against(rows, olds, config.threshold):
            if change.kind is Kind.UNDECIDED and change.effect:
                row = change.row
                problem = by_key[row.op, row.case_id, row.mode]
                undecided[problem] = (*undecided.get(problem, ()), olds[row.backend], row.backend)
        if not undecided or (repeat > 1 and time.monotonic() > deadline):
            return
        yield [Task(problem, backends, repeat) for problem, backends in undecided.items()]


def conclude(
    rows: Sequence[Row], olds: Mapping[str, str], workers: TwoRevisions, config: RunConfig
) -> Against:
    changes, revision = changes_against(rows, olds, config.threshold), workers.revision
    # Only now have both sides made the same calls, as an old self gets just the trials that fail.
    edited = [part for name, old in olds.items() for part in workers.edited(name, old)]
    trials = gate_briefly(rows, olds, workers, config)
    has_others = bool({row.backend for row in rows} - {*olds, *olds.values()})
    return Against(
        revision.label,
        revision.commit,
        config.threshold,
        changes + trials.changes,
        edited,
        has_others,
        notes=trials.notes,
    )


def with_figures(against: Against, config: RunConfig) -> Against:
    """Adds the compiler's figures, for the Triton kernels that could not be timed."""
    rows = [c.row for c in against.changes if c.row.interpreted]
    if not (config.arch and rows) or config.checkout:  # a bisection shows none
        return against
    problems = list(dict.fromkeys(Problem(row.op, row.case, Mode(row.mode)) for row in rows))
    only = tuple(dict.fromkeys(row.backend for row in rows))
    compiling = dataclasses.replace(config, only=only, against=against.label)
    found = inspect(
        compiling, [TARGETS[config.arch]], TwoRevisions, problems=problems, all_configs=False
    )
    notes = [*against.notes, *itertools.chain(*found.failures.values())]
    return dataclasses.replace(against, compiled=found.kernels, notes=notes)


def complaints_of(against: Against) -> Iterator[Complaint]:
    label, changes = against.label, against.changes
    for kind, backend in dict.fromkeys((change.kind, change.row.backend) for change in changes):
        if kind in REGRESSIONS:
            since = "since" if kind is Kind.BROKEN else "than at"
            yield ExitCode.VERDICT_FAILED, f"{backend} is {kind} {since} {label}"
        elif kind is Kind.UNDECIDED:
            yield ExitCode.COULD_NOT_RUN, f"{backend} is undecided in some case; see --minutes"
    for base in (change.base for change in changes if change.base):
        if base.stop is Stop.IMPORT_FAILED:
            yield ExitCode.BAD_INPUT, f"at {label}: cannot import its code: {base.reason}"
            return
    compared = {c.row.backend for c in changes if c.base and c.base.status == "ok"}
    for backend in dict.fromkeys(c.row.backend for c in changes if c.row.backend not in compared):
        yield ExitCode.COULD_NOT_RUN, f"{backend} ran no case at {label}, so nothing was compared"
