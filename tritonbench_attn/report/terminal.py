"""The table that a terminal shows: a block for each case, then whatever needs attention."""

import textwrap
from collections.abc import Iterator, Sequence

from tritonbench_attn.gate.causes import Cause
from tritonbench_attn.gate.wording import entry
from tritonbench_attn.phrases import printable
from tritonbench_attn.report import causes
from tritonbench_attn.report.summary import LONG_COLUMNS, CaseTable, Summary
from tritonbench_attn.report.table import NOTES, Line, Table, as_text
from tritonbench_attn.report.text import (
    WIDTH,
    banner,
    case_title,
    coverage_lines,
    wrap,
)
from tritonbench_attn.results.records import Coverage, Environment
from tritonbench_attn.results.repeats import group_by
from tritonbench_attn.results.row import Row


def render_table(
    rows: Sequence[Row],
    environment: Environment,
    *,
    metrics: Sequence[str] = (),
    coverage: Sequence[Coverage] = (),
) -> str:
    """Renders a run. The default `metrics` are latency, throughput, speedup and accuracy."""
    summary = Summary(rows, metrics)
    parts = [
        "\n".join(map(wrap, banner(environment, timed=summary.is_timed))),
        *_case_blocks(summary.case_tables()),
        _section("Checks", as_text(summary.check_counts())),
        _section("Coverage", [wrap(line, 2) for line in coverage_lines(coverage)]),
        _section("Failures", list(_failures(causes.causes_in(rows)))),
        _section("Warnings", [wrap(line, 2) for line in summary.warnings()]),
        _section("Skipped", [wrap(line, 2) for line in summary.skips()]),
        _section("Notes", [wrap(line, 2) for line in summary.notes()]),
    ]
    return "\n\n".join(filter(None, parts))


def _case_blocks(cases: list[CaseTable]) -> list[str]:
    """Draws each case. Those with the same columns are laid out together, so that they line up."""
    blocks = {}
    for alike in group_by(cases, lambda case: tuple(case.table.lines[0].cells)).values():
        together = Table([line for case in alike for line in case.table.lines])
        titles, rule, *body = as_text(together, without=(NOTES, *LONG_COLUMNS), empty="-")
        texts = iter(body)
        for case in alike:
            block = [wrap(case_title(case.row)), titles, rule]
            for line in case.table.lines:
                block += _with_notes(next(texts), line, len(rule))
            blocks[id(case)] = "\n".join(block)
    return [blocks[id(case)] for case in cases]


def _with_notes(text: str, line: Line, table_width: int) -> Iterator[str]:
    """Yields a line with its notes beside it, or below it if they do not fit."""
    notes = line.cell(NOTES)
    beside = f"{text:{table_width}}  {notes}".rstrip()
    if len(beside) <= WIDTH or not notes:
        yield beside
    else:
        yield text
        yield wrap(notes, 4)
    for column in LONG_COLUMNS:
        if line.cell(column):
            yield wrap(f"{column.title}: {line.cell(column)}", 4)


def _failures(found: Sequence[Cause]) -> Iterator[str]:
    for index, cause in enumerate(found):
        body = causes.laid_out(cause, is_full=index < causes.EXPLAINED_IN_FULL)
        if rerun := causes.rerun(cause):  # never wrapped: it is there to be pasted
            body += f"\n{entry('rerun', printable(rerun), wrap=False)}"
        yield f"{wrap(causes.title(cause), 2)}\n{textwrap.indent(body, '    ')}"


def _section(title: str, entries: list[str]) -> str:
    return "\n".join([title, *entries]) if entries else ""
