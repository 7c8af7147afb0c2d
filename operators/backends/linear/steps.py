"""Mamba's own arguments, in which one step `dt` scales both a token's decay and its write."""

import torch
from torch import Tensor

from tritonbench_attn import annotate

CHUNK = 128  # Nemotron-H's
_LEAST_STEP = 1e-12  # too small to decay a float32 state, and large enough to divide by


class Steps:
    """Turns q, v and log_decay into C, x and dt. Each head's A is -1, and B is k."""

    def __init__(self, q: Tensor, log_decay: Tensor, scale: float | None) -> None:
        self._log_decay = log_decay
        self._scale = q.shape[3] ** -0.5 if scale is None else scale
        self.a = log_decay.new_full(log_decay.shape[2:], -1.0)
        annotate(v="divided by dt at each call")
        if self._scale != 1:
            annotate(q="scaled at each call")

    def c(self, q: Tensor) -> Tensor:
        return q if self._scale == 1 else q * self._scale

    def x_and_dt(self, v: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """`dtype` is that of x, which would overflow in fp16."""
        dt = _LEAST_STEP - self._log_decay
        return torch.div(v, dt[..., None], out=v.new_empty(v.shape, dtype=dtype)), dt
