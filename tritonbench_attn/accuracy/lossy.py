"""How honest kernels quantise their operands inside, as SageAttention does."""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from tritonbench_attn.problem.quantise import LARGEST


@dataclass(frozen=True)
class Quantiser:
    qk: str
    others: str  # the format of V and of the output's gradient
    rows: int | None = None  # that share a scale; None for a whole head
    headroom: float = 1.0  # as a scale that is shared more widely leaves
    smooths: bool = False  # K's mean is taken out first

    def __call__(self, name: str, tensor: Tensor) -> Tensor:
        """The values that [heads, rows, dim] has after the round trip."""
        if not tensor.numel():
            return tensor
        kind = self.qk if name in ("q", "k") else self.others
        mean = tensor.mean(1, keepdim=True) * (self.smooths and name == "k")
        rows, centred = self.rows or tensor.shape[1], tensor - mean
        by_row = functional.pad(centred.abs().amax(2), (0, -tensor.shape[1] % rows))
        largest = by_row.unflatten(1, (-1, rows)).amax(2)
        # Equal values round apart where one block happens to hold an outlier.
        odd = torch.arange(largest.shape[1], device=tensor.device) % 2
        largest = largest * self.headroom ** (1 - odd / 2)
        step = largest.repeat_interleave(rows, 1)[:, : tensor.shape[1], None] / LARGEST[kind]
        levels = centred / step.clamp(min=torch.finfo(step.dtype).tiny)
        levels = levels.round() if kind == "int8" else levels.to(torch.float8_e4m3fn).to(step.dtype)
        return torch.addcmul(mean, levels, step)


def quantisers(lossy: str) -> list[Quantiser]:
    """Each is one draw of the error, and on tied values one draw says little of the next."""
    qk_formats = dict.fromkeys((lossy, "int8"))  # SageAttention 2 has int8 scores and an fp8 V
    scales = ((None, 1.0), (None, 1.2), (64, 1.1), (1, 1.0))
    ways = itertools.product(qk_formats, scales, (False, True))
    return [Quantiser(qk, lossy, rows, room, smooths) for qk, (rows, room), smooths in ways]
