"""A comparison as a terminal table, or as Markdown for a pull request."""

from collections import Counter
from collections.abc import Iterator

from tritonbench_attn.phrases import count
from tritonbench_attn.report import markdown
from tritonbench_attn.report.change_table import (
    NOT_TIMED,
    ROWS_SHOWN,
    changes_table,
    interval_text,
    markdown_details,
    result_of,
    terminal_details,
)
from tritonbench_attn.report.table import as_text
from tritonbench_attn.report.text import (
    percent_change,
    wrap,
)
from tritonbench_attn.revisions.change import REGRESSIONS, Change, Kind
from tritonbench_attn.revisions.compare import Comparison, Outcome
from tritonbench_attn.revisions.estimates import mean_effect


def comparison_table(comparison: Comparison, *, show_all: bool = False) -> str:
    shown, rest = _split(comparison, show_all)
    moved = [wrap(line, 2) for line in comparison.environment_changes]
    parts = [
        headline(comparison),
        "\n".join(["The environment changed:", *moved]) if moved else "",
        "\n".join(map(wrap, _overview(comparison))),
        "\n".join([*as_text(changes_table(shown, comparison.relative_to)), *rest]),
        terminal_details(shown),
        "\n".join(map(wrap, comparison.notes)),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def comparison_markdown(comparison: Comparison, *, show_all: bool = False) -> str:
    return markdown.fit(_markdown_blocks(comparison, show_all), markdown.MAX_COMMENT_BYTES)


def _markdown_blocks(comparison: Comparison, show_all: bool) -> Iterator[str]:
    shown, rest = _split(comparison, show_all)
    yield f"## {headline(comparison)}"
    if comparison.environment_changes:
        yield f"**The environment changed:**\n\n{markdown.bullets(comparison.environment_changes)}"
    yield from map(markdown.escape, [*_overview(comparison), *comparison.notes])
    table = changes_table(shown, comparison.relative_to)
    yield from map(markdown.table, table.in_pieces(ROWS_SHOWN))  # so that a cut keeps the worst
    yield from rest
    yield from markdown_details(shown)


def headline(comparison: Comparison) -> str:
    """States the outcome in one line, which claims no more than was decided."""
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
    results = Counter(map(result_of, comparison.changes))
    words = (Kind.FAILING, Kind.UNDECIDED, NOT_TIMED)
    left_out = ", ".join(f"{results[word]} {word}" for word in words if results[word])
    return f"{claim} ({left_out})" if left_out else claim


def _overview(comparison: Comparison) -> list[str]:
    kinds = Counter(map(result_of, comparison.changes))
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
    """Returns the changes to list, which include every regression, and a line about the others."""
    changes = comparison.changes
    regressions = sum(change.kind in REGRESSIONS for change in changes)
    most = len(changes) if show_all else max(ROWS_SHOWN, regressions)
    others = len(changes) - most
    return changes[:most], [f"... and {others} more (--all)"] if others > 0 else []
