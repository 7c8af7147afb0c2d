"""The gate's report on one kernel: the verdict, how far it reaches, and each failure."""

import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from tritonbench_attn.gate.catalog import CASES, FULL_ONLY, PROBES, Outline
from tritonbench_attn.gate.wording import entry
from tritonbench_attn.report.text import (
    count,
    extent,
    is_failure,
    one_line,
    outcome,
    printable,
    some,
    wrap,
)
from tritonbench_attn.results.records import Coverage
from tritonbench_attn.results.repeats import group_by
from tritonbench_attn.results.row import SEVERITY, Row, severity

_EXPLAINED_IN_FULL = 4  # one fault often trips many probes
_MOST_REASONS = 12


def verdict_of(rows: Iterable[Row]) -> str | None:
    """None if nothing was checked."""
    return max((row.verdict for row in rows), key=severity, default=None)


def render_gate(
    rows: Sequence[Row], outline: Outline | None, coverage: Coverage, *, verbose: bool = False
) -> str:
    """Of a plain pass, unless `verbose`, it gives only how far that pass reaches."""
    name = coverage["backend"]
    if all(row.status == "skipped" for row in rows):
        reasons = some((one_line(row.reason) for row in rows), 5) or "no trial applies to it"
        return wrap(f"{name}: nothing was checked: {reasons}")
    tally = Counter(map(outcome, rows))
    counts = ", ".join(f"{tally[word]} {word}" for word in reversed(SEVERITY) if tally[word])
    verdict = (verdict_of(rows) or "nothing was checked").upper()
    if verdict != "FAIL" and (coverage["shortfall"] or any(row.met_machine_code for row in rows)):
        verdict = "INCOMPLETE"
    title = f"{name}: {verdict} ({counts})"
    if not verbose and set(tally) <= {"pass", "skipped"} and verdict == "PASS":
        lines = [
            *_reach(rows, outline, coverage),
            *_limits_in_brief(rows),
            *_not_run(rows, outline, coverage),
        ]
        return printable("\n".join([title, *(wrap(line, 2) for line in lines)]))
    lines = [*_reach(rows, outline, coverage), *_limits(rows), *_not_run(rows, outline, coverage)]
    sections = [
        "\n".join([title, *_table(rows)]),
        "\n".join(wrap(line, 2) for line in lines),
        *_findings(name, rows),
    ]
    return printable("\n\n".join(sections))


def _table(rows: Sequence[Row]) -> Iterator[str]:
    yield f"  {'probe':17}{'verdict':11}{'trials':>6}{'budget used':>13}"
    for probe, group in group_by(rows, lambda row: row.probe).items():
        ran = [row for row in group if row.status != "skipped"]
        worst = max(map(outcome, group), key=severity)
        used = max(map(_budget_used, group))
        share = "" if not used else f"{used:.2f}" if used < 100 else "100+"
        wrong = sum(outcome(row) == worst for row in ran) if worst != "pass" else 0
        note = f"  {wrong} {worst}" if wrong else ""
        yield f"  {probe:17}{worst:11}{len(ran):6}{share:>13}{note}".rstrip()


def _reach(rows: Sequence[Row], outline: Outline | None, coverage: Coverage) -> Iterator[str]:
    """So that a pass never looks wider than it is."""
    checked = [row for row in rows if row.verdict]
    if checked:
        dtypes = ", ".join(dict.fromkeys(row.case.dtype for row in checked))
        yield f"checked: {extent(coverage)}; {dtypes}"
    if checked and "pairs" in coverage:
        pairs, triples = _share(*coverage["pairs"]), _share(*coverage["triples"])
        yield f"combinations: {pairs} pairs and {triples} triples of features and shapes"
    for text in dict.fromkeys((row.details or {}).get("unchecked") for row in checked):
        yield from [f"not checked: {text}"] if text else []
    if given := [row for row in checked if row.probe == CASES]:
        ids = list(dict.fromkeys(row.case_id for row in given))
        extents = some((row.accuracy or {}).get("checked", "nothing") for row in given)
        yield f"your {count(len(ids), 'case')}: {some(ids, 6)}; compared: {extents}"
    if outline and outline.convention:
        yield f"its signature is taken as {outline.convention}"
    if coverage["unclaimed"]:
        yield f"not claimed: {', '.join(coverage['unclaimed'])}"


def _share(reached: int, feasible: int) -> str:
    """Rounded down, so that 100% means all."""
    return f"{1000 * reached // max(1, feasible) / 10:g}% of {feasible:,}"


def _limits_in_brief(rows: Sequence[Row]) -> Iterator[str]:
    narrowed = sum(bool(row.warnings) for row in rows)
    skipped = [row for row in rows if not (row.verdict or _is_unclaimed(row.reason or ""))]
    checked = {row.probe for row in rows if row.verdict}
    yield from _by_reason(
        "skipped", [(r.reason or "", r) for r in skipped if r.probe not in checked]
    )
    others = sum(row.probe in checked for row in skipped)
    parts = [f"{count(narrowed, 'trial')} moved to a case that it takes"] * bool(narrowed)
    parts += [f"{count(others, 'trial')} skipped within other probes"] * bool(others)
    if parts:
        yield f"{', and '.join(parts)}; --verbose says why"


def _is_unclaimed(reason: str) -> bool:
    return reason.startswith("does not claim")


def _limits(rows: Sequence[Row]) -> Iterator[str]:
    limits = [(warning, row) for row in rows for warning in row.warnings or ()]
    yield from _by_reason("moved to a case that it takes", limits)
    for status, label in (("skipped", "skipped"), ("oom", "out of memory")):
        reasons = [(row.reason or "", row) for row in rows if row.status == status]
        yield from _by_reason(label, [r for r in reasons if not _is_unclaimed(r[0])])


def _by_reason(label: str, reasons: list[tuple[str, Row]]) -> Iterator[str]:
    groups = list(group_by(reasons, lambda pair: pair[0]).items())
    for reason, group in groups[:_MOST_REASONS]:
        probes = some(row.probe or "" for _, row in group)
        yield f"{label}: {reason} ({count(len(group), 'trial')}: {probes})"
    if rest := groups[_MOST_REASONS:]:
        yield f"{label}: {len(rest)} more reasons are in the results file"


def _not_run(rows: Sequence[Row], outline: Outline | None, coverage: Coverage) -> Iterator[str]:
    planned = set(outline.probes if outline else ())
    met = {row.probe for row in rows}
    if cut := coverage["not_run"]:
        yield f"not run, as the gate stopped early: {', '.join(cut)}"
    others = [probe for probe in PROBES if probe not in planned | met | {CASES, "fp32", "fp8"}]
    if set(others) - set(FULL_ONLY):
        hint = "; without cases or --probe, `check` runs them" if len(others) > 8 else ""
        yield f"not run: {count(len(others), 'other probe')} ({some(others, 6)}){hint}"
    elif others:
        yield f"not run: {', '.join(others)} (--level full adds them)"


def _findings(name: str, rows: Sequence[Row]) -> Iterator[str]:
    """Each probe's first failure or error. With none, the row that is least precise."""
    bad = [row for row in rows if is_failure(row)]
    if not bad:
        bad = sorted((row for row in rows if row.verdict == "imprecise"), key=_budget_used)[-1:]
    firsts = [max(group, key=_rank) for group in group_by(bad, lambda row: row.probe).values()]
    for index, row in enumerate(sorted(firsts, key=_rank, reverse=True)):
        accuracy = row.accuracy or {}
        trial = (row.details or {}).get("trial")
        lines = [f"{outcome(row).upper()}: {name}, probe {row.probe}, trial {trial}"]
        if index < _EXPLAINED_IN_FULL and accuracy.get("explanation"):
            body = [accuracy["explanation"]]
        else:
            body = [
                entry("case", row.case_id),
                entry("found", accuracy.get("summary") or row.reason or ""),
            ]
        if others := [r.case_id for r in bad if r.probe == row.probe and r is not row]:
            body.append(entry("also", some(others, 4)))
        if row.repro:
            body.append(entry("rerun", row.repro, wrap=False))
        yield "\n".join([*lines, textwrap.indent("\n".join(body), "  ")])


def _budget_used(row: Row) -> float:
    tensors = (row.accuracy or {}).get("tensors", {}).values()
    return max((tensor["budget_used"] or 0.0 for tensor in tensors), default=0.0)


def _rank(row: Row) -> int:
    return severity(outcome(row))
