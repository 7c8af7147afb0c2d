"""Groups saved failures by cause, and says what each report shows of a cause."""

import re
from collections.abc import Iterator, Sequence

from tritonbench_attn.family import family_of
from tritonbench_attn.gate.causes import Cause, causes_of, with_shrunk
from tritonbench_attn.gate.wording import entry, map_text
from tritonbench_attn.phrases import count, printable, some
from tritonbench_attn.report.text import case_title, cause, explanation, one_line, state_of
from tritonbench_attn.results.repeats import combine, group_by, probe_of
from tritonbench_attn.results.row import Row

EXPLAINED_IN_FULL = 6  # causes; the rest get a few lines each
_NUMBER = re.compile(r"[-+]?\d[\d.,]*(e[-+]?\d+)?")
_WAYS = {"fail": "with a wrong answer", "error": "ending in an error"}


def causes_in(rows: Sequence[Row]) -> list[Cause]:
    """Takes the rows of one `check`, or of any number of runs."""
    found = []
    for own in group_by(rows, lambda row: row.backend).values():
        found += _of_trials([row for row in own if row.probe])
        found += _of_timed_rows(combine(row for row in own if not row.probe))
    return found


def _of_trials(rows: Sequence[Row]) -> list[Cause]:
    """Finds the gate's own causes again. Without any, it shows the least precise trial."""
    causes = [with_shrunk(c, c.example, rows) if c.example.smallest else c for c in causes_of(rows)]
    imprecise = [row for row in rows if state_of(row) == "imprecise"]
    if causes or not imprecise:
        return causes
    worst = max(imprecise, key=lambda row: row.budget_used)
    return [Cause(imprecise, count(len(imprecise), "imprecise trial"), worst)]


def _of_timed_rows(rows: Sequence[Row]) -> Iterator[Cause]:
    for alike in group_by((row for row in rows if row.is_failure), way_of_failing).values():
        state = state_of(alike[0])
        description = f"{count(len(alike), 'row')} {_WAYS.get(state, f'ending in a {state}')}"
        yield Cause(alike, description, min(alike, key=lambda row: row.case.size))


def way_of_failing(row: Row) -> tuple[str, str]:
    """Returns the same for rows that end alike, whatever the numbers in their messages."""
    return state_of(row), _NUMBER.sub("", row.reason or "")


def title(found: Cause) -> str:
    return f"{found.example.backend}: {found.description}"


def rerun(found: Cause) -> str | None:
    return found.record()["repro"]


def line_of(row: Row) -> str | None:
    """Returns the backend's file and line that a failure points at, if it points at one."""
    return row.raised_at or row.raced_at or next(iter(row.undefined_loads), row.steered_to)


def facts(found: Cause) -> dict[str, str]:
    """Returns the lines on a cause's example, by their labels."""
    row = found.example
    lines = {"case": case_title(row), "probe": probe_of(row), "found": cause(row)}
    lines["line"] = line_of(row)
    if row.smallest:
        smallest = family_of(row.case).read_case(row.smallest["case"])
        lines["smallest"] = f"{smallest.describe()} ({smallest.id})"
    return {label: text for label, text in lines.items() if text} | other_rows(found)


def laid_out(found: Cause, *, is_full: bool) -> str:
    """Describes a cause in labelled lines, for a terminal or a block of code."""
    row = found.example
    if is_full and explanation(row):
        return "\n".join([explanation(row), *(entry(*fact) for fact in other_rows(found).items())])
    lines = [entry(label, one_line(text)) for label, text in facts(found).items()]
    if is_full and row.error_map:
        lines.append(entry("map", map_text(row.error_map), wrap=False))
    return printable("\n".join(lines))


def other_rows(found: Cause) -> dict[str, str]:
    """Returns the lines on a cause's other rows, by their labels."""
    others = [row.case_id for row in found.rows if row.case_id != found.example.case_id]
    if not others:
        return {}
    probes = some((row.probe for row in found.rows if row.probe), 8)
    return {"also": some(others, 3)} | ({"probes": probes} if probes else {})
