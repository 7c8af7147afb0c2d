"""What the gate says while it runs: how far it is, and each of its first failures."""

from collections.abc import Callable

from tritonbench_attn.gate.step_result import StepResult
from tritonbench_attn.gate.steps import GateJob
from tritonbench_attn.gate.wording import entry
from tritonbench_attn.phrases import count, printable
from tritonbench_attn.progress import log
from tritonbench_attn.results.complaints import is_rejected
from tritonbench_attn.results.row import Row

_MOST_SHOWN = 3  # the report will group them all by cause


class LiveReport:
    def __init__(self, job: GateJob, advance: Callable[[str, int], None]) -> None:
        self._job, self._advance = job, advance
        self._failures = 0

    def __call__(self, result: StepResult) -> None:
        for row in result.rows:
            if is_rejected(row, strict=self._job.config.strict):
                self._failures += 1
                if self._failures <= _MOST_SHOWN:
                    log(printable(_described(row, with_rerun=self._failures == 1)))
        label = f"{self._job.backend}: {result.step.probe}"
        if self._failures:
            label += f", {count(self._failures, 'failure')} so far"
        self._advance(label, 0 if result.step.obstacle or result.step.steered_to else 1)


def _described(row: Row, *, with_rerun: bool) -> str:
    lines = [
        f"{row.backend} fails probe {row.probe}, trial {row.trial}, on {row.case_id}",
        entry("found", row.summary or "", wrap=False),
    ]
    if with_rerun and row.repro:
        lines.append(entry("rerun", row.repro, wrap=False))
    return "\n  ".join(lines)
