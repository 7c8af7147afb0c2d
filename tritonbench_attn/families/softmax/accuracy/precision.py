"""Where a computation of attention rounds. The reference never does; the yardsticks do."""

import itertools
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from tritonbench_attn.backends.inputs import TORCH_DTYPES
from tritonbench_attn.families.softmax.case import Case
from tritonbench_attn.families.softmax.quantise import LARGEST


@dataclass(frozen=True)
class Quantiser:
    qk: str
    others: str  # the format of V and of the output's gradient
    rows: int | None = None  # that share a scale; None for a whole head
    headroom: float = 1.0  # as a scale that is shared more widely leaves
    smooths: bool = False  # K's mean is taken out first

    def __call__(self, name: str, tensor: Tensor) -> Tensor:
        """Quantises a [heads, rows, dim] tensor, and returns the values that it then has."""
        if not tensor.numel():
            return tensor
        tensor = tensor.nan_to_num(0, 0, 0)  # or a cache's unused slots would spoil every scale
        kind = self.qk if name in ("q", "k") else self.others
        mean = tensor.mean(1, keepdim=True)
        if not (self.smooths and name == "k"):
            mean = torch.zeros_like(mean)
        centred = tensor - mean
        rows = self.rows or tensor.shape[1]
        by_row = functional.pad(centred.abs().amax(2), (0, -tensor.shape[1] % rows))
        largest = by_row.unflatten(1, (-1, rows)).amax(2)
        # Equal values round apart where one block happens to hold an outlier.
        odd = torch.arange(largest.shape[1], device=tensor.device) % 2
        largest = largest * self.headroom ** (1 - odd / 2)
        step = largest.repeat_interleave(rows, 1)[:, : tensor.shape[1], None] / LARGEST[kind]
        levels = centred / step.clamp(min=torch.finfo(step.dtype).tiny)
        levels = levels.round() if kind == "int8" else levels.to(torch.float8_e4m3fn).to(step.dtype)
        return torch.addcmul(mean, levels, step)


@dataclass(frozen=True)
class Precision:
    accumulator: torch.dtype = torch.float64
    storage: torch.dtype = torch.float64  # of results, and of dS as a matmul operand
    weights: torch.dtype = torch.float64  # of P as a matmul operand
    q_unit: float | None = None  # Q times the scale, in this unit, is rounded to the dtype
    rounds_every_step: bool = False
    rounds_cache: bool = False  # a quantised K or V times its scale is rounded to the dtype
    operands: Quantiser | None = None
    adds_sink_last: bool = False  # P is rounded relative to the largest score, not to the sink

    @classmethod
    def fused(cls, case: Case, *, q_unit: float | None = None) -> Self:
        """Rounds as a flash kernel does: fp32 accumulators, with P and dS in the dtype."""
        dtypes = TORCH_DTYPES[case.out_dtype], TORCH_DTYPES[case.dtype]
        return cls(torch.float32, *dtypes, q_unit=q_unit)

    @classmethod
    def quantised(cls, case: Case, operands: Quantiser) -> Self:
        """Rounds as a flash kernel that quantises inside. P has to be in fp8 if V is."""
        fused = cls.fused(case)
        weights = TORCH_DTYPES["fp8"] if operands.others == "fp8" else fused.weights
        return replace(fused, weights=weights, operands=operands)

    @classmethod
    def eager(cls, case: Case) -> Self:
        """Rounds as plain PyTorch does, where each operation stores its result in the dtype."""
        storage = TORCH_DTYPES[case.out_dtype]
        return cls(
            torch.float32,
            storage,
            storage,
            rounds_every_step=True,
            rounds_cache=bool(case.kv_dtype),
        )

    def stored(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.storage).to(self.accumulator)

    def weighted(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.weights).to(self.accumulator)

    def intermediate(self, tensor: Tensor) -> Tensor:
        """Rounds an intermediate value if this is eager code, which writes those to memory."""
        return self.stored(tensor) if self.rounds_every_step else tensor


def quantisers(lossy: str) -> list[Quantiser]:
    """Returns many ways to quantise. On tied values, one way's error says little of another's."""
    qk_formats = dict.fromkeys((lossy, "int8"))  # SageAttention 2 has int8 scores and an fp8 V
    scales = ((None, 1.0), (None, 1.2), (64, 1.1), (1, 1.0))
    ways = itertools.product(qk_formats, scales, (False, True))
    return [Quantiser(qk, lossy, rows, room, smooths) for qk, (rows, room), smooths in ways]
