"""`run --against` also gates a change briefly, as the cases that are timed are few and regular."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tritonbench_attn.config import CheckConfig, RunConfig
from tritonbench_attn.gate.catalog import all_probes
from tritonbench_attn.gate.driver import GateDriver
from tritonbench_attn.gate.steps import GateJob
from tritonbench_attn.problem import Mode
from tritonbench_attn.progress import log
from tritonbench_attn.results.row import Row
from tritonbench_attn.revisions.change import Change, Kind
from tritonbench_attn.revisions.two_revisions import TwoRevisions
from tritonbench_attn.workloads.workload import Workload


@dataclass
class Trials:
    changes: list[Change] = field(default_factory=list)  # the first new failure of each backend
    notes: list[str] = field(default_factory=list)


def gate_briefly(
    rows: Sequence[Row], olds: Mapping[str, str], workers: TwoRevisions, config: RunConfig
) -> Trials:
    """Gates each backend in the dtypes and modes of `rows`. An old fault is only noted."""
    found = Trials()
    short = [probe.name for probe in all_probes().values() if probe.is_in_short_gate]
    for name, old in olds.items():
        own = [row for row in rows if row.backend == name and row.status != "skipped"]
        if not own or any(row.is_failure for row in own):  # no trial could change the outcome
            continue
        log(f"putting {name} through a short gate")
        gate = _gate_config(own, config)
        now = _rows(workers, name, gate, short)
        failures = [row for row in now if row.verdict == "fail"]
        failed = [probe for probe in short if any(row.probe == probe for row in failures)]
        before = _rows(workers, old, gate, failed) if failed else []
        new = [row for row in failures if not _failed_before(row, before)]
        if new:
            found.changes.append(_change(new[0], before))
        checked = sum(bool(row.verdict) for row in now)
        found.notes.append(_note(name, gate, checked, len(new), len(failures) - len(new)))
    return found


def _gate_config(rows: Sequence[Row], config: RunConfig) -> CheckConfig:
    dtypes = tuple(dict.fromkeys(row.case.dtype for row in rows))
    modes = tuple(dict.fromkeys(Mode(row.mode) for row in rows))
    return CheckConfig(
        workload=Workload(dtypes=dtypes, modes=modes),
        only=config.only,
        arch=config.arch,
        lossy=config.lossy,
        configs=config.configs,
        timeout=config.timeout,
        seed=config.seed,
        shrink=False,
    )


def _rows(workers: TwoRevisions, name: str, gate: CheckConfig, probes: Sequence[str]) -> list[Row]:
    # By skipping the rest: a probe that is named gives even flex_attention every trial.
    gate = dataclasses.replace(
        gate, skipped_probes=tuple(p for p in all_probes() if p not in probes)
    )
    command = workers.rerun_command("check", name, "--only", name, settings=gate)
    rows = GateDriver(workers.of(name), GateJob(name, gate, command)).rows()
    return [dataclasses.replace(row, backend=name) for row in rows]


def _same_trial(row: Row, others: Sequence[Row]) -> list[Row]:
    def trial(each: Row) -> tuple[object, ...]:
        return each.probe, each.trial, each.case.dtype

    return [other for other in others if trial(other) == trial(row)]


def _failed_before(row: Row, before: Sequence[Row]) -> bool:
    # After a crash the gate leaves the rest of that probe out.
    evidence = _same_trial(row, before) or [old for old in before if old.probe == row.probe]
    return any(old.verdict == "fail" for old in evidence)


def _change(row: Row, before: Sequence[Row]) -> Change:
    base = next(iter(_same_trial(row, before)), None)
    kind = Kind.LESS_ACCURATE if row.status == "ok" else Kind.BROKEN
    return Change(kind, row, base, detail="a new failure in the short gate")


def _note(name: str, gate: CheckConfig, checked: int, new: int, old: int) -> str:
    if not checked:
        return f"{name} took none of the gate's trials, so only the cases above were checked."
    has_backward = any(mode.has_backward for mode in gate.workload.modes)
    passes = "forward and backward" if has_backward else "forward only"
    failing = f"{new} newly fail"
    if old:
        failing += f", and {old} fail on both sides"
    return f"{name} ran {checked} of the gate's trials, {passes}: {failing}. `check` runs them all."
