"""Makes the gate's rows, and the commands that rerun them."""

import dataclasses
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from tritonbench_attn.config import config_flags
from tritonbench_attn.errors import summarize
from tritonbench_attn.gate.explain import explain
from tritonbench_attn.gate.steps import GateJob, Step
from tritonbench_attn.gate.wording import entry
from tritonbench_attn.problem import BaseCase, Mode
from tritonbench_attn.reasons import Reason, Stop, joined
from tritonbench_attn.results.records import Accuracy, Remarks
from tritonbench_attn.results.row import Row
from tritonbench_attn.verify.finding import accuracy_record
from tritonbench_attn.verify.verifier import Examination
from tritonbench_attn.workloads.rerun import case_flags, whole_case_flags
from tritonbench_attn.workloads.variants import variant_flags


@dataclass(frozen=True)
class Rows:
    job: GateJob
    backend: str
    is_fwd_only: bool = False

    def is_forced(self, mode: Mode) -> bool:
        return self.is_fwd_only and mode.has_backward

    def pending(self, step: Step, case: BaseCase, mode: Mode) -> Row:
        """Returns a row that has no verdict yet."""
        return Row(
            op=step.op or case.usual_operator,
            case_id=case.id,
            backend=self.backend,
            mode=mode.value,
            case=case,
            forced=self.is_forced(mode),
            probe=step.probe,
            trial=step.number,
            steered_to=step.steered_to,
            repro=self._command(step, case if step.has_a_fixed_case else None),
        )

    def skipped(self, step: Step, reason: Reason, *, is_declined: bool = False) -> Row:
        row = self.pending(step, step.case, step.mode).stopped(reason)
        return dataclasses.replace(row, declined="trial" if is_declined else None)

    def unchecked(self, step: Step, case: BaseCase, what: str) -> Row:
        """Returns the row of a trial that ran, and could not have failed."""
        reason = Reason(Stop.COULD_NOT_FAIL, f"not checked: {what}")
        return dataclasses.replace(
            self.pending(step, case, step.mode).stopped(reason), unchecked=what
        )

    def finished(
        self,
        step: Step,
        case: BaseCase,
        mode: Mode,
        examination: Examination,
        remarks: Remarks,
        limits: Sequence[Reason],
        input_sizes: str | None = None,
    ) -> Row:
        """Returns the row of a trial that the kernel took. `limits` say why it was moved."""
        row = dataclasses.replace(
            self.pending(step, case, mode),
            declined="backward" if step.mode.has_backward and not mode.has_backward else None,
            warnings=_worth_a_warning(limits) or None,
            exception=summarize(examination.error) if examination.error else None,
            raised_at=examination.places[0].where if examination.places else None,
            repro=self._command(
                step, case if step.has_a_fixed_case else None, remarks.get("autotuned", ())
            ),
            **remarks,
        )
        if examination.stop is Stop.OUT_OF_MEMORY:
            return row.stopped(Reason(examination.stop, examination.summary))
        if examination.stop and row.forced:  # it never claimed a backward, so this is no verdict
            text = f"it is fwd_only, and the attempt at a backward failed: {examination.summary}"
            return row.stopped(Reason(examination.stop, text))
        accuracy: Accuracy = {}
        if examination.stop:
            row = row.stopped(Reason(examination.stop, examination.summary))
        else:
            accuracy = accuracy_record(examination.findings, examination.checked)
        if examination.verdict != "pass":
            accuracy["verdict"] = examination.verdict or "fail"
            accuracy["summary"] = examination.summary
            judged = dataclasses.replace(row, accuracy=accuracy)
            accuracy["explanation"] = explain(judged, examination, input_sizes)
        return dataclasses.replace(row, accuracy=accuracy)

    def with_smallest(
        self, row: Row, step: Step, smallest: BaseCase, configs: Sequence[str]
    ) -> Row:
        assert row.accuracy is not None
        command = row.repro if smallest == row.case else self._command(step, smallest, configs)
        lines = [
            row.accuracy["explanation"],
            entry("smallest", f"{smallest.describe()} ({smallest.id})"),
        ]
        more: Accuracy = {
            "explanation": "\n".join(lines),
            "smallest": {"case": smallest.to_dict(), "repro": command},
        }
        return dataclasses.replace(row, accuracy=row.accuracy | more)

    def _command(
        self, step: Step, case: BaseCase | None, configs: Sequence[str] = ()
    ) -> str | None:
        """Returns a rerun of one trial: on `case`, or else on the case that it finds for itself."""
        if not self.job.command:
            return None
        flags = ["--probe", step.probe, "--trial", str(step.number)]
        if self.job.config.workload.modes:
            flags += ["--mode", step.mode.value]
        if step.op and case == step.case:
            flags += case_flags(step.op, step.case)
        else:
            flags += variant_flags(self.job.config.workload)
            flags += whole_case_flags(case) if case else ["--dtype", step.case.dtype]
        flags += config_flags(name for name in configs if name not in self.job.config.configs)
        return shlex.join([*self.job.command, *flags])


def _worth_a_warning(limits: Sequence[Reason]) -> list[str]:
    """Leaves out what a kernel does not claim, which the report lists once for all its rows."""
    parts = joined(limits).parts if limits else ()
    texts = (part.text for part in parts if part.stop not in (Stop.UNCLAIMED, Stop.NEEDS_FEATURE))
    return list(dict.fromkeys(texts))
