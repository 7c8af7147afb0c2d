"""What the `capture` command asks of its worker."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tritonbench_attn.process.protocol import Request
from tritonbench_attn.workloads.capturing import Captured

if TYPE_CHECKING:
    from tritonbench_attn.process.session import Session


@dataclass(frozen=True, kw_only=True)
class CaptureRequest(Request[Captured]):
    model: str
    output: str
    overwrite: bool = False
    text: str | None = None
    seq_len: int | None = None
    decode_steps: int = 0
    dtype: str | None = None  # None: the model's own

    def answer(self, session: "Session") -> Captured:
        from tritonbench_attn.workloads.capturing.command import capture_model

        return capture_model(self, session.device)
