"""One backend on one case in one mode: the unit that every report is made from."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, Literal

from tritonbench_attn.problem import BaseCase
from tritonbench_attn.reasons import Reason, Status, Stop
from tritonbench_attn.results.records import (
    Accuracy,
    Amount,
    Clocks,
    Count,
    Details,
    ErrorMap,
    Interval,
    Positive,
    Smallest,
    TensorAccuracy,
    Verdict,
)

BROKEN = ("error", "crash", "timeout")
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


def severity(state: str | None) -> int:
    return -1 if state is None else SEVERITY.index(state)


@dataclass(frozen=True, kw_only=True)
class Row:
    """docs/reference/results.md has the fields. What was not measured is None, never 0."""

    op: str
    case_id: str
    backend: str
    mode: str
    case: BaseCase
    status: Status = "ok"
    stop: Stop | None = None  # why it is not ok, for code
    reason: str | None = None  # the same, for people
    forced: bool = False
    probe: str | None = None
    repeat: Count = 0
    device: str | None = None
    flops: Count | Amount | None = None
    bytes: Count | Amount | None = None
    headline: str = "tflops"  # the throughput that reports lead with: tflops or gbps
    latency_ms: Positive | None = None
    latency_ci_ms: Interval | None = None  # 95%: [low, high]
    samples_ms: list[Amount] | None = None  # one for each round, in order
    noisy: bool | None = None
    baseline: str | None = None
    speedup: Positive | None = None
    speedup_ci: Interval | None = None
    accuracy: Accuracy | None = None
    timer: str | None = None
    cache: str | None = None
    host_ms: Amount | None = None
    wall_ms: Amount | None = None
    compile_ms: Amount | None = None
    peak_memory_bytes: Count | Amount | None = None
    host_memory_bytes: Count | Amount | None = None  # the worker's resident size
    repeatable: bool | None = None  # identical runs agreed bit for bit
    trace: str | None = None
    roofline_ms: Amount | None = None  # the least time that the hardware's peaks allow
    kernels: list[str] | None = None
    details: Details | None = None
    clocks: Clocks | None = None
    warnings: list[str] | None = None
    repro: str | None = None

    interpreted: bool = False  # it ran in Triton's interpreter, so it was not timed
    resumed: bool = False  # it was measured after the rest of its case
    answer_digest: str | None = None  # of its output and gradients, with --against
    autotuned: list[str] = field(default_factory=list)  # the configurations that were taken
    left_out: dict[str, str] = field(default_factory=dict)  # those that cannot launch, and why
    unchecked: str | None = None  # a property that the backend gave no way to check
    raised_at: str | None = None  # the backend's file and line
    raced_at: str | None = None

    # Only the gate's rows have these.
    trial: Count | None = None
    same_configs: list[str] = field(default_factory=list)  # interpreted alike, so only compiled
    levels: dict[str, str] = field(default_factory=dict)  # of a generated trial, by factor
    steered_to: str | None = None  # the kernel's line for which that trial got another case
    declined: Literal["trial", "backward"] | None = None  # what it claimed, and did not run
    undefined_loads: list[str] = field(default_factory=list)  # lines that rely on masked zeros
    exception: str | None = None
    waived: str | None = None  # why its failure does not fail the gate

    @property
    def verdict(self) -> Verdict | None:
        return self.accuracy.get("verdict") if self.accuracy else None

    @property
    def summary(self) -> str | None:
        """What was found wrong with its answer."""
        return self.accuracy.get("summary") if self.accuracy else None

    @property
    def tensors(self) -> dict[str, TensorAccuracy]:
        """The verdict on each tensor that was judged."""
        return self.accuracy.get("tensors", {}) if self.accuracy else {}

    @property
    def error_map(self) -> ErrorMap | None:
        return self.accuracy.get("error_map") if self.accuracy else None

    @property
    def smallest(self) -> Smallest | None:
        """The smallest case that fails in the same way, if the gate looked for one."""
        return self.accuracy.get("smallest") if self.accuracy else None

    @property
    def has_valid_time(self) -> bool:
        """Whether the latency may be ranked, averaged or exported: a wrong answer's may not."""
        return self.status == "ok" and self.verdict != "fail" and self.latency_ms is not None

    @property
    def budget_used(self) -> float:
        """The largest share of the limit for `pass` that a tensor used; 0 if none was judged."""
        return max((each.get("budget_used") or 0.0 for each in self.tensors.values()), default=0.0)

    @property
    def is_failure(self) -> bool:
        return (self.status in BROKEN or self.verdict == "fail") and not self.waived

    @property
    def needs_gpu(self) -> bool:
        """Whether it was skipped midway, as only a real GPU could go on."""
        return self.stop is not None and self.stop.needs_gpu

    @property
    def tflops(self) -> float | None:
        return self._per_ms(self.flops, 1e-9)

    @property
    def gbps(self) -> float | None:
        return self._per_ms(self.bytes, 1e-6)

    @property
    def tokens_per_s(self) -> float | None:
        return self._per_ms(self.case.tokens, 1e3)

    @property
    def roofline_pct(self) -> float | None:
        return self._per_ms(self.roofline_ms, 100)

    def stopped(self, reason: Reason) -> "Row":
        """Returns this row as that of a backend that did not get to the end."""
        accuracy = self.accuracy if self.verdict == "fail" else None  # a pass so far is no pass
        return dataclasses.replace(
            self, status=reason.stop.status, stop=reason.stop, reason=reason.text, accuracy=accuracy
        )

    def _per_ms(self, amount: float | None, unit: float) -> float | None:
        if amount is None or not self.latency_ms or not self.has_valid_time:
            return None
        return amount / self.latency_ms * unit

    def to_dict(self) -> dict[str, Any]:
        fields = {name: getattr(self, name) for name in _FIELDS}
        return {"kind": "row", **fields, "case": self.case.to_dict()}


_FIELDS = [each.name for each in dataclasses.fields(Row)]


def registered_name(backend: str) -> str:
    """Returns `backend` from `backend[configuration]`, as --each-config names its rows."""
    return backend.partition("[")[0]
