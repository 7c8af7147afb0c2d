"""The table that a terminal shows: a block for each case, then whatever needs attention."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pandas as pd
from tabulate import tabulate

from tritonbench_attn.report.summary import CaseTable, Summary
from tritonbench_attn.report.text import (
    WIDTH,
    banner,
    case_title,
    cause,
    coverage_lines,
    explanation,
    outcome,
    printable,
    row_title,
    wrap,
)
from tritonbench_attn.results.records import Coverage
from tritonbench_attn.results.repeats import group_by
from tritonbench_attn.results.row import Row

_LEFT_ALIGNED = {"backend", "mode", "accuracy", "result", "case", "notes"}
_FAILURES_SHOWN = 3  # for each backend and kind of failure
_OWN_LINE = ("kernels", "config")  # too long for a column


def render_table(
    rows: Sequence[Row],
    environment: Mapping[str, Any],
    *,
    metrics: Sequence[str] = (),
    coverage: Sequence[Coverage] = (),
) -> str:
    """`metrics` are names from METRICS. Without them: latency, throughput, speedup, accuracy."""
    summary = Summary(rows, metrics)
    checks = summary.check_counts()
    parts = [
        "\n".join(map(wrap, banner(environment, timed=summary.is_timed))),
        *_case_blocks(summary.case_tables()),
        "\n".join(["Checks", *grid(pd.DataFrame(checks))]) if checks else "",
        _section("Coverage", [wrap(line, 2) for line in coverage_lines(coverage)]),
        _section("Failures", list(_failures(summary.failures()))),
        _section("Warnings", [wrap(line, 2) for line in summary.warnings()]),
        _section("Skipped", [wrap(line, 2) for line in summary.skips()]),
        _section("Notes", [wrap(line, 2) for line in summary.notes()]),
    ]
    return "\n\n".join(filter(None, parts))


def grid(cells: pd.DataFrame) -> list[str]:
    """The lines of a table of text: titles, a rule, then one for each row."""
    aligns = ["left" if title in _LEFT_ALIGNED else "right" for title in cells]
    # As a row, the titles escape the padding that tabulate gives to headers.
    lines = [list(cells), *cells.to_numpy().tolist()]
    text = tabulate(lines, tablefmt="simple", disable_numparse=True, colalign=aligns)
    rule, titles, *body, _ = (line.rstrip() for line in str(text).split("\n"))
    return [titles, rule, *body]


def _case_blocks(tables: list[CaseTable]) -> list[str]:
    """Cases that have the same columns are laid out together, so that theirs line up."""
    blocks = {}
    for alike in group_by(tables, lambda table: tuple(table.lines[0])).values():
        cells = pd.DataFrame([line for table in alike for line in table.lines])
        cells = cells.drop(columns=["notes", *_OWN_LINE], errors="ignore")
        is_used = (cells != "").any() | (cells.columns == "backend")
        titles, rule, *body = grid(cells.loc[:, is_used].replace("", "-"))
        texts = iter(body)
        for table in alike:
            lines = [wrap(case_title(table.row)), titles, rule]
            for line in table.lines:
                lines.extend(_annotated(next(texts), line, len(rule)))
            blocks[id(table)] = "\n".join(lines)
    return [blocks[id(table)] for table in tables]


def _annotated(text: str, line: Mapping[str, str], table_width: int) -> Iterator[str]:
    beside = f"{text:{table_width}}  {line['notes']}".rstrip()
    if len(beside) <= WIDTH or not line["notes"]:
        yield beside
    else:
        yield from (text, wrap(line["notes"], 4))
    yield from (wrap(f"{name}: {line[name]}", 4) for name in _OWN_LINE if line.get(name))


def _failures(rows: list[Row]) -> Iterator[str]:
    """A kernel that is wrong everywhere must not push the others off the screen."""
    for (backend, word), alike in group_by(rows, lambda r: (r.backend, outcome(r))).items():
        yield from map(_failure, alike[:_FAILURES_SHOWN])
        if more := len(alike[_FAILURES_SHOWN:]):
            yield wrap(f"{word}: {backend} on {more} more; `report --format markdown` lists all", 2)


def _failure(row: Row) -> str:
    lines = [wrap(f"{outcome(row)}: {row_title(row)}", 2, hang=4), wrap(cause(row), 4, hang=0)]
    lines.append(textwrap.indent(explanation(row), "    "))
    if row.repro:  # never wrapped: it is there to be pasted
        lines.append(f"    rerun: {printable(row.repro)}")
    return "\n".join(filter(None, lines))


def _section(title: str, entries: list[str]) -> str:
    return "\n".join([title, *entries]) if entries else ""
