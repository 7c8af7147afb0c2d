"""What `run --against` found: a line for each case, and one in all."""

from collections import Counter
from collections.abc import Iterator, Sequence

from tritonbench_attn.phrases import count, some
from tritonbench_attn.report import compiled, markdown
from tritonbench_attn.report.change_table import (
    NOT_TIMED,
    ROWS_SHOWN,
    interval_text,
    result_of,
    terminal_details,
    verdict_cells,
)
from tritonbench_attn.report.table import CASE, Column, Line, Table, as_text
from tritonbench_attn.report.text import (
    budget_share,
    cause,
    milliseconds,
    one_line,
    percent_change,
    row_title,
    state_of,
    wrap,
)
from tritonbench_attn.results.records import Environment
from tritonbench_attn.results.row import BROKEN, Row
from tritonbench_attn.revisions.change import Change, Kind, worst_first
from tritonbench_attn.revisions.estimates import mean_effect
from tritonbench_attn.revisions.paired import Against, is_same_answer


def against_table(against: Against, environment: Environment) -> str:
    parts = [
        wrap(edited_line(against)),
        "\n".join(as_text(paired_table(against.changes))),
        terminal_details(against.changes),
        compiled.render_figures(against.compiled, environment) if against.compiled else "",
        "\n".join(map(wrap, notes_of(against))),
        one_line(conclusion(against)),
    ]
    return "\n\n".join(filter(None, parts))


def against_blocks(against: Against) -> Iterator[str]:
    changes = sorted(against.changes, key=worst_first)  # so that a cut keeps the worst
    yield f"**{markdown.escape(conclusion(against))}**"
    yield markdown.escape(edited_line(against))
    yield from map(markdown.table, paired_table(changes).in_pieces(ROWS_SHOWN))
    yield markdown.bullets(notes_of(against))


def conclusion(against: Against) -> str:
    if against.is_unchanged:
        return f"Against {against.label}: unchanged, so it was checked once and not timed"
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


def edited_line(against: Against) -> str:
    since = f"{against.label} ({against.commit[:10]})"
    if against.is_unchanged:
        return f"All the code and data that was loaded is the same as at {since}, byte for byte."
    return f"Changed since {since}: {some(against.edited, 6) or 'none of the imported code'}"


def paired_table(changes: Sequence[Change]) -> Table:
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
            Column("accuracy", is_text=True): _accuracies(change),
            Column("bits"): {True: "identical", False: "differ", None: ""}[is_same_answer(change)],
            CASE: " ".join(case),
        }
        lines.append(Line(cells, row))
    return Table(lines)


def _accuracies(change: Change) -> str:
    if change.row.probe and change.base is None:  # a file keeps only today's side of a trial
        return _accuracy(change.row)
    return f"{_accuracy(change.base)} -> {_accuracy(change.row)}"


def _accuracy(row: Row | None) -> str:
    """Gives a row's verdict, and the share of its budget that it used."""
    if row is None:
        return "absent"
    return f"{state_of(row)} {budget_share(row.budget_used)}".strip()


def notes_of(against: Against) -> list[str]:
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
