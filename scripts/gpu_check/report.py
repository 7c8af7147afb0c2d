"""The report on whatever has run so far: speeds, verdicts, and whose fault each failure is."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from scripts.gpu_check.known_faults import known_fault
from scripts.gpu_check.plan import OURS, Machine, Stage, Step
from scripts.gpu_check.progress import Progress
from tritonbench_attn.errors import ExitCode
from tritonbench_attn.phrases import count, some
from tritonbench_attn.report import markdown
from tritonbench_attn.report.summary import Summary
from tritonbench_attn.report.table import BACKEND, Column, Line, Table
from tritonbench_attn.report.text import banner, case_title, cause, row_title, state_of
from tritonbench_attn.results.repeats import group_by
from tritonbench_attn.results.row import Row

_METRICS = ("latency", "tflops", "gbps", "roofline", "speedup", "accuracy")
_REHEARSAL = (
    "Nothing here ran on a GPU. The sweeps ran on the CPU, and a few probes on a virtual GPU."
)
_NO_TESTS_SELECTED = 5  # pytest's exit code


class Report:
    def __init__(self, machine: Machine, plan: Sequence[Stage], progress: Progress) -> None:
        self._machine, self._progress = machine, progress
        self._steps = [step for stage in plan for step in stage.steps if step.kind != "warm-up"]
        self._rows = {step.name: progress.rows(step) for step in self._steps}
        self._left = [step for step in self._steps if progress.exit_code(step) is None]
        self._broken = [step for step in self._steps if self._is_broken(step)]
        failures = [row for rows in self._rows.values() for row in rows if row.is_failure]
        self._known = [row for row in failures if known_fault(row)]
        self._new = [row for row in failures if not known_fault(row)]

    @property
    def exit_code(self) -> ExitCode:
        if self._new or self._broken:
            return ExitCode.VERDICT_FAILED
        return ExitCode.COULD_NOT_RUN if self._left else ExitCode.OK

    @property
    def headline(self) -> str:
        done = len(self._steps) - len(self._left)
        hint = " Run the same command again to go on." if self._left else ""
        return (
            f"{done} of {len(self._steps)} steps are done. {count(len(self._new), 'row')} and "
            f"{count(len(self._broken), 'step')} failed, besides libraries' known faults.{hint}"
        )

    def markdown(self) -> str:
        has_gpu = self._machine.has_gpu
        ours = [row for row in self._new if row.backend in OURS]
        sections = {
            "Speed": self._speeds(),
            "Verdicts of the gate": self._verdicts(),
            "Faults of ours": [*_failures(ours), *map(self._broken_step, self._broken)],
            "New failures of libraries, or of our adapters and budget": _failures(
                [row for row in self._new if row.backend not in OURS]
            ),
            "Libraries' known faults": self._known_faults(),
            "Our timers beside triton's do_bench": self._timers(),
            "Not done yet": [markdown.escape(some((step.name for step in self._left), 200))],
        }
        blocks = ["# GPU check"] if has_gpu else ["# Rehearsal of the GPU check", _REHEARSAL]
        blocks += [*map(markdown.escape, banner(self._machine.environment)), self.headline]
        for title, parts in sections.items():
            blocks += [f"## {title}", "\n\n".join(parts) or "None."]
        return "\n\n".join(blocks) + "\n"

    def _is_broken(self, step: Step) -> bool:
        """Whether it failed in a way that its rows do not show."""
        code, log = self._progress.exit_code(step), self._progress.log(step)
        if step.kind == "test":
            return bool(_failed_tests(log)) or code not in (None, 0, _NO_TESTS_SELECTED)
        if code == ExitCode.COULD_NOT_RUN and re.search("(nothing|little) was checked of", log):
            # Not every probe applies to every kernel, but a kernel must be able to run.
            return any(self._machine.unavailable[name] for name in step.backends)
        has_ended_well = re.search("did not pass:|failed accuracy:|could not run", log)
        return bool(code) and not (
            has_ended_well and any(row.is_failure for row in self._rows[step.name])
        )

    def _broken_step(self, step: Step) -> str:
        log = self._progress.log(step)
        shown = _failed_tests(log) or log.splitlines()[-15:]
        return f"**{markdown.escape(step.name)}**\n\n" + markdown.code_block("\n".join(shown))

    def _speeds(self) -> Iterator[str]:
        swept = [
            row for step in self._steps if step.kind == "sweep" for row in self._rows[step.name]
        ]
        summary = Summary(swept, _METRICS)
        for case in summary.case_tables():
            yield f"### {markdown.escape(case_title(case.row))}\n\n{markdown.table(case.table)}"
        if remarks := [*summary.warnings(), *summary.skips(), *summary.notes()]:
            yield markdown.bullets(remarks)

    def _verdicts(self) -> Iterator[str]:
        gates = [step for step in self._steps if step.kind == "gate"]
        rows = group_by(
            (row for step in gates for row in self._rows[step.name]), lambda r: r.backend
        )
        lines = []
        for name in dict.fromkeys(name for step in gates for name in step.backends):
            own = [step for step in gates if name in step.backends]
            done = sum(step not in self._left and step not in self._broken for step in own)
            tally = Counter(map(state_of, rows.get(name, ())))
            failed = sum(row.is_failure for row in rows.get(name, ()))
            cells = {
                BACKEND: name if self._machine.has_gpu else f"{name} (virtual GPU)",
                Column("result", is_text=True): _verdict(tally, failed, is_whole=done == len(own)),
                Column("steps done"): f"{done} of {len(own)}",
                Column("failed"): str(failed),
            }
            for word in ("imprecise", "pass", "oom", "skipped"):
                cells[Column(word)] = str(tally[word])
            lines.append(Line(cells))
        yield markdown.table(Table(lines))

    def _known_faults(self) -> Iterator[str]:
        for fault, rows in group_by(self._known, known_fault).items():
            assert fault is not None
            where = some(map(row_title, rows))
            yield markdown.bullets([f"{fault.description}: {count(len(rows), 'row')} ({where})"])

    def _timers(self) -> Iterator[str]:
        for step in self._steps:
            if step.name == "do_bench" and step not in self._left:
                yield markdown.code_block(self._progress.log(step).strip())


def _verdict(tally: Counter[str], failed: int, *, is_whole: bool) -> str:
    if failed:
        return "fail"
    if not (tally["pass"] or tally["imprecise"]):
        return "nothing checked"
    verdict = "imprecise" if tally["imprecise"] else "pass"
    return verdict if is_whole and not tally["oom"] else f"{verdict} so far"


def _failures(rows: Sequence[Row]) -> Iterator[str]:
    """The first of each backend's in each probe. results.jsonl has them all."""
    for first, *others in group_by(rows, lambda row: (row.backend, row.probe)).values():
        more = f", and {len(others)} more" if others else ""
        title = markdown.escape(f"{row_title(first)}{more}: {cause(first)}")
        yield f"**{state_of(first)}**: {title}\n\n{markdown.code_block(first.repro or '')}"


def _failed_tests(log: str) -> list[str]:
    """From `pytest -v`, which names each as it ends, so that a log that is cut short has them.

    One that is skipped for want of a package counts too, as it leaves something untried.
    """
    failed = re.findall(r"^(\S+::.*) (?:FAILED|ERROR)\b", log, re.MULTILINE)
    return failed + re.findall(r"^SKIPPED .*could not import.*", log, re.MULTILINE)
