"""What `run --against` found: a line for each case, and one in all."""

from collections import Counter
from collections.abc import Iterator

from tritonbench_attn.phrases import count, some
from tritonbench_attn.report import compiled, markdown
from tritonbench_attn.report.change_table import (
    NOT_TIMED,
    ROWS_SHOWN,
    interval_text,
    markdown_details,
    result_of,
    terminal_details,
    verdict_cells,
)
from tritonbench_attn.report.table import CASE, Column, Line, Table, as_text
from tritonbench_attn.report.text import (
    banner,
    budget_share,
    cause,
    milliseconds,
    one_line,
    outcome,
    percent_change,
    row_title,
    wrap,
)
from tritonbench_attn.results.records import Environment
from tritonbench_attn.results.row import BROKEN, Row
from tritonbench_attn.revisions.change import Change, Kind, worst_first
from tritonbench_attn.revisions.estimates import mean_effect
from tritonbench_attn.revisions.paired import Against, is_same_answer


def against_table(against: Against, environment: Environment) -> str:
    parts = [
        "\n".join(map(wrap, _opening(against, environment))),
        "\n".join(as_text(_table(against.changes))),
        terminal_details(against.changes),
        compiled.render_figures(against.compiled, environment) if against.compiled else "",
        "\n".join(map(wrap, _notes(against))),
        one_line(conclusion(against)),
    ]
    return "\n\n".join(filter(None, parts))


def against_markdown(against: Against, environment: Environment) -> str:
    return markdown.fit(_blocks(against, environment), markdown.MAX_COMMENT_BYTES).rstrip()


def _blocks(against: Against, environment: Environment) -> Iterator[str]:
    changes = sorted(against.changes, key=worst_first)  # so that a cut keeps the worst
    yield f"**{markdown.escape(conclusion(against))}**"
    yield from map(markdown.escape, _opening(against, environment))
    yield from map(markdown.table, _table(changes).in_pieces(ROWS_SHOWN))
    yield from markdown_details(changes)
    for title, kernels in compiled.by_launch(against.compiled).items():
        yield f"{markdown.escape(title)}\n\n{markdown.table(compiled.figures_table(kernels))}"
    if against.compiled:
        yield f"{compiled.NOTICE}."
    yield markdown.bullets(_notes(against))


def conclusion(against: Against) -> str:
    changes = sorted(against.changes, key=worst_first)
    tally = ", ".join(f"{n} {word}" for word, n in Counter(map(result_of, changes)).items())
    speed = "speed was not judged"
    if effects := [change.effect for change in changes if change.effect]:
        mean = mean_effect(effects)  # never without its interval: an undecided case can be far off
        speed = (
            f"time {percent_change(mean.ratio)} ({interval_text(mean)}) "
            f"over {count(len(effects), 'case')}, threshold {against.threshold:g}%"
        )
    return f"Against {against.label}: {tally or 'no case ran'}; {speed}"


def _opening(against: Against, environment: Environment) -> list[str]:
    is_timed = any(change.effect for change in against.changes)
    edited = some(against.edited, 6) or "none of the code that these cases imported"
    return [
        *banner(environment, timed=is_timed),
        f"Changed since {against.label} ({against.commit[:10]}): {edited}",
    ]


def _table(changes: list[Change]) -> Table:
    """Makes a line for each change. It names the backend and the operator only if they vary."""
    has_many_backends = len({change.row.backend for change in changes}) > 1
    has_many_ops = len({change.row.op for change in changes}) > 1
    lines = []
    for change in changes:
        row, effect = change.row, change.effect
        case = [row.mode, row.case_id]
        if has_many_ops:
            case.insert(0, row.op)
        if has_many_backends:
            case.insert(0, row.backend)
        times = f"{milliseconds(effect.base)} -> {milliseconds(effect.new)}" if effect else ""
        cells = {
            **verdict_cells(change),
            Column("ms"): times,
            Column("accuracy", is_text=True): f"{_accuracy(change.base)} -> {_accuracy(row)}",
            Column("bits"): {True: "identical", False: "differ", None: ""}[is_same_answer(change)],
            CASE: " ".join(case),
        }
        lines.append(Line(cells, row))
    return Table(lines)


def _accuracy(row: Row | None) -> str:
    """Gives a row's verdict, and the share of its budget that it used."""
    if row is None:
        return "absent"
    return f"{outcome(row)} {budget_share(row.budget_used)}".strip()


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
    if any(result_of(change) == NOT_TIMED for change in against.changes):
        notes.append("Without a GPU, Triton kernels get verdicts and no times.")
    return list(dict.fromkeys(notes))
