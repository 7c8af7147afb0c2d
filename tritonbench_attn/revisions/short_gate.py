"""`run --against` also runs the quick gate, as the timed cases are few and regular."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tritonbench_attn.config import CheckConfig, RunConfig
from tritonbench_attn.gate.lineup import open_gate, subject_in
from tritonbench_attn.problem import Mode
from tritonbench_attn.progress import log
from tritonbench_attn.results.row import Row
from tritonbench_attn.revisions.change import Change
from tritonbench_attn.revisions.paired import new_failure
from tritonbench_attn.revisions.two_revisions import TwoRevisions
from tritonbench_attn.workloads.variants import variants_of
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
    if not config.runs_quick_gate:
        return found
    for name, old in olds.items():
        own = [row for row in rows if row.backend == name and row.status != "skipped"]
        if not own or any(row.is_failure for row in own):  # no trial could change the outcome
            continue
        log(f"putting {name} through the quick gate")
        gate = _gate_config(own, config)
        with contextlib.ExitStack() as stack:
            _, driver, old_self = open_gate(subject_in(workers, name, gate, old), stack)
            assert old_self is not None
            now = list(driver.rows())
            failures = [row for row in now if row.verdict == "fail"]
            new = [row for row in failures if not row.waived]
            if new:
                before = old_self.result_of(driver.step_of(new[0]))
                found.changes.append(new_failure(new[0], before.rows[0] if before else None))
        checked = sum(bool(row.verdict) for row in now)
        found.notes.append(_note(name, gate, checked, len(new), len(failures) - len(new)))
    return found


def _gate_config(rows: Sequence[Row], config: RunConfig) -> CheckConfig:
    dtypes = tuple(dict.fromkeys(row.case.dtype for row in rows))
    modes = tuple(dict.fromkeys(Mode(row.mode) for row in rows))
    return CheckConfig(
        workload=Workload(
            dtypes=dtypes, modes=modes, options=variants_of(row.case for row in rows)
        ),
        only=config.only,
        arch=config.arch,
        lossy=config.lossy,
        configs=config.configs,
        timeout=config.timeout,
        seed=config.seed,
        jobs=config.jobs,
        against=config.against,
        no_defaults=config.no_defaults,
        level="quick",
        shrink=False,
    )


def _note(name: str, gate: CheckConfig, checked: int, new: int, old: int) -> str:
    if not checked:
        return f"{name} took none of the gate's trials, so only the cases above were checked."
    has_backward = any(mode.has_backward for mode in gate.workload.modes)
    passes = "forward and backward" if has_backward else "forward only"
    failing = f"{new} newly fail"
    if old:
        failing += f", and {old} fail on both sides"
    return f"{name} ran {checked} of the gate's trials, {passes}: {failing}. `check` runs them all."
