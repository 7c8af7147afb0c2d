"""The error that rounding to nearest should leave in each row, to first order.

A yardstick is one draw of that error. Where few roundings make up a result (one query, a peaked
softmax, a sink's gradient) it can be near zero by luck, and an honest kernel would then look many
times worse. This model is the floor under the yardsticks. It adds up the squared size of each term
that gets rounded, so it also knows what is left when large terms cancel.
"""

import torch
from torch import Tensor

from tritonbench_attn.backends.inputs import TORCH_DTYPES
from tritonbench_attn.families.softmax.accuracy.logits import Chunk
from tritonbench_attn.families.softmax.case import Case
from tritonbench_attn.verify.budget import rounding_noise, squared_norms

FP32_EPS = torch.finfo(torch.float32).eps
FP32_STEPS = 4  # roundings of about one eps between a score and its weight: scale, exp, divide
_FEW_TIES = 0.02  # random bf16 values tie about this often at most, which changes next to nothing


class NoiseModel:
    """Fills `variances[name]` with each row's expected squared error, before it is stored."""

    def __init__(self, case: Case, results: dict[str, Tensor]) -> None:
        self.case = case
        self.has_ties = False  # many of Q's values are of one size
        self.variances = {
            name: result.new_zeros(result.shape if "bias" in name else (*result.shape[:2], 1))
            for name, result in results.items()
        }
        # Each output row's sum of |weight x value|^2, which also sizes the noise of dropout.
        self.variances["terms"] = torch.zeros_like(self.variances["out"])
        # What storing its logits in the dtype adds to eager code's log-sum-exp.
        self.variances["eager_lse"] = torch.zeros_like(self.variances["lse"])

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
        case, variances = self.case, self.variances
        q_squared = (case.softmax_scale * q) ** 2
        score = chunk.dot(q_squared, (k**2).mT)
        # fp32 holds a logit to a relative eps, which is an absolute error in the exponent.
        logit = lse.abs() + (p * score).sum(-1, keepdim=True).sqrt()
        fp32 = FP32_EPS * (FP32_STEPS + logit + p.shape[-1] ** 0.5 / 8)
        self._relative = rounding_noise(TORCH_DTYPES[case.dtype]) ** 2 + fp32**2

        # Rounding a scaled Q moves the lse along the mean key, and a weight by its key's distance
        # from that mean. For a row that is one random number, so a yardstick is often lucky.
        of_q = rounding_noise(TORCH_DTYPES[case.out_dtype]) ** 2
        mean_key = chunk.dot(p * slope, k)
        of_lse = (q_squared * mean_key**2).sum(-1, keepdim=True)
        apart = (score * slope - 2 * chunk.dot(q_squared * mean_key, k.mT)) * slope + of_lse
        # Channels of equal size round alike, so their errors add up before they are squared.
        group, share = _ties(q)
        if share.max() > _FEW_TIES:
            self.has_ties = True
            terms = case.softmax_scale * q * mean_key
            of_lse = squared_norms(torch.zeros_like(q).scatter_add_(-1, group, terms))
            whole = chunk.dot(case.softmax_scale * q, k.mT) * slope - terms.sum(-1, keepdim=True)
            apart = apart.lerp_(whole.square_(), share)
        self._of_q, self._score = of_q, score
        self._of_weight = apart.clamp_(min=0).mul_(of_q).add_(self._relative)

        squares = p_kept**2
        self._of_kept = squares * self._of_weight
        self._of_out = chunk.dot(self._of_kept, v**2)
        variances["terms"][:, chunk.place] = chunk.dot(squares, squared_norms(v))
        spread = self._of_out.sum(-1, keepdim=True)
        variances["out"][:, chunk.place] = spread + fp32**2 * squared_norms(out)
        variances["lse"][:, chunk.place] = fp32**2 + of_q * of_lse
        variances["eager_lse"][:, chunk.place] = of_q * lse**2 * squared_norms(p)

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
        relative, variances, scale = self._relative, self.variances, self.case.softmax_scale
        # delta = dO . O inherits the output's error, and shifts a whole row of dS at once.
        delta = (grad_out**2 * (relative * out**2 + self._of_out)).sum(-1, keepdim=True)
        delta += grad_lse**2 * variances["lse"][:, chunk.place]
        own = self._of_weight * dx**2
        by_logit = own + p**2 * delta
        bent: Tensor | float = 0.0
        if cap := self.case.softcap:
            # Rounding Q moves the cap's slope too: by 2 tanh / cap of it, for each unit of logit.
            tanh_squared = torch.as_tensor(1 - slope).abs()
            bent = self._of_q * self._score * 4 * tanh_squared / cap**2 * dx**2
        dq = chunk.dot((own + bent) * slope**2, squared_norms(k)) + delta * squared_norms(
            chunk.dot(p * slope, k)
        )
        variances["dq"][:, chunk.place] = scale**2 * dq
        dk = chunk.dot_over_rows((by_logit + bent) * slope**2, squared_norms(q))
        variances["dk"][:, chunk.keys] += scale**2 * dk
        dv = chunk.dot_over_rows(self._of_kept, squared_norms(grad_out))
        variances["dv"][:, chunk.keys] += dv
        chunk.add_bias_gradients(variances, by_logit, p_sink**2 * delta)

    def add_dv_to_dk(self, dk: Tensor, dv: Tensor) -> None:
        stored = rounding_noise(TORCH_DTYPES[self.case.out_dtype]) ** 2 * (
            squared_norms(dk) + squared_norms(dv)
        )
        self.variances["dk"] += self.variances.pop("dv") + stored


def _ties(q: Tensor) -> tuple[Tensor, Tensor]:
    """Numbers the channels of equal size alike, and returns that with each row's share of ties."""
    sizes, order = q.abs().float().sort()
    in_order = (sizes.diff(prepend=sizes[..., :1]) > 0).cumsum(-1)
    counts = torch.zeros_like(q).scatter_add_(-1, in_order, (sizes > 0).to(q.dtype))
    used = counts.sum(-1, keepdim=True)
    share = (squared_norms(counts) - used) / (used * (used - 1)).clamp(min=1)
    return torch.empty_like(order).scatter_(-1, order, in_order), share
