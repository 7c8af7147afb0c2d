"""What `run --against` found: a line for each case, and one in all."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from tritonbench_attn.report import compiled, markdown
from tritonbench_attn.report.comparison import (
    EXPLAINED,
    MAX_COMMENT_BYTES,
    ROWS_SHOWN,
    interval_text,
    markdown_detail,
    terminal_detail,
)
from tritonbench_attn.report.terminal import grid
from tritonbench_attn.report.text import (
    banner,
    cause,
    count,
    number,
    one_line,
    outcome,
    percent_change,
    row_title,
    some,
    wrap,
)
from tritonbench_attn.results.row import BROKEN, Row
from tritonbench_attn.revisions.changes import Against, same_bits
from tritonbench_attn.revisions.compare import Change, Kind, worst_first
from tritonbench_attn.revisions.estimates import mean_effect


def against_table(against: Against, environment: Mapping[str, Any]) -> str:
    cells = pd.DataFrame(_lines(against.changes))
    parts = [
        "\n".join(map(wrap, _opening(against, environment))),
        "\n".join(grid(cells.loc[:, (cells != "").any()])) if against.changes else "",
        "\n".join(
            terminal_detail(change) for change in against.changes if change.kind in EXPLAINED
        ),
        compiled.render_figures(against.compiled, environment) if against.compiled else "",
        "\n".join(map(wrap, _notes(against))),
        one_line(conclusion(against)),
    ]
    return "\n\n".join(filter(None, parts))


def against_markdown(against: Against, environment: Mapping[str, Any]) -> str:
    return markdown.fit(_blocks(against, environment), MAX_COMMENT_BYTES).rstrip()


def _blocks(against: Against, environment: Mapping[str, Any]) -> Iterator[str]:
    changes = sorted(against.changes, key=worst_first)  # so that a cut keeps the worst
    yield f"**{markdown.escape(conclusion(against))}**"
    yield from map(markdown.escape, _opening(against, environment))
    lines = _lines(changes)
    for start in range(0, len(lines), ROWS_SHOWN):
        yield markdown.table(lines[start : start + ROWS_SHOWN])
    yield from (markdown_detail(change) for change in changes if change.kind in EXPLAINED)
    for title, kernels in compiled.by_launch(against.compiled).items():
        yield f"{markdown.escape(title)}\n\n{markdown.table(list(map(compiled.changed, kernels)))}"
    yield f"{compiled.NOTICE}." * bool(against.compiled)
    yield markdown.bullets(_notes(against))


def conclusion(against: Against) -> str:
    changes = sorted(against.changes, key=worst_first)
    tally = ", ".join(f"{n} {word}" for word, n in Counter(map(_result, changes)).items())
    speed = "speed was not judged"
    if effects := [change.effect for change in changes if change.effect]:
        mean = mean_effect(effects)  # never without its interval: an undecided case can be far off
        speed = (
            f"time {percent_change(mean.ratio)} ({interval_text(mean)}) "
            f"over {count(len(effects), 'case')}, threshold {against.threshold:g}%"
        )
    return f"Against {against.label}: {tally or 'no case ran'}; {speed}"


def _opening(against: Against, environment: Mapping[str, Any]) -> list[str]:
    is_timed = any(change.effect for change in against.changes)
    edited = some(against.edited, 6) or "none of the code that was imported"
    return [
        *banner(environment, timed=is_timed),
        f"Changed since {against.label} ({against.commit[:10]}): {edited}",
    ]


def _result(change: Change) -> str:
    if change.kind is Kind.SAME and not change.effect:
        return "not timed" if change.row.status == "ok" else change.row.status
    return change.kind


def _lines(changes: list[Change]) -> list[dict[str, str]]:
    """What is the same on every line gets no column."""
    varies = [
        name for name in ("backend", "op") if len({getattr(c.row, name) for c in changes}) > 1
    ]
    return [
        {
            "result": _result(change),
            "change": percent_change(change.effect.ratio) if change.effect else "",
            "interval": interval_text(change.effect),
            "ms": " -> ".join(number(ms) for ms in (change.effect or ())[:2]),
            "accuracy": f"{_accuracy(change.base)} -> {_accuracy(change.row)}",
            "bits": {True: "identical", False: "differ", None: ""}[same_bits(change)],
            "case": one_line(
                " ".join(getattr(change.row, name) for name in (*varies, "mode", "case_id"))
            ),
        }
        for change in changes
    ]


def _accuracy(row: Row | None) -> str:
    """Its verdict, and the share of its budget that it used."""
    if row is None:
        return "absent"
    used = row.budget_used
    return outcome(row) + ("" if not used else f" {used:.2f}" if used < 100 else " 100+")


def _notes(against: Against) -> list[str]:
    notes = list(against.notes)
    for change in against.changes:
        base, row = change.base, change.row
        if base and base.status in BROKEN:
            notes.append(f"{row_title(base)}: {cause(base)}")
        if change.kind is Kind.UNDECIDED and change.detail:
            notes.append(f"{row_title(row)}: {change.detail}")
        for side in filter(None, (base, row)):
            notes += [f"{side.backend}: {warning}" for warning in side.warnings or ()]
    if any(_result(change) == "not timed" for change in against.changes):
        notes.append("Without a GPU, Triton kernels get verdicts and no times.")
    return list(dict.fromkeys(notes))
