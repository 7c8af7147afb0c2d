"""The chunked Triton scan of Mamba-2's authors."""

import torch
from torch import Tensor

from tritonbench_attn import annotate, register_backend

from ..library import Library
from .calls import Call
from .states import States
from .steps import CHUNK, Steps

LIBRARY = Library(
    "mamba_ssm",
    module="mamba_ssm.ops.triton.ssd_combined",
    provides="mamba_chunk_scan_combined",
    install="pip install --no-build-isolation mamba-ssm",
    runs_on_rocm=True,
    is_machine_code=False,
)


# Its backward gives one gradient for dt, from which that of log_decay cannot be told accurately.
@register_backend(
    variants=["mamba2"],
    fwd_only=True,
    layout="bshd",
    dtypes=["bf16"],  # see Steps.x_and_dt
    prepares=True,
    unavailable=LIBRARY.unavailable,
)
def mamba_ssm(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    log_decay: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
) -> Call:
    """mamba_ssm's Triton mamba_chunk_scan_combined."""
    scan = LIBRARY.load().mamba_chunk_scan_combined
    steps, states = Steps(q, log_decay, scale), States(q, v, initial_state, None)
    annotate(chunk=CHUNK)

    def call(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        with torch.no_grad(), torch.cuda.device(q.device):
            x, dt = steps.x_and_dt(v, v.dtype)
            options = {"initial_states": states.given(), "return_final_states": True}
            out, last = scan(x, dt, steps.a, k, steps.c(q), CHUNK, **options)
        return out, states.as_result(last)

    return call
