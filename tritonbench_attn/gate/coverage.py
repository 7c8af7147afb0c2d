"""How much of a kernel the gate checked, and whether that is enough for a pass."""

from collections.abc import Callable, Sequence

from tritonbench_attn.config import CheckConfig
from tritonbench_attn.gate.catalog import CASES, INVARIANCE, Outline
from tritonbench_attn.gate.covering import Gaps, parsed
from tritonbench_attn.launches.configs import matches
from tritonbench_attn.results.records import Coverage
from tritonbench_attn.results.repeats import group_by
from tritonbench_attn.results.row import Row


def coverage_of(
    backend: str,
    rows: Sequence[Row],
    outline: Outline | None,
    config: CheckConfig,
    *,
    is_required: bool = True,
) -> Coverage:
    """Trials that are about something which the kernel does not claim count for nothing."""
    refused = [] if config.workload.dtypes else _refused_dtypes(rows)
    trials = list(group_by((r for r in rows if r.case.dtype not in refused), _trial).values())
    unchecked = _where(trials, lambda row: bool(row.verdict), present=False)
    no_backward = _where(trials, lambda row: bool(row.verdict) and "bwd" in row.mode, present=False)
    met = {row.probe for row in rows}
    coverage: Coverage = {
        "backend": backend,
        "required": is_required,
        "checked": len(trials) - len(unchecked),
        "declined": len(_where(unchecked, lambda row: _declined(row) == "trial")),
        "out_of_memory": len(_where(unchecked, lambda row: row.status == "oom")),
        "backward_checked": len(trials) - len(no_backward),
        "backward_missed": len(_where(no_backward, _misses_its_backward)),
        "not_run": [p for p in dict.fromkeys(outline.probes if outline else ()) if p not in met],
        "unclaimed": [*(outline.unclaimed if outline else ()), *refused],
        "shortfall": None,
    }
    if outline and outline.space:
        levels = ((row.details or {}).get("levels") for row in rows if row.verdict)
        gaps = Gaps(outline.space, (parsed(str(text)) for text in levels if text))
        coverage["pairs"] = [gaps.all_pairs - gaps.pairs, gaps.all_pairs]
        coverage["triples"] = [gaps.all_triples - gaps.triples, gaps.all_triples]
    if config.skipped_probes:
        coverage["skipped_probes"] = list(dict.fromkeys(config.skipped_probes))
    coverage["shortfall"] = (
        _shortfall(coverage, config) or unmatched(config.configs, rows) or _unproven(rows, config)
    )
    return coverage


def _unproven(rows: Sequence[Row], config: CheckConfig) -> str | None:
    """The other probes must not pass in the name of this claim."""
    own = [row for row in rows if row.probe == INVARIANCE]
    if config.batch_invariant and own and not any(row.verdict for row in own):
        return f"the batch invariance of {own[0].backend} could not be checked: {own[0].reason}"
    return None


def unmatched(configs: Sequence[str], rows: Sequence[Row]) -> str | None:
    """Or a misspelt --config would pass in the name of other configurations."""
    taken = {name for row in rows for name in row.configs}
    if configs and not any(matches(wanted, name) for wanted in configs for name in taken):
        return f"no autotuner took --config {configs[0]}"
    return None


def _shortfall(coverage: Coverage, config: CheckConfig) -> str | None:
    name, checked = coverage["backend"], coverage["checked"]
    backward, missed = coverage["backward_checked"], coverage["backward_missed"]
    if config.workload.is_backward_only and not backward:
        return f"no backward was checked of {name}"
    if not checked:
        return f"nothing was checked of {name}"
    escapes = {"declined": coverage["declined"], "ran out of memory on": coverage["out_of_memory"]}
    if (escaped := sum(escapes.values())) > checked:
        how = " and ".join(f"{verb} {count}" for verb, count in escapes.items() if count)
        why = f"it {how} of the {checked + escaped} trials that apply to it"
    elif missed > backward and any(mode.has_backward for mode in config.workload.modes):
        why = f"its backward ran in only {backward} of {backward + missed} trials"
    elif coverage["not_run"]:
        why = f"the gate stopped before the probe {coverage['not_run'][0]}"
    else:
        return None
    return f"too little was checked of {name}: {why}"


def _refused_dtypes(rows: Sequence[Row]) -> list[str]:
    """To take only some dtypes is a limit like any other, but no trial can be moved inside it."""
    taken = {row.case.dtype for row in rows if row.status != "skipped"}
    declined = (row.case.dtype for row in rows if _declined(row) and row.probe != CASES)
    return [dtype for dtype in dict.fromkeys(declined) if taken and dtype not in taken]


def _trial(row: Row) -> tuple[object, ...]:
    """One trial can have several rows: in each mode, and on a nearby case for the backward."""
    case = row.case_id if row.probe == CASES else row.case.dtype
    return row.probe, (row.details or {}).get("trial"), case


def _where(
    trials: list[list[Row]], test: Callable[[Row], bool], *, present: bool = True
) -> list[list[Row]]:
    return [rows for rows in trials if any(map(test, rows)) == present]


def _declined(row: Row) -> object:
    return (row.details or {}).get("declined")


def _misses_its_backward(row: Row) -> bool:
    has_escaped = _declined(row) == "trial" or row.status == "oom"
    return _declined(row) == "backward" or (has_escaped and "bwd" in row.mode)
