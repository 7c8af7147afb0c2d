"""What is known of a row before anything runs."""

from dataclasses import dataclass

from tritonbench_attn.problem import BaseCase, Mode
from tritonbench_attn.reasons import Reason, Stop
from tritonbench_attn.results.row import Row


@dataclass(frozen=True)
class Facts:
    """What a problem's rows have in common, whichever backend they are of."""

    flops: int | None = None
    bytes: int | None = None
    headline: str = "tflops"
    device: str | None = None
    flags: tuple[str, ...] = ()  # which give just this problem
    too_large: str | None = None  # why it cannot fit on the device


@dataclass(frozen=True)
class PlanEntry:
    op: str
    case: BaseCase
    mode: Mode
    backend: str
    facts: Facts
    repro: str | None = None
    forced: bool = False  # a fwd_only backend's backward is attempted
    obstacle: Reason | None = None  # why the row will not run
    configs: tuple[str, ...] = ()  # with --each-config, the one that this row is for

    def row(self) -> Row:
        """Returns the entry's row, which is final if there is an obstacle."""
        row = Row(
            op=self.op,
            case_id=self.case.id,
            backend=self.backend,
            mode=self.mode.value,
            case=self.case,
            forced=self.forced,
            device=self.facts.device,
            flops=self.facts.flops,
            bytes=self.facts.bytes,
            headline=self.facts.headline,
            repro=self.repro,
        )
        return row.stopped(self.obstacle) if self.obstacle else row


def cut_short(row: Row, reason: Reason) -> Row:
    """Returns the row of a backend that was started, and did not get to the end of its run."""
    if row.forced and reason.stop is not Stop.OUT_OF_MEMORY:
        text = f"{row.backend} is fwd_only, and the backward forced by --only failed: {reason}"
        reason = Reason(reason.stop, text)
    return row.stopped(reason)
