"""Has workers run steps, and makes a row of a step during which its worker is lost."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tritonbench_attn.gate.requests import RunStep
from tritonbench_attn.gate.steps import GateJob, Step
from tritonbench_attn.gate.wording import opening
from tritonbench_attn.process.pool import Answerer, Pool
from tritonbench_attn.process.supervisor import WorkerLost
from tritonbench_attn.reasons import Reason, Stop
from tritonbench_attn.results.records import Accuracy
from tritonbench_attn.results.row import Row
from tritonbench_attn.tracing.trace import Trace


@dataclass(frozen=True)
class StepResult:
    step: Step
    rows: list[Row]
    offered_configs: frozenset[str]  # all that its autotuners could have taken
    loss: Stop | None  # how it cost its worker, if it did
    traces: Sequence[tuple[Row, Trace]] = ()  # of those rows that have one


def run_steps(pool: Pool, job: GateJob, steps: Sequence[Step]) -> Iterator[tuple[int, StepResult]]:
    """Yields the index and the result of each step as it ends. A large step runs alone."""
    for is_large, run in itertools.groupby(range(len(steps)), lambda index: steps[index].is_large):
        indices = list(run)
        batches = [[index] for index in indices] if is_large else [indices]
        for batch in batches:
            tasks = [functools.partial(run_step, job, steps[index]) for index in batch]
            for place, result in pool.as_finished(tasks):
                yield batch[place], result


def run_step(job: GateJob, step: Step, worker: Answerer) -> StepResult:
    """Runs one step. If that costs the worker, its next request starts a new process."""
    rows: list[Row] = []
    offered: set[str] = set()
    traces: list[tuple[Row, Trace]] = []
    pending: Row | None = None
    try:
        for update in worker.stream(RunStep(job, step)):
            pending = None if update.is_final else update.row
            if update.is_final:
                rows.append(update.row)
                offered.update(update.offered_configs)
            if update.trace:
                traces.append((update.row, update.trace))
        loss = None if worker.is_running else Stop.CRASHED  # its device became unusable
    except WorkerLost as lost:
        if pending is None:
            raise
        rows.append(_lost(pending, lost))
        loss = lost.reason.stop
    return StepResult(step, rows, frozenset(offered), loss, traces)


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
