"""What is known of a row before anything runs."""

from dataclasses import dataclass

from tritonbench_attn.families.softmax.case import Case
from tritonbench_attn.problem import Mode
from tritonbench_attn.results.row import Row


def registered_name(backend: str) -> str:
    """The row of one configuration is named `backend[configuration]`."""
    return backend.partition("[")[0]


@dataclass(frozen=True)
class Cost:
    """A problem's part of its rows, the same for every backend."""

    flops: int | None = None
    bytes: int | None = None
    headline: str = "tflops"
    device: str | None = None
    flags: tuple[str, ...] = ()  # which give just this problem
    too_large: str | None = None  # why it cannot fit on the device


@dataclass(frozen=True)
class PlanEntry:
    op: str
    case: Case
    mode: Mode
    backend: str
    work: Cost
    repro: str | None = None
    forced: bool = False  # a fwd_only backend's backward is attempted
    obstacle: tuple[str, str] | None = None  # the status and reason of a row that will not run
    configs: tuple[str, ...] = ()  # with --each-config, the one that this row is for

    def row(self) -> Row:
        """Final if there is an obstacle; else for a worker to fill in."""
        status, reason = self.obstacle or ("ok", None)
        return Row(
            op=self.op,
            case_id=self.case.id,
            backend=self.backend,
            mode=self.mode.value,
            case=self.case,
            status=status,
            reason=reason,
            forced=self.forced,
            device=self.work.device,
            flops=self.work.flops,
            bytes=self.work.bytes,
            headline=self.work.headline,
            repro=self.repro,
        )
