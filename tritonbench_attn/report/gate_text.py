"""The gate's report on one kernel: the verdict, how far it reaches, and each failure."""

import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from tritonbench_attn.errors import VIRTUAL_GPU_HINT
from tritonbench_attn.family import family_of
from tritonbench_attn.gate.catalog import BATCHINGS, CASES, INVARIANCE, probes_of
from tritonbench_attn.gate.causes import Cause
from tritonbench_attn.gate.steps import Plan
from tritonbench_attn.gate.wording import entry, undefined_loads
from tritonbench_attn.launches.configs import kernel_of
from tritonbench_attn.phrases import count, printable, some
from tritonbench_attn.reasons import Stop
from tritonbench_attn.report.causes import EXPLAINED_IN_FULL, other_rows
from tritonbench_attn.report.outcomes import outcome_of_check
from tritonbench_attn.report.table import NOTES, Column, Line, Table, as_text
from tritonbench_attn.report.text import (
    budget_share,
    exemptions,
    extent,
    never_ran,
    one_line,
    state_of,
    wrap,
)
from tritonbench_attn.results.outcome import Complaint, Outcome
from tritonbench_attn.results.records import Coverage
from tritonbench_attn.results.repeats import group_by
from tritonbench_attn.results.row import SEVERITY, Row, severity

if TYPE_CHECKING:
    from tritonbench_attn.gate.check import Checked

_MOST_REASONS = 12


def verdict_of(rows: Iterable[Row]) -> str | None:
    """Returns the worst verdict that is not waived, or None if nothing was checked."""
    return max((row.verdict for row in rows if not row.waived), key=severity, default=None)


def outcome_of(checked: Sequence["Checked"], more: Sequence[Complaint] = ()) -> Outcome:
    rows = [row for each in checked for row in each.rows]
    return outcome_of_check(rows, [each.coverage for each in checked], more)


def render_checked(checked: "Checked", *, verbose: bool = False) -> str:
    """Writes the report, followed by the causes that were known at the revision of --against."""
    coverage = checked.coverage
    parts = [render_gate(checked.rows, checked.plan, coverage, checked.causes, verbose=verbose)]
    for cause in checked.known_causes:
        lines = [wrap(f"KNOWN at {coverage['against']['revision']}: {cause.description}")]
        lines.append(f"  {entry('found', cause.example.summary or '', wrap=False)}")
        if cause.example.repro:
            lines.append(f"  {entry('rerun', cause.example.repro, wrap=False)}")
        parts.append(printable("\n".join(lines)))
    return "\n\n".join(parts)


def render_gate(
    rows: Sequence[Row],
    plan: Plan,
    coverage: Coverage,
    causes: Sequence[Cause],
    *,
    verbose: bool = False,
) -> str:
    """Writes the report. Of a plain pass, unless `verbose`, it says only how far that reaches."""
    name = coverage["backend"]
    if all(row.status == "skipped" for row in rows):
        return one_line(f"{name}: {_why_nothing_ran(rows) if rows else coverage['shortfall']}")
    tally = Counter(map(state_of, rows))
    counts = ", ".join(f"{tally[word]} {word}" for word in reversed(SEVERITY) if tally[word])
    verdict = _headline(rows, coverage)
    title = f"{name}: {verdict} ({counts})"
    if coverage.get("level") == "quick":
        title += " at the quick level"
    is_brief = not verbose and verdict == "PASS" and set(tally) <= {"pass", "skipped", "waived"}
    limits = _limits_in_brief(rows) if is_brief else _limits(rows)
    lines = [*_reach(rows, plan, coverage), *limits, *_not_run(rows, plan, coverage)]
    remarks = [wrap(line, 2) for line in lines]
    if is_brief:
        return printable("\n".join([title, *remarks]))
    ran = {row.probe for row in rows if row.status != "skipped"}
    listed = [row for row in rows if verbose or row.probe in ran]
    table = [f"  {line}" for line in as_text(probes_table(listed))]
    sections = ["\n".join([title, *table]), "\n".join(remarks)]
    if "slip" in coverage:
        sections.append(wrap(f"LIKELY SLIP: {coverage['slip']}"))
    sections += _findings(name, rows, causes)
    return printable("\n\n".join(sections))


def _why_nothing_ran(rows: Sequence[Row]) -> str:
    reasons = some((one_line(row.reason) for row in rows), 5) or "no trial applies to it"
    if any(row.stop is Stop.CUDA_ONLY for row in rows):
        reasons += f"; {VIRTUAL_GPU_HINT}"
    if any(row.needs_gpu for row in rows):
        return f"could not check: {reasons}"
    return f"nothing was checked: {reasons}"


def _headline(rows: Sequence[Row], coverage: Coverage) -> str:
    verdict = verdict_of(rows)
    if verdict != "fail" and (coverage["shortfall"] or any(row.needs_gpu for row in rows)):
        return "INCOMPLETE"
    if verdict:
        return verdict.upper()
    return "WAIVED" if any(row.waived for row in rows) else "NOTHING WAS CHECKED"


def probes_table(rows: Sequence[Row]) -> Table:
    lines = []
    for probe, group in group_by(rows, lambda row: row.probe or "").items():
        ran = [state_of(row) for row in group if row.status != "skipped"]
        worst = max(map(state_of, group), key=severity)
        used = max(row.budget_used for row in group)
        if worst == "fail" and used <= 1:  # a NaN or an exception, which has no share
            used = 0
        cells = {
            Column("probe", is_text=True): probe,
            Column("verdict", is_text=True): worst,
            Column("trials"): str(len(ran)),
            Column("budget used"): budget_share(used),
            NOTES: f"{ran.count(worst)} {worst}" if worst in ran and worst != "pass" else "",
        }
        lines.append(Line(cells))
    return Table(lines)


def _reach(rows: Sequence[Row], plan: Plan, coverage: Coverage) -> Iterator[str]:
    """Says what was and was not checked, so that a pass never looks wider than it is."""
    checked = [row for row in rows if row.verdict]
    if checked:
        dtypes = ", ".join(dict.fromkeys(row.case.dtype for row in checked))
        yield f"checked: {extent(coverage)}; {dtypes}"
    if checked and "pairs" in coverage:
        pairs, triples = _share(*coverage["pairs"]), _share(*coverage["triples"])
        yield f"combinations: {pairs} pairs and {triples} triples of features and shapes"
    if steered := sum(bool(row.steered_to) for row in checked):
        yield f"steered: {count(steered, 'trial')} aimed at the conditions in the kernel's code"
    if plan.left_for_default:
        yield f"not run: {count(plan.left_for_default, 'more trial')} of these probes"
    for text in dict.fromkeys(row.unchecked for row in rows if row.unchecked):
        yield f"not checked: {text}"
    if given := [row for row in checked if row.probe == CASES]:
        ids = list(dict.fromkeys(row.case_id for row in given))
        extents = some((row.accuracy or {}).get("checked", "nothing") for row in given)
        yield f"your {count(len(ids), 'case')}: {some(ids, 6)}; compared: {extents}"
    yield from _invariance(rows)
    yield from _launches(rows)
    yield from never_ran(coverage)
    yield from exemptions(coverage)
    if plan.convention:
        yield f"its signature is taken as {plan.convention}"
    if coverage["unclaimed"]:
        yield f"not claimed: {', '.join(coverage['unclaimed'])}"
    if unclaimed := sum(row.stop is Stop.UNCLAIMED for row in rows):
        yield f"skipped: {count(unclaimed, 'trial')} of what it does not claim"


def _invariance(rows: Sequence[Row]) -> Iterator[str]:
    if not (own := [row for row in rows if row.probe == INVARIANCE]):
        return
    found = [row.tensors for row in own]

    def label(way: str) -> str:
        verdicts = {tensors[way]["verdict"] for tensors in found if way in tensors}
        if not verdicts:
            return "not checked"
        return "broken" if "fail" in verdicts else "holds"

    for state, ways in sorted(group_by(BATCHINGS, label).items()):
        yield f"batch invariance {state}: a sequence {'; '.join(BATCHINGS[way] for way in ways)}"


def _share(reached: int, feasible: int) -> str:
    """Formats a percentage, rounded down so that 100% means all."""
    return f"{1000 * reached // max(1, feasible) / 10:g}% of {feasible:,}"


def _limits_in_brief(rows: Sequence[Row]) -> Iterator[str]:
    narrowed = sum(bool(row.warnings) for row in rows)
    skipped = [row for row in rows if not row.verdict and _needs_its_reason(row)]
    checked = {row.probe for row in rows if row.verdict}
    yield from _by_reason(
        "skipped", [(r.reason or "", r) for r in skipped if r.probe not in checked]
    )
    others = sum(row.probe in checked for row in skipped)
    parts = []
    if narrowed:
        parts.append(f"{count(narrowed, 'trial')} moved to a case that it takes")
    if others:
        parts.append(f"{count(others, 'trial')} skipped within other probes")
    if parts:
        yield f"{', and '.join(parts)}; --verbose says why"


def _needs_its_reason(row: Row) -> bool:
    """Whether a skip must be listed. Unclaimed and unchecked things have their own lines."""
    return row.stop not in (Stop.UNCLAIMED, Stop.COULD_NOT_FAIL)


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


def _not_run(rows: Sequence[Row], plan: Plan, coverage: Coverage) -> Iterator[str]:
    planned = set(plan.probes)
    met = {row.probe for row in rows}
    if cut := coverage["not_run"]:
        yield f"not run, as the gate stopped early: {', '.join(cut)}"
    unsurprising = {*planned, *met, *coverage.get("skipped_probes", ())}
    probes = probes_of(plan.family).values()
    absent = [p for p in probes if not (p.name in unsurprising or p.needs_claim)]
    others = [probe.name for probe in absent]
    if coverage.get("level") == "quick" and not any(p.is_in_level("quick") for p in absent):
        if slow := [probe.name for probe in absent if not probe.is_full_only]:
            yield f"not run: {', '.join(slow)} (the default level adds them)"
    elif not all(probe.is_full_only for probe in absent):
        hint = "; without cases or --probe, `check` runs them" if len(others) > 8 else ""
        yield f"not run: {count(len(others), 'other probe')} ({some(others, 6)}){hint}"
    elif others:
        yield f"not run: {', '.join(others)} (--level full adds them)"


def _launches(rows: Sequence[Row]) -> Iterator[str]:
    """Says what was seen of the backend's Triton kernels."""
    trials = Counter(name for row in rows if row.verdict for name in row.autotuned)
    same = {name for row in rows if row.verdict for name in row.same_configs} - set(trials)
    for kernel, names in group_by(trials, kernel_of).items():
        least = count(min(trials[name] for name in names), "trial")
        configs = count(len(names), "configuration")
        text = f"autotuned: {configs} of {kernel}, each in at least {least}"
        if more := sum(kernel_of(name) == kernel for name in same):
            text += f"; {more} more differ only in what the interpreter ignores, and were compiled"
        yield text
    left_out = list(
        dict.fromkeys(f"{name} {why}" for row in rows for name, why in row.left_out.items())
    )
    yield from (f"left out where it cannot launch: {text}" for text in left_out[:_MOST_REASONS])
    if lines := dict.fromkeys(line for row in rows for line in row.undefined_loads):
        yield f"warning: {undefined_loads(lines)}"


def _findings(name: str, rows: Sequence[Row], causes: Sequence[Cause]) -> Iterator[str]:
    """Explains an example of each cause. If there is none, it explains the least precise row."""
    for index, cause in enumerate(causes):
        more = [entry(*fact) for fact in other_rows(cause).items()]
        if cause.dump:
            more.append(entry("dump", str(cause.dump), wrap=False))
        example = _example(
            name, cause.shrunk or cause.example, more, is_full=index < EXPLAINED_IN_FULL
        )
        yield f"{wrap(cause.description)}\n{example}"
    if not causes and (imprecise := [row for row in rows if row.verdict == "imprecise"]):
        yield _example(name, max(imprecise, key=lambda row: row.budget_used), [], is_full=True)


def _example(name: str, row: Row, more: list[str], *, is_full: bool) -> str:
    accuracy = row.accuracy or {}
    rerun, smallest = row.repro, accuracy.get("smallest")
    if is_full and accuracy.get("explanation"):
        body = [accuracy["explanation"]]
        if smallest and smallest["repro"] and smallest["repro"] != rerun:
            body.append(entry("its rerun", smallest["repro"], wrap=False))
    else:
        found = accuracy.get("summary") or row.reason or ""
        body = [entry("case", row.case_id), entry("found", found)]
        if smallest:
            body.append(entry("smallest", family_of(row.case).read_case(smallest["case"]).id))
            rerun = smallest["repro"]
    body += more
    if rerun:
        body.append(entry("rerun", rerun, wrap=False))
    title = f"{state_of(row).upper()}: {name}, probe {row.probe}, trial {row.trial}"
    return "\n".join([title, textwrap.indent("\n".join(body), "  ")])
