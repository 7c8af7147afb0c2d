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
from tritonbench_attn.launches.targets import TARGETS
from tritonbench_attn.problem import Mode, Problem
from tritonbench_attn.results.records import EndLine
from tritonbench_attn.results.row import Row
from tritonbench_attn.revisions.change import Kind
from tritonbench_attn.revisions.paired import Against, changes_against, has_others
from tritonbench_attn.revisions.short_gate import gate_briefly
from tritonbench_attn.revisions.two_revisions import TwoRevisions


def run_against(config: RunConfig) -> tuple[Finished, Against]:
    """Runs the user's backends beside their old selves, and says what became of each."""
    with contextlib.ExitStack() as stack:
        running = OpenRun(config, stack, TwoRevisions)
        workers = running.pools[0]
        assert isinstance(workers, TwoRevisions)
        against = _if_unchanged(running, workers, config) or _timed(running, workers, config)
        end: EndLine = {
            "edited": list(against.edited),
            "is_unchanged": against.is_unchanged,
            "notes": list(against.notes),
        }
        finished = running.finish(against.complaints(), end)
    return finished, with_figures(against, config)


def _if_unchanged(running: OpenRun, workers: TwoRevisions, config: RunConfig) -> Against | None:
    """Checks today's kernels once. Returns None unless all that they load is as it was.

    Only the calls can tell, as a kernel may read a file at its first call, or for some shapes.
    """
    olds = running.selection.olds

    def is_unchanged() -> bool:
        return all(workers.is_unchanged(name) for name in olds)

    is_alone = set(running.selection.backends) == {*olds, *olds.values()}
    wants_figures = config.metrics or config.profile or config.checkout  # the last is a bisection
    if wants_figures or not is_alone or not is_unchanged():
        return None
    rows = running.check_untimed(list(olds))
    if is_unchanged():
        trials = gate_briefly(rows, olds, workers, config)
        if is_unchanged() and not trials.changes:
            running.settle_for(rows)
            revision = workers.revision
            return Against(
                revision.label,
                revision.commit,
                config.threshold,
                notes=trials.notes,
                is_unchanged=True,
            )
    running.restart_workers()  # so that both sides start alike
    return None


def _timed(running: OpenRun, workers: TwoRevisions, config: RunConfig) -> Against:
    olds = running.selection.olds
    running.measure(running.missing_tasks())
    for tasks in further_repeats(running.rows, running.shard, olds, config):
        running.restart_workers()
        running.measure(tasks)
    against = conclude(running.rows_in_order(), olds, workers, config)
    for change in against.changes:
        if change.row.probe:  # so that a report of this file shows the failure too
            running.writer.add(change.row)
    return against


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
    return Against(
        revision.label,
        revision.commit,
        config.threshold,
        changes + trials.changes,
        edited,
        has_others(rows, olds),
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
