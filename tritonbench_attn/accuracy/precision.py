"""Where a computation of attention rounds. The reference never does; the yardsticks do."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from tritonbench_attn.accuracy.lossy import Quantiser
from tritonbench_attn.problem.case import Case
from tritonbench_attn.problem.inputs import TORCH_DTYPES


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
        """A flash kernel: fp32 accumulators, with P and dS rounded for the tensor cores."""
        dtypes = TORCH_DTYPES[case.out_dtype], TORCH_DTYPES[case.dtype]
        return cls(torch.float32, *dtypes, q_unit=q_unit)

    @classmethod
    def quantised(cls, case: Case, operands: Quantiser) -> Self:
        """A flash kernel that quantises inside. P has to be in fp8 if V is."""
        fused = cls.fused(case)
        weights = TORCH_DTYPES["fp8"] if operands.others == "fp8" else fused.weights
        return replace(fused, weights=weights, operands=operands)

    @classmethod
    def eager(cls, case: Case) -> Self:
        """Plain PyTorch operations, each storing its result in the dtype."""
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

    def step(self, tensor: Tensor) -> Tensor:
        """An intermediate value, which only eager code writes to memory."""
        return self.stored(tensor) if self.rounds_every_step else tensor


def rounding_noise(dtype: torch.dtype) -> float:
    """The RMS relative error of rounding to nearest, averaged over a binade."""
    return 0.21 * torch.finfo(dtype).eps
