"""How much of a kernel the gate checked, and whether that is enough for a pass."""

from collections.abc import Callable, Sequence

from tritonbench_attn.config import CheckConfig
from tritonbench_attn.gate.catalog import CASES, INVARIANCE
from tritonbench_attn.gate.covering import Gaps
from tritonbench_attn.gate.steps import Plan
from tritonbench_attn.phrases import count
from tritonbench_attn.problem import Mode
from tritonbench_attn.results.complaints import unmatched
from tritonbench_attn.results.records import Coverage, UnreachedLines
from tritonbench_attn.results.repeats import group_by
from tritonbench_attn.results.row import Row
from tritonbench_attn.tracing.trace import Trace, never_ran


def coverage_of(
    backend: str,
    rows: Sequence[Row],
    plan: Plan,
    config: CheckConfig,
    *,
    is_required: bool = True,
) -> Coverage:
    """Counts the trials that were checked, leaving out those about anything unclaimed."""
    refused = [] if config.workload.dtypes else _refused_dtypes(rows)
    counted = [row for row in rows if row.case.dtype not in refused]
    trials = list(group_by(counted, lambda row: _trial(row, config)).values())
    unchecked = [rows for rows in trials if not any(row.verdict for row in rows)]
    no_backward = [rows for rows in trials if not any(map(_has_a_checked_backward, rows))]
    met = {row.probe for row in rows}
    coverage: Coverage = {
        "backend": backend,
        "required": is_required,
        "checked": len(trials) - len(unchecked),
        "declined": _count(unchecked, lambda row: row.declined == "trial"),
        "out_of_memory": _count(unchecked, lambda row: row.status == "oom"),
        "backward_checked": len(trials) - len(no_backward),
        "backward_missed": _count(no_backward, _misses_its_backward),
        "not_run": [probe for probe in plan.probes if probe not in met],
        "unclaimed": [*plan.unclaimed, *refused],
        "shortfall": None,
    }
    if plan.space:
        gaps = Gaps(plan.space, (row.levels for row in rows if row.verdict and row.levels))
        coverage["pairs"] = [gaps.all_pairs - gaps.pairs, gaps.all_pairs]
        coverage["triples"] = [gaps.all_triples - gaps.triples, gaps.all_triples]
    coverage["has_every_probe"] = not config.probes and config.workload.is_default
    if config.strict:
        coverage["is_strict"] = True
    if config.level != "default":
        coverage["level"] = config.level
    if config.skipped_probes:
        coverage["skipped_probes"] = list(dict.fromkeys(config.skipped_probes))
    coverage["shortfall"] = (
        _shortfall(coverage, config)
        or _cut_short(backend, rows, plan)
        or unmatched(config.configs, rows)
        or _unproven(rows)
    )
    return coverage


def lines_never_run(traces: Sequence[Trace]) -> list[UnreachedLines]:
    """Lists the kernel's own lines that no trial reached, unless torch.compile hid some."""
    if any(trace.is_partial for trace in traces):
        return []
    return [
        {"file": block.start.file, "first": block.start.number, "last": block.last}
        for block in never_ran(traces)
    ]


def _cut_short(backend: str, rows: Sequence[Row], plan: Plan) -> str | None:
    """Says if trials never ran though nothing failed, as when workers ran out of memory."""
    planned = {(step.probe, step.number) for step in plan.steps}
    missing = planned - {(row.probe, row.trial) for row in rows}
    if not missing or any(row.is_failure for row in rows):
        return None
    trials = count(len(missing), "trial")
    return f"too little was checked of {backend}: the gate stopped with {trials} to go"


def _unproven(rows: Sequence[Row]) -> str | None:
    """Says if a claim of batch invariance was never checked. Other probes cannot vouch for it."""
    own = [row for row in rows if row.probe == INVARIANCE]
    if own and not any(row.verdict for row in own):
        return f"the batch invariance of {own[0].backend} could not be checked: {own[0].reason}"
    return None


def _shortfall(coverage: Coverage, config: CheckConfig) -> str | None:
    """Says why too little was checked for a pass, or returns None."""
    name, checked = coverage["backend"], coverage["checked"]
    backward, missed = coverage["backward_checked"], coverage["backward_missed"]
    if config.workload.is_backward_only and not backward:
        return f"no backward was checked of {name}"
    if not checked:
        return f"nothing was checked of {name}"
    escapes = {"declined": coverage["declined"], "ran out of memory on": coverage["out_of_memory"]}
    if (escaped := sum(escapes.values())) > checked:
        how = " and ".join(f"{verb} {n}" for verb, n in escapes.items() if n)
        why = f"it {how} of the {checked + escaped} trials that apply to it"
    elif missed > backward and any(mode.has_backward for mode in config.workload.modes):
        why = f"its backward ran in only {backward} of {backward + missed} trials"
    elif coverage["not_run"]:
        why = f"the gate stopped before the probe {coverage['not_run'][0]}"
    else:
        return None
    return f"too little was checked of {name}: {why}"


def _refused_dtypes(rows: Sequence[Row]) -> list[str]:
    """Returns the dtypes in which the kernel took no trial at all. They count as unclaimed."""
    taken = {row.case.dtype for row in rows if row.status != "skipped"}
    declined = (row.case.dtype for row in rows if row.declined and row.probe != CASES)
    return [dtype for dtype in dict.fromkeys(declined) if taken and dtype not in taken]


def _trial(row: Row, config: CheckConfig) -> tuple[object, ...]:
    """Returns what a trial's rows share. It has one in each mode, and may have one on a nearby
    case.
    """
    is_users_case = row.probe == CASES or (
        row.probe == INVARIANCE and not config.workload.is_default
    )
    case = row.case_id if is_users_case or row.steered_to else row.case.dtype
    return row.probe, row.trial, case


def _count(trials: list[list[Row]], test: Callable[[Row], bool]) -> int:
    """Counts the trials that have a row which passes the test."""
    return sum(any(map(test, rows)) for rows in trials)


def _has_a_checked_backward(row: Row) -> bool:
    return bool(row.verdict) and Mode(row.mode).has_backward


def _misses_its_backward(row: Row) -> bool:
    has_escaped = row.declined == "trial" or row.status == "oom"
    return row.declined == "backward" or (has_escaped and Mode(row.mode).has_backward)
