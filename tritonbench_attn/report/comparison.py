"""A comparison as a terminal table, or as Markdown for a pull request."""

from collections import Counter
from collections.abc import Iterator, Sequence

import pandas as pd

from tritonbench_attn.report import markdown
from tritonbench_attn.report.table import grid
from tritonbench_attn.report.text import (
    cause,
    count,
    number,
    one_line,
    percent_change,
    printable,
    row_title,
    wrap,
)
from tritonbench_attn.results.compare import REGRESSIONS, Change, Comparison, Kind
from tritonbench_attn.results.estimates import Effect, mean_effect
from tritonbench_attn.results.repeats import probe_of
from tritonbench_attn.results.row import Row

MAX_COMMENT_BYTES = 65_000  # GitHub refuses a comment over 65,536 characters
ROWS_SHOWN = 50
_DOUBTFUL = (Kind.FAILING, Kind.INCONCLUSIVE)
EXPLAINED = (Kind.LESS_ACCURATE, Kind.BROKEN, Kind.FAILING)


def comparison_table(comparison: Comparison, *, show_all: bool = False) -> str:
    shown, rest = _split(comparison, show_all)
    moved = [wrap(line, 2) for line in comparison.environment_changes]
    details = [terminal_detail(change) for change in shown if change.kind in EXPLAINED]
    parts = [
        "\n".join(["The environment changed:", *moved]) if moved else "",
        "\n".join(map(wrap, [headline(comparison), *_overview(comparison)])),
        "\n".join([*grid(_frame(_lines(shown, comparison))), *rest]) if shown else "",
        "\n".join(details),
        "\n".join(map(wrap, comparison.notes)),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def comparison_markdown(comparison: Comparison, *, show_all: bool = False) -> str:
    return markdown.fit(_markdown_blocks(comparison, show_all), MAX_COMMENT_BYTES)


def _markdown_blocks(comparison: Comparison, show_all: bool) -> Iterator[str]:
    shown, rest = _split(comparison, show_all)
    yield f"## {headline(comparison)}"
    if comparison.environment_changes:
        yield f"**The environment changed:**\n\n{markdown.bullets(comparison.environment_changes)}"
    yield from map(markdown.escape, [*_overview(comparison), *comparison.notes])
    lines = _lines(shown, comparison)
    for start in range(0, len(lines), ROWS_SHOWN):  # in pieces, so that a cut keeps the worst
        yield markdown.table(lines[start : start + ROWS_SHOWN])
    yield from rest
    yield from (markdown_detail(change) for change in shown if change.kind in EXPLAINED)


def headline(comparison: Comparison) -> str:
    if not comparison.common_rows:
        return "Nothing was compared: BASE and NEW have no rows in common"
    if comparison.regressions:
        return count(len(comparison.regressions), "regression")
    kinds = Counter(change.kind for change in comparison.changes)
    doubts = [f"{count(kinds[kind], 'row')} {kind}" for kind in _DOUBTFUL if kinds[kind]]
    if comparison.incomplete:
        verb = "is" if len(comparison.incomplete) == 1 else "are"
        return f"No verdict: {' and '.join(comparison.incomplete)} {verb} incomplete"
    return "No regression found" + (f" ({', '.join(doubts)})" if doubts else "")


def _overview(comparison: Comparison) -> list[str]:
    kinds = Counter(change.kind for change in comparison.changes)
    tally = ", ".join(f"{amount} {kind}" for kind, amount in kinds.items()) or "none"
    lines = [f"Rows: {tally}. Threshold: {comparison.threshold_pct:g}%."]
    if effects := [change.effect for change in comparison.changes if change.effect]:
        subject = f"Time relative to {comparison.relative_to}" if comparison.relative_to else "Time"
        mean, over = mean_effect(effects), count(len(effects), "row")
        lines.append(
            f"{subject}: {percent_change(mean.ratio)} (geometric mean over {over} in both), "
            f"with an interval of {interval_text(mean)}."
        )
    return lines


def _split(comparison: Comparison, show_all: bool) -> tuple[list[Change], list[str]]:
    """The rows to list, which include every regression, and a line about the others."""
    changes = comparison.changes
    regressions = sum(change.kind in REGRESSIONS for change in changes)
    most = len(changes) if show_all else max(ROWS_SHOWN, regressions)
    others = len(changes) - most
    return changes[:most], [f"... and {others} more, none a regression (--all)"] * (others > 0)


def _frame(lines: list[dict[str, str]]) -> pd.DataFrame:
    cells = pd.DataFrame(lines)
    return cells.loc[:, (cells != "").any()]


def _lines(changes: Sequence[Change], comparison: Comparison) -> list[dict[str, str]]:
    ops = Counter(case_id for case_id, _ in {(c.row.case_id, c.row.op) for c in changes})
    reference = comparison.relative_to and one_line(comparison.relative_to)
    return [_line(change, reference, with_op=ops[change.row.case_id] > 1) for change in changes]


def _line(change: Change, reference: str | None, with_op: bool) -> dict[str, str]:
    row, effect = change.row, change.effect
    case = " ".join(filter(None, [row.op if with_op else None, row.case_id, probe_of(row)]))
    times = {"base ms": _time(change.base), "new ms": _time(None if row is change.base else row)}
    # Beside a percentage stand the very two figures that it is the change between.
    pair = [number(effect.base, 4), number(effect.new, 4)] if effect else ["", ""]
    if reference:
        shares = dict(zip((f"base / {reference}", f"new / {reference}"), pair, strict=True))
        times = shares | (dict.fromkeys(times, "") if effect else times)
    elif effect:
        times = dict(zip(times, pair, strict=True))
    return {
        "result": change.kind,
        f"change vs {reference}" if reference else "change": percent_change(effect.ratio)
        if effect
        else "",
        "interval": interval_text(change.effect),
        **times,
        "backend": one_line(row.backend),
        "mode": one_line(row.mode),
        "case": one_line(case),
        "notes": "" if change.kind in EXPLAINED else one_line(change.detail),
    }


def interval_text(effect: Effect | None) -> str:
    return f"{percent_change(effect.low)} to {percent_change(effect.high)}" if effect else ""


def _time(row: Row | None) -> str:
    return number(row.latency_ms, 4) if row and row.latency_ms and row.has_valid_time else ""


def _explanation(change: Change) -> str:
    return ": ".join(filter(None, [row_title(change.row), change.detail, cause(change.row)]))


def markdown_detail(change: Change) -> str:
    rerun = f"\n\n{markdown.code_block(change.row.repro)}" if change.row.repro else ""
    return f"**{change.kind}**: {markdown.escape(_explanation(change))}{rerun}"


def terminal_detail(change: Change) -> str:
    rerun = f"\n  rerun: {printable(change.row.repro)}" if change.row.repro else ""
    return wrap(f"{change.kind}: {_explanation(change)}") + rerun
