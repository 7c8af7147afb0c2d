"""A comparison as a terminal table, or as Markdown for a pull request."""

from collections import Counter
from collections.abc import Iterator, Sequence

import pandas as pd

from tritonbench_attn.report import markdown
from tritonbench_attn.report.terminal import grid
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
from tritonbench_attn.results.repeats import probe_of
from tritonbench_attn.results.row import Row
from tritonbench_attn.revisions.compare import REGRESSIONS, Change, Comparison, Kind, Outcome
from tritonbench_attn.revisions.estimates import Effect, mean_effect

MAX_COMMENT_BYTES = 65_000  # GitHub refuses a comment over 65,536 characters
ROWS_SHOWN = 50
_NOT_TIMED = "not timed"
EXPLAINED = (Kind.LESS_ACCURATE, Kind.BROKEN, Kind.FAILING)


def comparison_table(comparison: Comparison, *, show_all: bool = False) -> str:
    shown, rest = _split(comparison, show_all)
    moved = [wrap(line, 2) for line in comparison.environment_changes]
    details = [terminal_detail(change) for change in shown if change.kind in EXPLAINED]
    parts = [
        headline(comparison),
        "\n".join(["The environment changed:", *moved]) if moved else "",
        "\n".join(map(wrap, _overview(comparison))),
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
    """The outcome in one line, which claims no more than was decided."""
    match comparison.outcome:
        case Outcome.NOTHING_IN_COMMON:
            return "Nothing was compared: BASE and NEW have no rows in common"
        case Outcome.REGRESSED:
            return count(len(comparison.regressions), "regression")
        case Outcome.FAILING:
            return f"{count(len(comparison.of_kind(Kind.FAILING)), 'row')} failing"
        case Outcome.INCOMPLETE:
            verb = "is" if len(comparison.incomplete) == 1 else "are"
            return f"Undecided: {' and '.join(comparison.incomplete)} {verb} incomplete"
        case Outcome.UNCHECKED:
            rows = count(len(comparison.of_kind(Kind.UNCHECKED)), "row")
            return f"Undecided: accuracy is unchecked in {rows}"
        case Outcome.MAY_BE_SLOWER:
            rows, threshold = count(len(comparison.suspects), "row"), comparison.threshold_pct
            return f"Undecided: {rows} may be slower, by an estimate of over {threshold:g}%"
        case Outcome.TOO_MANY_UNDECIDED:
            undecided = len(comparison.undecided)
            rows = count(undecided + len(comparison.cleared), "timed row")
            return f"Undecided: {undecided} of {rows} could not be judged"
        case Outcome.NO_REGRESSION:
            return _no_regression(comparison)


def _no_regression(comparison: Comparison) -> str:
    """Says how far the finding reaches, and which rows it leaves out."""
    cleared, undecided = len(comparison.cleared), len(comparison.undecided)
    if not cleared:
        claim = "No regression in accuracy; speed was not judged"
    elif undecided:
        claim = f"No regression in {cleared} of {cleared + undecided} timed rows"
    else:
        claim = "No regression found"
    results = Counter(map(_result, comparison.changes))
    words = (Kind.FAILING, Kind.UNDECIDED, _NOT_TIMED)
    left_out = ", ".join(f"{results[word]} {word}" for word in words if results[word])
    return f"{claim} ({left_out})" if left_out else claim


def _result(change: Change) -> str:
    if change.kind is Kind.SAME and change.row.status == "ok" and not change.effect:
        return _NOT_TIMED
    return change.kind


def _overview(comparison: Comparison) -> list[str]:
    kinds = Counter(map(_result, comparison.changes))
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
    return changes[:most], [f"... and {others} more (--all)"] if others > 0 else []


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
        "result": _result(change),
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
