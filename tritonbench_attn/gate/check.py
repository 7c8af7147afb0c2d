"""`check`: from a config to each kernel's rows. It carries on past a crash or a hang."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from tritonbench_attn.backends.selection import select
from tritonbench_attn.config import CheckConfig
from tritonbench_attn.gate.catalog import Outline, choose_probes
from tritonbench_attn.gate.causes import Cause, Diagnosis, causes_of
from tritonbench_attn.gate.coverage import coverage_of
from tritonbench_attn.gate.waivers import Waiver, read_waivers, uses_of, waived
from tritonbench_attn.gate.wording import opening
from tritonbench_attn.process.protocol import Diagnose, GateEnded, RunGate, TrialRow
from tritonbench_attn.process.supervisor import Worker, WorkerLost
from tritonbench_attn.process.workers import Workers
from tritonbench_attn.progress import log, progress
from tritonbench_attn.results.complaints import is_rejected
from tritonbench_attn.results.records import Accuracy, Coverage, Environment, Header
from tritonbench_attn.results.row import Row
from tritonbench_attn.results.writer import ResultsWriter

# The verdict is settled by the first. More would only cost a restart or a timeout each.
_MOST_LOSSES, _MOST_TIMEOUTS, _MOST_LOSSES_IN_A_ROW = 8, 3, 3


@dataclass(frozen=True)
class Checked:
    rows: list[Row]
    outline: Outline | None
    coverage: Coverage
    causes: list[Cause]
    environment: Environment


def check(config: CheckConfig) -> Iterator[Checked]:
    """Each kernel as it is finished. Rows are saved if the config names a file."""
    probes = choose_probes(config)
    waivers = read_waivers(config.waivers) if config.waivers is not None else ()
    with contextlib.ExitStack() as stack:
        writer = config.save and stack.enter_context(ResultsWriter(config.save))
        workers = stack.enter_context(Workers(config))
        workers.load()
        kernels = list(workers.kernels.values())
        selection = select(
            workers.backends, only=config.only, skip=config.skip, kernels=workers.own()
        )
        problems = () if config.workload.is_default else tuple(workers.problems())
        workers.keep_only(selection.backends)
        header: Header = {
            "command": list(config.command_line),
            "environment": workers.environment,
            "method": {"seed": config.seed},
        }
        for name in selection.backends:
            only = ["--only", name] * (name in config.only or name not in kernels)
            command = workers.rerun_command("check", name, *only)
            run = GateRun(workers.of(name), RunGate(name, config, problems, command, 0), waivers)
            rows, done = list[Row](), 0
            with progress(len(probes)) as advance:
                for row in until_stopped(run.rows(), config):
                    if writer:
                        if writer.is_unused:  # not before, so that a bad --trial leaves no file
                            writer.start_run(header)
                            log(f"results: {writer.path}")
                        writer.add_code(workers.code([name]))
                        writer.add(row)
                    reached = max(done, probes.index(row.probe or ""))  # a search goes back
                    advance(f"{name}: {row.probe}", reached - done)
                    done = reached
                    rows.append(row)
            is_required = name in selection.required
            coverage = coverage_of(name, rows, run.outline, config, is_required=is_required)
            if uses := uses_of(waivers, name, rows):
                coverage["waivers"] = uses
            causes = diagnosed(rows, coverage, run.diagnose)
            if writer and not writer.is_unused:
                writer.add_coverage(coverage)
            yield Checked(rows, run.outline, coverage, causes, workers.environment)
            if config.fail_fast and any(is_rejected(row, strict=config.strict) for row in rows):
                return
        if writer and not writer.is_unused:
            writer.end_run()


def diagnosed(
    rows: Sequence[Row], coverage: Coverage, diagnose: Callable[[list[Row]], Diagnosis]
) -> list[Cause]:
    """The causes of the failures, each with a shrunk example. They are noted in `coverage` too."""
    if not (causes := causes_of(rows)):
        return []
    found = diagnose([cause.example for cause in causes])
    causes = [
        dataclasses.replace(cause, example=example)
        for cause, example in zip(causes, found.examples, strict=True)
    ]
    coverage["causes"] = [cause.record() for cause in causes]
    if found.slip:
        coverage["slip"] = found.slip
    return causes


def until_stopped(rows: Iterable[Row], config: CheckConfig) -> Iterator[Row]:
    for row in rows:
        yield row
        if config.fail_fast and is_rejected(row, strict=config.strict):
            return


@dataclass
class GateRun:
    """Gates one kernel. `rows` may be left at any point."""

    worker: Worker
    request: RunGate
    waivers: Sequence[Waiver]
    outline: Outline | None = None
    _losses: list[str] = field(default_factory=list)
    _in_a_row: int = 0
    _next: int = 0

    def rows(self) -> Iterator[Row]:
        while True:
            pending, last, has_ended = None, None, False
            request = dataclasses.replace(self.request, first_step=self._next)
            try:
                for message in self.worker.stream(request):
                    match message:
                        case Outline():
                            self.outline = message
                        case GateEnded():
                            has_ended = True
                        case TrialRow(step, row, is_final):
                            self._next, pending = step + 1, None if is_final else row
                            if is_final:
                                self._in_a_row *= row.verdict != "pass"
                                yield (last := waived(row, self.waivers))
                if has_ended:
                    return
                status = "crash"  # the device had become unusable
            except WorkerLost as lost:
                if pending is None:
                    raise
                yield (last := waived(_lost(pending, lost), self.waivers))
                status = lost.status
            # After a waived loss no trial may be left out, as the verdict is still open. Nor
            # after a skip, such as that of a kernel whose capture in a graph failed.
            is_no_fault = last and (last.waiver or last.status == "skipped")
            if is_no_fault and self._next <= len(self._probes):
                continue
            if not self._moves_on(status):
                return

    def diagnose(self, examples: list[Row]) -> Diagnosis:
        if not self._losses:  # or it would most likely end the same way
            with contextlib.suppress(WorkerLost):
                return self.worker.ask(Diagnose(self.request, examples))
        return Diagnosis(examples, None)

    @property
    def _probes(self) -> tuple[str, ...]:
        return self.outline.probes if self.outline else ()

    def _moves_on(self, status: str) -> bool:
        """To the next probe, as the rest of this one would most likely end the same way.

        Running out of memory fails nothing, so it must not let any other trial go unchecked.
        """
        if self._next > len(self._probes):  # it was searching on, and has found something
            return False
        self._losses.append(status)
        self._in_a_row += 1
        probe = self._probes[self._next - 1]
        while status != "oom" and self._probes[self._next : self._next + 1] == (probe,):
            self._next += 1
        return (
            self._next < len(self._probes)
            and len(self._losses) < _MOST_LOSSES
            and self._losses.count("timeout") < _MOST_TIMEOUTS
            and self._in_a_row < _MOST_LOSSES_IN_A_ROW
        )


def _lost(pending: Row, lost: WorkerLost) -> Row:
    if pending.verdict:  # it had already failed, and died while its case was being shrunk
        return pending
    row = dataclasses.replace(pending, status=lost.status, reason=lost.reason)
    if lost.blamed is None:
        return dataclasses.replace(row, reason=f"outside the kernel: {lost.reason}")
    if lost.status == "oom" or row.forced:
        return row
    assert row.probe is not None
    explanation = opening(row.probe, row.case, lost.reason)
    accuracy: Accuracy = {"verdict": "fail", "summary": lost.reason, "explanation": explanation}
    return dataclasses.replace(row, accuracy=accuracy)
