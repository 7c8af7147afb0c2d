"""One backend on one case in one mode: the unit that every report is made from."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from tritonbench_attn.errors import NeedsGpuError
from tritonbench_attn.families.softmax.case import Case
from tritonbench_attn.results.records import SEPARATOR, Accuracy, Clocks, Details

STATUSES = ("ok", "skipped", "oom", "error", "crash", "timeout")
BROKEN = ("error", "crash", "timeout")
VERDICTS = ("pass", "imprecise", "fail")
# Statuses and verdicts, from harmless to worst. Wherever one stands for several, it is the worst.
SEVERITY = (
    "skipped",
    "ok",
    "pass",
    "oom",
    "imprecise",
    "waived",
    "timeout",
    "error",
    "crash",
    "fail",
)


def severity(outcome: str | None) -> int:
    return -1 if outcome is None else SEVERITY.index(outcome)


@dataclass(frozen=True, kw_only=True)
class Row:
    """docs/results-file.md describes each field. What was not measured is None, never 0."""

    op: str
    case_id: str
    backend: str
    mode: str
    case: Case
    status: str = "ok"
    reason: str | None = None
    forced: bool = False
    probe: str | None = None
    repeat: int = 0
    device: str | None = None
    flops: int | None = None
    bytes: int | None = None
    headline: str = "tflops"  # the throughput that reports lead with: tflops or gbps
    latency_ms: float | None = None
    latency_ci_ms: list[float] | None = None  # 95%: [low, high]
    samples_ms: list[float] | None = None  # one for each round, in order
    noisy: bool | None = None
    baseline: str | None = None
    speedup: float | None = None
    speedup_ci: list[float] | None = None
    accuracy: Accuracy | None = None
    timer: str | None = None
    cache: str | None = None
    host_ms: float | None = None
    wall_ms: float | None = None
    compile_ms: float | None = None
    peak_memory_bytes: int | None = None
    host_memory_bytes: int | None = None  # the worker's resident size
    repeatable: bool | None = None  # identical runs agreed bit for bit
    trace: str | None = None
    roofline_ms: float | None = None  # the least time that the hardware's peaks allow
    kernels: list[str] | None = None
    details: Details | None = None
    clocks: Clocks | None = None
    warnings: list[str] | None = None
    repro: str | None = None

    @property
    def verdict(self) -> str | None:
        return self.accuracy.get("verdict") if self.accuracy else None

    @property
    def has_valid_time(self) -> bool:
        """Whether the latency may be ranked, averaged or exported: a wrong answer's may not."""
        return self.status == "ok" and self.verdict != "fail" and self.latency_ms is not None

    @property
    def budget_used(self) -> float:
        """The largest share of the limit for `pass` that a tensor used; 0 if none was judged."""
        tensors = (self.accuracy or {}).get("tensors", {}).values()
        return max((tensor.get("budget_used") or 0.0 for tensor in tensors), default=0.0)

    @property
    def waiver(self) -> str | None:
        """Why its failure does not fail the gate."""
        reason = (self.details or {}).get("waived")
        return str(reason) if reason and self.verdict == "fail" else None

    @property
    def is_failure(self) -> bool:
        return (self.status in BROKEN or self.verdict == "fail") and not self.waiver

    @property
    def configs(self) -> tuple[str, ...]:
        """Those that Triton's autotuners were made to take."""
        return tuple(self.listed("autotuned"))

    def listed(self, detail: str) -> list[str]:
        text = (self.details or {}).get(detail)
        return str(text).split(SEPARATOR) if text else []

    @property
    def needs_gpu(self) -> bool:
        """Whether it was skipped midway, as only a real GPU could go on."""
        reasons = (kind.REASON for kind in NeedsGpuError.__subclasses__())
        return self.status == "skipped" and any(text in (self.reason or "") for text in reasons)

    @property
    def tflops(self) -> float | None:
        return self._per_ms(self.flops, 1e-9)

    @property
    def gbps(self) -> float | None:
        return self._per_ms(self.bytes, 1e-6)

    @property
    def roofline_pct(self) -> float | None:
        return self._per_ms(self.roofline_ms, 100)

    def stopped(self, status: str, reason: str) -> "Row":
        """The row of a backend that did not get to the end of its run."""
        if self.forced and status != "oom":
            reason = (
                f"{self.backend} is fwd_only, and the backward forced by --only failed: {reason}"
            )
        accuracy = self.accuracy if self.verdict == "fail" else None  # a pass so far is no pass
        return dataclasses.replace(self, status=status, reason=reason, accuracy=accuracy)

    def _per_ms(self, amount: float | None, unit: float) -> float | None:
        if amount is None or not self.latency_ms or not self.has_valid_time:
            return None
        return amount / self.latency_ms * unit

    def to_dict(self) -> dict[str, Any]:
        fields = {name: getattr(self, name) for name in _FIELDS}
        return {"kind": "row", **fields, "case": self.case.to_dict()}


_FIELDS = [field.name for field in dataclasses.fields(Row)]
