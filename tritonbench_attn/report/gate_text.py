"""The gate's report on one kernel: the verdict, how far it reaches, and each failure."""

import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from tritonbench_attn.errors import VIRTUAL_GPU_HINT
from tritonbench_attn.families.softmax.case import Case
from tritonbench_attn.gate.catalog import BATCHINGS, CASES, FULL_ONLY, INVARIANCE, PROBES, Outline
from tritonbench_attn.gate.causes import Cause
from tritonbench_attn.gate.wording import entry, undefined_loads
from tritonbench_attn.launches.configs import kernel_of
from tritonbench_attn.report.text import (
    count,
    exemptions,
    extent,
    one_line,
    outcome,
    printable,
    some,
    wrap,
)
from tritonbench_attn.results.records import Coverage
from tritonbench_attn.results.repeats import group_by
from tritonbench_attn.results.row import SEVERITY, Row, severity

_EXPLAINED_IN_FULL = 6
_ONLY_IF_CLAIMED = (CASES, INVARIANCE, "fp32", "fp8")
_MOST_REASONS = 12


def verdict_of(rows: Iterable[Row]) -> str | None:
    """None if nothing was checked."""
    return max((row.verdict for row in rows if not row.waiver), key=severity, default=None)


def render_gate(
    rows: Sequence[Row],
    outline: Outline | None,
    coverage: Coverage,
    causes: Sequence[Cause],
    *,
    verbose: bool = False,
) -> str:
    """Of a plain pass, unless `verbose`, it gives only how far that pass reaches."""
    name = coverage["backend"]
    if all(row.status == "skipped" for row in rows):
        reasons = some((one_line(row.reason) for row in rows), 5) or "no trial applies to it"
        if "cuda" in reasons.lower() and "cpu" in reasons.lower() and "--arch" not in reasons:
            reasons += f"; {VIRTUAL_GPU_HINT}"
        could_not = "could not check" if any(r.needs_gpu for r in rows) else "nothing was checked"
        return one_line(f"{name}: {could_not}: {reasons}")
    tally = Counter(map(outcome, rows))
    counts = ", ".join(f"{tally[word]} {word}" for word in reversed(SEVERITY) if tally[word])
    verdict = (verdict_of(rows) or ("waived" if tally["waived"] else "nothing was checked")).upper()
    if verdict != "FAIL" and (coverage["shortfall"] or any(row.needs_gpu for row in rows)):
        verdict = "INCOMPLETE"
    title = f"{name}: {verdict} ({counts})"
    if not verbose and set(tally) <= {"pass", "skipped", "waived"} and verdict == "PASS":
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
        *([wrap(f"LIKELY SLIP: {coverage['slip']}")] if "slip" in coverage else []),
        *_findings(name, rows, causes),
    ]
    return printable("\n\n".join(sections))


def _table(rows: Sequence[Row]) -> Iterator[str]:
    yield f"  {'probe':17}{'verdict':11}{'trials':>6}{'budget used':>13}"
    for probe, group in group_by(rows, lambda row: row.probe).items():
        ran = [row for row in group if row.status != "skipped"]
        worst = max(map(outcome, group), key=severity)
        used = max(row.budget_used for row in group)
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
    for text in dict.fromkeys((row.details or {}).get("unchecked") for row in rows):
        yield from [f"not checked: {text}"] if text else []
    if given := [row for row in checked if row.probe == CASES]:
        ids = list(dict.fromkeys(row.case_id for row in given))
        extents = some((row.accuracy or {}).get("checked", "nothing") for row in given)
        yield f"your {count(len(ids), 'case')}: {some(ids, 6)}; compared: {extents}"
    yield from _invariance(rows)
    yield from _launches(rows)
    yield from exemptions(coverage)
    if outline and outline.convention:
        yield f"its signature is taken as {outline.convention}"
    if coverage["unclaimed"]:
        yield f"not claimed: {', '.join(coverage['unclaimed'])}"


def _invariance(rows: Sequence[Row]) -> Iterator[str]:
    if not (own := [row for row in rows if row.probe == INVARIANCE]):
        return
    found = [(row.accuracy or {}).get("tensors", {}) for row in own]

    def label(way: str) -> str:
        verdicts = {tensors[way]["verdict"] for tensors in found if way in tensors}
        return "broken" if "fail" in verdicts else "holds" if verdicts else "not checked"

    for state, ways in sorted(group_by(BATCHINGS, label).items()):
        yield f"batch invariance {state}: a sequence {'; '.join(BATCHINGS[way] for way in ways)}"


def _share(reached: int, feasible: int) -> str:
    """Rounded down, so that 100% means all."""
    return f"{1000 * reached // max(1, feasible) / 10:g}% of {feasible:,}"


def _limits_in_brief(rows: Sequence[Row]) -> Iterator[str]:
    narrowed = sum(bool(row.warnings) for row in rows)
    skipped = [row for row in rows if not row.verdict and _needs_its_reason(row)]
    checked = {row.probe for row in rows if row.verdict}
    yield from _by_reason(
        "skipped", [(r.reason or "", r) for r in skipped if r.probe not in checked]
    )
    others = sum(row.probe in checked for row in skipped)
    parts = [f"{count(narrowed, 'trial')} moved to a case that it takes"] * bool(narrowed)
    parts += [f"{count(others, 'trial')} skipped within other probes"] * bool(others)
    if parts:
        yield f"{', and '.join(parts)}; --verbose says why"


def _needs_its_reason(row: Row) -> bool:
    """What is not claimed, and what could not be checked, have lines of their own."""
    is_unclaimed = (row.reason or "").startswith("does not claim")
    return not is_unclaimed and "unchecked" not in (row.details or {})


def _limits(rows: Sequence[Row]) -> Iterator[str]:
    limits = [(warning, row) for row in rows for warning in row.warnings or ()]
    yield from _by_reason("moved to a case that it takes", limits)
    for status, label in (("skipped", "skipped"), ("oom", "out of memory")):
        reasons = [(row.reason or "", row) for row in rows if row.status == status]
        yield from _by_reason(label, [pair for pair in reasons if _needs_its_reason(pair[1])])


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
    unsurprising = {*planned, *met, *coverage.get("skipped_probes", ()), *_ONLY_IF_CLAIMED}
    others = [probe for probe in PROBES if probe not in unsurprising]
    if set(others) - set(FULL_ONLY):
        hint = "; without cases or --probe, `check` runs them" if len(others) > 8 else ""
        yield f"not run: {count(len(others), 'other probe')} ({some(others, 6)}){hint}"
    elif others:
        yield f"not run: {', '.join(others)} (--level full adds them)"


def _launches(rows: Sequence[Row]) -> Iterator[str]:
    """What was seen of its Triton kernels."""
    trials = Counter(name for row in rows if row.verdict for name in row.configs)
    for kernel, names in group_by(trials, kernel_of).items():
        least = count(min(trials[name] for name in names), "trial")
        configs = count(len(names), "configuration")
        yield f"autotuned: {configs} of {kernel}, each in at least {least}"
    left_out = list(dict.fromkeys(text for row in rows for text in row.listed("left_out")))
    yield from (f"left out where it cannot launch: {text}" for text in left_out[:_MOST_REASONS])
    if lines := dict.fromkeys(line for row in rows for line in row.listed("undefined_loads")):
        yield f"warning: {undefined_loads(lines)}"


def _findings(name: str, rows: Sequence[Row], causes: Sequence[Cause]) -> Iterator[str]:
    """An example of each cause. With none, the row that is least precise."""
    for index, cause in enumerate(causes):
        probes = entry("probes", some((row.probe or "" for row in cause.rows), 8))
        others = [row.case_id for row in cause.rows if row.case_id != cause.example.case_id]
        more = [entry("also", some(others, 3)), probes] if others else []
        example = _example(name, cause.example, more, is_full=index < _EXPLAINED_IN_FULL)
        yield f"{wrap(cause.description)}\n{example}"
    if not causes and (imprecise := [row for row in rows if row.verdict == "imprecise"]):
        yield _example(name, max(imprecise, key=lambda row: row.budget_used), [], is_full=True)


def _example(name: str, row: Row, more: list[str], *, is_full: bool) -> str:
    accuracy, trial = row.accuracy or {}, (row.details or {}).get("trial")
    rerun, smallest = row.repro, accuracy.get("smallest")
    if is_full and accuracy.get("explanation"):
        body = [accuracy["explanation"]]
    else:
        found = accuracy.get("summary") or row.reason or ""
        body = [entry("case", row.case_id), entry("found", found)]
        if smallest:
            body.append(entry("smallest", Case.from_dict(smallest["case"]).id))
            rerun = smallest["repro"]
    body += [*more, *([entry("rerun", rerun, wrap=False)] if rerun else [])]
    title = f"{outcome(row).upper()}: {name}, probe {row.probe}, trial {trial}"
    return "\n".join([title, textwrap.indent("\n".join(body), "  ")])
