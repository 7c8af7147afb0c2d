"""Compares every row of an answer with attention in fp32, to find where it looks most wrong.

That costs about as much as eager attention, and a small share of what the reference and its budgets
would. The places that it finds are then judged by those.
"""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tritonbench_attn.backends.inputs import TORCH_DTYPES
from tritonbench_attn.families.softmax.accuracy.precision import Precision
from tritonbench_attn.families.softmax.accuracy.reference import FLOAT32_RESULTS, solve
from tritonbench_attn.families.softmax.accuracy.rough_noise import RoughNoise
from tritonbench_attn.families.softmax.accuracy.sample import Sample
from tritonbench_attn.families.softmax.inputs import Inputs
from tritonbench_attn.hardware.tf32 import true_fp32
from tritonbench_attn.verify.budget import rounding_noise

_FP32 = Precision(torch.float32, torch.float32, torch.float32)
_STRETCH = 64  # rows whose errors are averaged
_LONE_ROW = 5  # one row's error strays this many times further than a stretch's


class Suspect(NamedTuple):
    score: float  # its error, over what eager attention's would be
    sample: Sample  # a small one that holds it


@dataclass(frozen=True)
class Block:
    """One sequence's [heads, positions, width] of a tensor, in one part of the case."""

    name: str
    part: Sample
    sequence: int
    found: Tensor
    expected: Tensor
    variance: Tensor  # [heads, positions]

    def worst(self, inputs: Inputs) -> Suspect:
        found, expected = self.found.float(), self.expected.float()
        error = found - expected
        if self.name == "lse":  # either infinity marks a row that sees no key
            error = torch.where(expected.isneginf() & (found.abs() >= 1e30), 0, error)
        squares = (error.square_().sum(-1) / self.variance).nan_to_num(math.inf).flatten()
        stretches = functional.avg_pool1d(squares[None], _STRETCH, ceil_mode=True)[0]
        by_row = stretches.repeat_interleave(_STRETCH)[: len(squares)] + squares / _LONE_ROW**2
        square, index = by_row.max(0)
        head, position = divmod(int(index), found.shape[1])
        place = self.part.around(inputs.case, self.name, self.sequence, head, position)
        return Suspect(math.sqrt(square), place)


class Screen:
    """Solves parts of a case in fp32; or with `is_exact` in float64, for a user's own tolerance."""

    def __init__(
        self, inputs: Inputs, *, backward: bool, is_lossy: bool = False, is_exact: bool = False
    ) -> None:
        self._inputs, self._backward = inputs, backward
        self._dtype = TORCH_DTYPES[inputs.case.out_dtype]
        self._unit = rounding_noise(TORCH_DTYPES["fp8" if is_lossy else inputs.case.dtype])
        self._precision = Precision() if is_exact else _FP32
        # In the answer's own dtype, it takes no more memory than the answer.
        self._kept_as = torch.float64 if is_exact else self._dtype
        self._solved: dict[Sample, dict[str, list[tuple[Tensor, Tensor]]]] = {}

    def blocks(self, answer: Mapping[str, Tensor], parts: Sequence[Sample]) -> Iterator[Block]:
        for part in parts:
            if part not in self._solved:
                self._solved[part] = self._solve(part)
            for name, tensor in answer.items():
                found = part.blocks(self._inputs, name, tensor)
                blocks = zip(part.sequences, found, self._solved[part][name], strict=False)
                for sequence, block, (expected, variance) in blocks:
                    if block.numel():
                        yield Block(name, part, sequence, block, expected, variance)

    def _solve(self, part: Sample) -> dict[str, list[tuple[Tensor, Tensor]]]:
        noise = functools.partial(RoughNoise, unit=self._unit)
        with true_fp32(self._inputs.device):
            solution = solve(
                self._inputs, part, backward=self._backward, precision=self._precision, noise=noise
            )
        return {
            name: [
                self._kept(name, values, variance)
                for values, variance in zip(blocks, solution.variances[name], strict=True)
            ]
            for name, blocks in solution.values.items()
        }

    def _kept(self, name: str, values: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the values to keep, and each row's variance once both sides are stored."""
        info = torch.finfo(self._dtype)
        # Below this, values are rounded absolutely (fp16) or flushed to zero.
        smallest = max(info.tiny * info.eps / 2, 1e-18) ** 2 * values.shape[-1]
        variance = variance.sum(-1).clamp(min=smallest)
        if name in FLOAT32_RESULTS:
            return values, variance
        stored = 3 * rounding_noise(self._dtype) ** 2 * values.square().sum(-1)
        return values.to(self._kept_as), variance + stored
