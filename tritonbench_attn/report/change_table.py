"""The table and the explanations of changed rows, for `compare`, `--against` and the page."""

from collections import Counter
from collections.abc import Iterator, Sequence

from tritonbench_attn.phrases import printable
from tritonbench_attn.report import markdown
from tritonbench_attn.report.causes import way_of_failing
from tritonbench_attn.report.table import BACKEND, CASE, MODE, NOTES, Column, Line, Table
from tritonbench_attn.report.text import (
    cause,
    milliseconds,
    percent_change,
    row_title,
    wrap,
)
from tritonbench_attn.results.repeats import group_by, probe_of
from tritonbench_attn.results.row import Row
from tritonbench_attn.revisions.change import Change, Kind
from tritonbench_attn.revisions.estimates import Effect

ROWS_SHOWN = 50
NOT_TIMED = "not timed"
_EXPLAINED = (Kind.LESS_ACCURATE, Kind.BROKEN, Kind.FAILING)  # below the table, with a rerun


def result_of(change: Change) -> str:
    """Returns the word for a change. One that has no times is not said to be the same."""
    if change.kind is Kind.SAME and not change.effect:
        return NOT_TIMED if change.row.status == "ok" else change.row.status
    return change.kind


def interval_text(effect: Effect) -> str:
    return f"{percent_change(effect.low)} to {percent_change(effect.high)}"


def verdict_cells(change: Change, relative_to: str | None = None) -> dict[Column, str]:
    """Returns the cells with which every table of changes starts."""
    effect = change.effect
    title = f"change vs {relative_to}" if relative_to else "change"
    return {
        Column("result", is_text=True): result_of(change),
        Column(title): percent_change(effect.ratio) if effect else "",
        Column("interval"): interval_text(effect) if effect else "",
    }


def changes_table(
    changes: Sequence[Change], relative_to: str | None, *, with_every_detail: bool = False
) -> Table:
    """Makes a line for each change. By default it leaves out the details that are given below."""
    operators = Counter(case_id for case_id, _ in {(c.row.case_id, c.row.op) for c in changes})
    lines = []
    for change in changes:
        row = change.row
        op = row.op if operators[row.case_id] > 1 else None
        has_detail = with_every_detail or change.kind not in _EXPLAINED
        cells = {
            **verdict_cells(change, relative_to),
            **_time_cells(change, relative_to),
            BACKEND: row.backend,
            MODE: row.mode,
            CASE: " ".join(filter(None, [op, row.case_id, probe_of(row)])),
            NOTES: change.detail if has_detail else "",
        }
        lines.append(Line(cells, row))
    return Table(lines)


def _time_cells(change: Change, relative_to: str | None) -> dict[Column, str]:
    """Gives both sides' figures: the very two that the percentage is the change between."""
    effect = change.effect
    shares = times = ("", "")
    if effect and relative_to:
        shares = milliseconds(effect.base), milliseconds(effect.new)
    elif effect:
        times = milliseconds(effect.base), milliseconds(effect.new)
    else:
        is_missing = change.row is change.base
        times = _time(change.base), "" if is_missing else _time(change.row)
    return {
        Column(f"base / {relative_to}"): shares[0],
        Column(f"new / {relative_to}"): shares[1],
        Column("base ms"): times[0],
        Column("new ms"): times[1],
    }


def _time(row: Row | None) -> str:
    return milliseconds(row.latency_ms) if row and row.latency_ms and row.has_valid_time else ""


def terminal_details(changes: Sequence[Change]) -> str:
    lines = []
    for alike in _by_cause(changes):
        lines.append(wrap(f"{alike[0].kind}: {_explanation(alike)}"))
        if rerun := alike[0].row.repro:
            lines.append(f"  rerun: {printable(rerun)}")
    return "\n".join(lines)


def markdown_details(changes: Sequence[Change]) -> Iterator[str]:
    for alike in _by_cause(changes):
        rerun = f"\n\n{markdown.code_block(alike[0].row.repro)}" if alike[0].row.repro else ""
        yield f"**{alike[0].kind}**: {markdown.escape(_explanation(alike))}{rerun}"


def _by_cause(changes: Sequence[Change]) -> list[list[Change]]:
    explained = (change for change in changes if change.kind in _EXPLAINED)
    groups = group_by(explained, lambda c: (c.kind, c.row.backend, way_of_failing(c.row)))
    return [sorted(alike, key=lambda change: change.row.case.size) for alike in groups.values()]


def _explanation(alike: Sequence[Change]) -> str:
    row = alike[0].row
    text = ": ".join(filter(None, [row_title(row), alike[0].detail, cause(row)]))
    return f"{text} (and {len(alike) - 1} more like it)" if len(alike) > 1 else text
