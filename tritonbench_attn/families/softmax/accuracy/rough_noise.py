"""A cheap estimate of each row's rounding error, at about the size of eager attention's.

It has the interface of `NoiseModel`, and takes one pass over the weights where that takes a dozen.
It treats the channels as independent and each row's logits as equally uncertain, so on unusual
values it can be off. That only costs time, as it decides no verdict: see screen.py.
"""

import torch
from torch import Tensor

from tritonbench_attn.families.softmax.accuracy.logits import Chunk
from tritonbench_attn.families.softmax.accuracy.noise import FP32_EPS, FP32_STEPS
from tritonbench_attn.families.softmax.case import Case
from tritonbench_attn.verify.budget import squared_norms

_ROUNDINGS = 4  # of a weight and of what it multiplies, besides those of its logit
_MOST_ERROR = 0.1  # of a weight, so that zeros stand out whatever the logits and the dtype


class RoughNoise:
    """Estimates the variances from `unit`, the RMS relative error of one rounding."""

    has_ties = False

    def __init__(self, case: Case, results: dict[str, Tensor], *, unit: float) -> None:
        self._case, self._unit = case, unit
        self.variances = {
            name: result.new_zeros(result.shape if "bias" in name else (*result.shape[:2], 1))
            for name, result in results.items()
        }

    def forward(
        self,
        chunk: Chunk,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        p: Tensor,
        p_kept: Tensor,
        slope: Tensor | float,
        lse: Tensor,
        out: Tensor,
    ) -> None:
        case, self._squares = self._case, p.square()
        self._of_v, of_k = squared_norms(v), squared_norms(k)
        by_key = torch.cat([torch.ones_like(of_k), self._of_v, of_k, self._of_v * of_k], -1)
        total, terms, keys, self._dq_terms = chunk.dot(self._squares, by_key).split(1, -1)
        total = total.clamp(min=torch.finfo(total.dtype).tiny)
        # The size of the logits that carry the row's weight, and of the products that make them.
        logit = torch.where(terms > 0, lse + total.log(), 0)
        products = case.softmax_scale**2 * squared_norms(q) * keys / total / case.d_head
        in_dtype = self._unit**2 * (_ROUNDINGS + 2 * logit**2 + 2 * products)
        in_fp32 = (2 * FP32_EPS * (FP32_STEPS + logit.abs() + p.shape[-1] ** 0.5 / 8)) ** 2
        self._relative = (in_dtype + in_fp32).clamp(max=_MOST_ERROR**2)
        self.variances["out"][:, chunk.place] = self._relative * terms
        self.variances["lse"][:, chunk.place] = self._relative

    def backward(
        self,
        chunk: Chunk,
        q: Tensor,
        k: Tensor,
        p: Tensor,
        p_sink: Tensor,
        dx: Tensor,
        slope: Tensor | float,
        out: Tensor,
        grad_out: Tensor,
        grad_lse: Tensor,
    ) -> None:
        """Adds the gradients' variances. It must follow `forward` of the same chunk."""
        case, variances = self._case, self.variances
        of_dv = self._relative * squared_norms(grad_out)
        of_dx = of_dv / case.d_head_v  # times a weight's square, and its value's
        of_ds = of_dx * case.softmax_scale**2
        variances["dq"][:, chunk.place] = of_ds * self._dq_terms
        by_row = torch.cat([of_dv, of_ds * squared_norms(q)], -1)
        dv, dk = chunk.dot_over_rows(self._squares, by_row).split(1, -1)
        variances["dv"][:, chunk.keys] += dv
        variances["dk"][:, chunk.keys] += dk * self._of_v
        by_logit = self._squares
        if case.bias:
            by_logit = by_logit * of_dx * self._of_v.repeat_interleave(case.group_size, 0).mT
        chunk.add_bias_gradients(variances, by_logit, p_sink**2 * of_dx * squared_norms(out))

    def add_dv_to_dk(self, dk: Tensor, dv: Tensor) -> None:
        self.variances["dk"] += self.variances.pop("dv")
