"""A comparison as a terminal table, or as Markdown for a pull request."""

import itertools
from collections import Counter
from collections.abc import Iterator

from tritonbench_attn.phrases import count
from tritonbench_attn.report import markdown
from tritonbench_attn.report.change_table import (
    ROWS_SHOWN,
    changes_table,
    interval_text,
    markdown_details,
    result_of,
    terminal_details,
)
from tritonbench_attn.report.outcomes import outcome_of_comparison
from tritonbench_attn.report.table import as_text
from tritonbench_attn.report.text import (
    opening,
    percent_change,
    wrap,
)
from tritonbench_attn.revisions.change import REGRESSIONS, Change
from tritonbench_attn.revisions.compare import Comparison
from tritonbench_attn.revisions.estimates import mean_effect


def comparison_table(comparison: Comparison, *, show_all: bool = False) -> str:
    shown, rest = _split(comparison, show_all)
    moved = [wrap(line, 2) for line in comparison.environment_changes]
    parts = [
        opening(outcome_of_comparison(comparison)),
        "\n".join(["The environment changed:", *moved]) if moved else "",
        "\n".join(map(wrap, tally_lines(comparison))),
        "\n".join([*as_text(changes_table(shown, comparison.relative_to)), *rest]),
        terminal_details(shown),
        "\n".join(map(wrap, comparison.notes)),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def comparison_markdown(comparison: Comparison, *, show_all: bool = False) -> str:
    first = markdown.opening(outcome_of_comparison(comparison))
    blocks = itertools.chain(first, comparison_blocks(comparison, show_all))
    return markdown.fit(blocks, markdown.MAX_COMMENT_BYTES)


def comparison_blocks(comparison: Comparison, show_all: bool) -> Iterator[str]:
    shown, rest = _split(comparison, show_all)
    if comparison.environment_changes:
        yield f"**The environment changed:**\n\n{markdown.bullets(comparison.environment_changes)}"
    yield from map(markdown.escape, [*tally_lines(comparison), *comparison.notes])
    table = changes_table(shown, comparison.relative_to)
    yield from map(markdown.table, table.in_pieces(ROWS_SHOWN))  # so that a cut keeps the worst
    yield from rest
    yield from markdown_details(shown)


def tally_lines(comparison: Comparison) -> list[str]:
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
