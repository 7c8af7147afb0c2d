"""The gate's rows, and the commands that rerun them."""

import dataclasses
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from tritonbench_attn.config import CheckConfig, config_flags
from tritonbench_attn.families.softmax.accuracy.oracle import accuracy_record
from tritonbench_attn.families.softmax.case import Case
from tritonbench_attn.families.softmax.trials import edits
from tritonbench_attn.gate.explain import explain
from tritonbench_attn.gate.plan import Step
from tritonbench_attn.gate.wording import entry
from tritonbench_attn.problem import Mode
from tritonbench_attn.results.records import Accuracy
from tritonbench_attn.results.row import Row
from tritonbench_attn.verify.verifier import Outcome
from tritonbench_attn.workloads.rerun import problem_flags, whole_case_flags
from tritonbench_attn.workloads.workload import Problem

_OPERATORS = {"dense": "flash_attention", "packed": "varlen_attention"}
# What a kernel does not claim is listed once, rather than on each row that goes without it.
_ABOUT_CLAIMS = ("does not claim", "runs only cases with")


@dataclass(frozen=True)
class Rows:
    backend: str
    config: CheckConfig
    command: tuple[str, ...]  # loads and selects this kernel; empty if no command can
    is_fwd_only: bool = False

    def is_forced(self, mode: Mode) -> bool:
        return self.is_fwd_only and mode.has_backward

    def pending(self, step: Step, case: Case, mode: Mode) -> Row:
        """With no verdict yet."""
        return Row(
            op=step.op or _operator(case),
            case_id=case.id,
            backend=self.backend,
            mode=mode.value,
            case=case,
            forced=self.is_forced(mode),
            probe=step.probe,
            details={"trial": step.number},
            repro=self._command(step, case if step.op else None),
        )

    def skipped(self, step: Step, case: Case, reason: str, *, is_declined: bool = False) -> Row:
        row = self.pending(step, case, step.mode)
        row = _declining(row, "trial") if is_declined else row
        return dataclasses.replace(row, status="skipped", reason=reason)

    def unchecked(self, step: Step, case: Case, what: str) -> Row:
        """For a trial that ran, and could not have failed."""
        row = self.skipped(step, case, f"not checked: {what}")
        return dataclasses.replace(row, details=(row.details or {}) | {"unchecked": what})

    def finished(
        self, step: Step, case: Case, mode: Mode, outcome: Outcome, limits: list[str | None]
    ) -> Row:
        row = self.pending(step, case, mode)
        if step.mode.has_backward and not mode.has_backward:
            row = _declining(row, "backward")
        parts = (part for limit in limits if limit for part in limit.split("; "))
        warnings = [part for part in dict.fromkeys(parts) if not part.startswith(_ABOUT_CLAIMS)]
        details = (row.details or {}) | outcome.details
        if outcome.places:
            details["raised_at"] = outcome.places[0].partition(": ")[0]
        row = dataclasses.replace(row, warnings=warnings or None, details=details)
        row = dataclasses.replace(
            row, repro=self._command(step, case if step.op else None, row.configs)
        )
        if outcome.status == "oom":
            return dataclasses.replace(row, status="oom", reason=outcome.summary)
        if outcome.error and row.forced:  # it never claimed a backward, so this is no verdict
            reason = f"it is fwd_only, and the attempt at a backward failed: {outcome.summary}"
            return dataclasses.replace(row, status="error", reason=reason)
        if outcome.error:
            row = dataclasses.replace(row, status="error", reason=outcome.summary)
        accuracy: Accuracy = (
            {} if outcome.error else accuracy_record(outcome.findings, outcome.checked)
        )
        if outcome.verdict != "pass":
            explanation = explain(step.probe, case, outcome)
            accuracy |= {
                "verdict": outcome.verdict or "fail",
                "summary": outcome.summary,
                "explanation": explanation,
            }
        return dataclasses.replace(row, accuracy=accuracy)

    def with_smallest(self, row: Row, step: Step, smallest: Case) -> Row:
        assert row.accuracy is not None
        command = self._command(step, smallest, row.configs) if smallest != row.case else row.repro
        lines = [row.accuracy["explanation"], entry("smallest", _describe(smallest))]
        if command != row.repro and command:
            lines.append(entry("its rerun", command, wrap=False))
        more: Accuracy = {
            "explanation": "\n".join(lines),
            "smallest": {"case": smallest.to_dict(), "repro": command},
        }
        return dataclasses.replace(row, accuracy=row.accuracy | more)

    def _command(self, step: Step, case: Case | None, configs: Sequence[str] = ()) -> str | None:
        """Reruns one trial: on `case`, or else on the case that it finds for itself."""
        if not self.command:
            return None
        flags = ["--probe", step.probe, "--trial", str(step.number)]
        if self.config.workload.modes:
            flags += ["--mode", step.mode.value]
        flags += _case_flags(step, case) if case else ["--dtype", step.case.dtype]
        flags += config_flags(name for name in configs if name not in self.config.configs)
        return shlex.join([*self.command, *flags])


def _declining(row: Row, what: str) -> Row:
    """Marks what the kernel claimed, and yet did not run."""
    return dataclasses.replace(row, details=(row.details or {}) | {"declined": what})


def _operator(case: Case) -> str:
    if case.dtype == "fp8":
        return "fp8_attention"
    return _OPERATORS.get(edits.storage_of(case), "decoding_attention")


def _case_flags(step: Step, case: Case) -> list[str]:
    if step.op and case == step.case:
        return problem_flags(Problem(step.op, case, Mode.FWD))[:-2]  # without its --mode
    return whole_case_flags(case)


def _describe(case: Case) -> str:
    return (
        f"batch {case.batch}, heads {case.n_heads}/{case.n_heads_kv}, queries {case.seq_len}, "
        f"keys {case.seq_len_kv}, head dim {case.d_head} ({case.id})"
    )
