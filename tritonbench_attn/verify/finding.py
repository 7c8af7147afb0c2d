"""What judging an answer gives."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from tritonbench_attn.results.records import Accuracy, TensorAccuracy, Verdict
from tritonbench_attn.results.row import severity
from tritonbench_attn.verify.error_map import error_map


@dataclass(frozen=True)
class Finding:
    """The verdict on one tensor, or on one rule of the contract."""

    tensor: str
    verdict: Verdict
    summary: str
    budget_used: float | None = None  # of the limit for `pass`: at most 1 passes
    relative_error: float | None = None
    # The worst element's sequence, head, position and column, and what was found and expected.
    worst: dict[str, int | float | None] | None = None
    row_ratios: Tensor | None = None  # each row's error over its limit, on the CPU
    coordinates: Tensor | None = None  # [rows, 3]: sequence, head and position
    eager_budget_used: float | None = None  # of the limit for `imprecise`, once past the first
    position_name: str = "row"  # what the positions of this tensor are called

    def to_dict(self) -> TensorAccuracy:
        return {
            "verdict": self.verdict,
            "budget_used": self.budget_used,
            "eager_budget_used": self.eager_budget_used,
            "relative_error": self.relative_error,
            "worst": self.worst,
        }


class Extent(NamedTuple):
    """How much of an answer was compared, and with what."""

    text: str
    is_whole: bool = False  # every element was held to the reference
    takes_priority: bool = False  # it says more than the extents of the calls that follow


def worst_finding(findings: Iterable[Finding]) -> Finding:
    return max(findings, key=lambda finding: severity(finding.verdict))


def accuracy_record(findings: list[Finding], checked: Extent) -> Accuracy:
    """Makes a row's `accuracy` field."""
    worst = worst_finding(findings)
    tensors = {
        name: worst_finding(f for f in findings if f.tensor == name).to_dict()
        for name in dict.fromkeys(finding.tensor for finding in findings)
    }
    summary = None if worst.verdict == "pass" else worst.summary
    record: Accuracy = {
        "verdict": worst.verdict,
        "summary": summary,
        "checked": checked.text,
        "is_whole": checked.is_whole,
        "tensors": tensors,
    }
    if worst.verdict != "pass" and worst.row_ratios is not None and worst.coordinates is not None:
        record["error_map"] = error_map(
            worst.tensor, worst.position_name, worst.row_ratios, worst.coordinates
        )
    return record
