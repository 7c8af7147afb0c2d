"""How far one tensor may stray from the reference. See docs/how-it-works/accuracy.md."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

WHOLE_FACTOR = 2
ROW_FACTOR = 4
IMPRECISE_FACTOR = 2
SIGMAS = 5
# Eager attention can be so far off on large logits that twice its error would admit anything.
MAX_EAGER_SHARE = 0.25
# An element's loss to truncation varies by about this share, with its path through the binades.
UNEVEN_TRUNCATION = 0.25


@dataclass(frozen=True)
class Excess:
    """The measure that is worst against its limit."""

    measure: str  # "L2 error", "row error" or "gain"
    error: float
    limit: float
    row_ratios: Tensor  # each row's error over its limit

    @property
    def ratio(self) -> float:
        return self.error / self.limit


@dataclass(frozen=True)
class Limits:
    """A budget as plain tensors, which a script can apply without the harness."""

    places: Tensor  # [rows, width]: the index of each element in the flattened answer
    expected: Tensor  # [rows, width]
    rows: Tensor  # the most that each row's error may be, as an L2 norm
    whole: float  # the same for all of them together


@dataclass(frozen=True)
class Budget:
    """Limits for a [rows, width] tensor."""

    expected: Tensor
    whole: float
    rows: Tensor
    gain: float
    lost: Tensor  # the most by which a tensor core's truncation shrinks each row, as a share

    @classmethod
    def from_yardsticks(
        cls,
        expected: Tensor,
        yardsticks: Sequence[Tensor],
        variance: Tensor,
        dtype: torch.dtype,
        terms: int = 0,
    ) -> Self:
        """Derives the limits from the modelled variance and from the yardsticks' errors.

        A yardstick is a plain implementation's answer. `terms` is the length of the sum that
        gives each row, if a matmul gives it.
        """
        info = torch.finfo(dtype)
        size = expected.norm(dim=1)
        # Below these, values are rounded absolutely (fp16) or flushed to zero (exp in fp32).
        smallest = max(info.tiny * info.eps / 2, 1e-30) * math.sqrt(expected.shape[1])
        lost = truncation(expected, variance, terms, dtype)
        relative = rounding_noise(dtype) ** 2 + (UNEVEN_TRUNCATION * lost) ** 2
        modelled = (variance + relative * size**2).sqrt().clamp(min=smallest)
        # A yardstick that overflows has nothing to say about what is acceptable.
        errors = [(y - expected).norm(dim=1).nan_to_num(0, 0, 0) for y in yardsticks]
        typical = torch.stack([modelled, *errors]).amax(0)

        # The norm of a few rows' errors strays further from its expectation than that of many.
        share = (typical / typical.norm()) ** 2
        factor: float = WHOLE_FACTOR
        if yardsticks:  # which can only widen it
            factor = max(factor, 1 + (SIGMAS - 1) * float(share.norm()))
        whole = factor * max(float(error.norm()) for error in (modelled, *errors))
        rows = ROW_FACTOR * (typical + typical.mean() + size * info.eps / 4)

        gain = math.inf
        if float(size.norm()) > whole:
            gains = (_gain(y.nan_to_num(0, 0, 0) - expected, expected) for y in yardsticks)
            honest = max(map(abs, gains), default=0.0)
            scatter = float((typical * size).norm() / size.norm() ** 2)
            gain = 2 * honest + SIGMAS * scatter + max(info.eps / 16, 1e-5)
        return cls(expected, whole, rows, gain, lost)

    def relaxed(self, with_eager: "Budget") -> "Budget":
        """Returns the limits between `imprecise` and `fail`."""
        size = self.expected.norm(dim=1)
        whole = min(IMPRECISE_FACTOR * with_eager.whole, MAX_EAGER_SHARE * float(size.norm()))
        whole = max(whole, IMPRECISE_FACTOR * self.whole)
        return Budget(self.expected, whole, IMPRECISE_FACTOR * with_eager.rows, math.inf, self.lost)

    def as_limits(self, places: Tensor) -> Limits:
        """Leaves out the test of the gain, and adds all the room that truncation might need."""
        lost = self.lost * self.expected.norm(dim=1)
        return Limits(places, self.expected, self.rows + lost, self.whole + float(lost.norm()))

    def excess(self, found: Tensor) -> Excess:
        error = self._without_truncation(found - self.expected)
        by_row = error.norm(dim=1)
        ratios = by_row / self.rows
        worst = int(ratios.argmax())
        measures = [
            Excess("L2 error", float(by_row.norm()), self.whole, ratios),
            Excess("row error", float(by_row[worst]), float(self.rows[worst]), ratios),
        ]
        if self.gain < math.inf:
            measures.append(Excess("gain", abs(_gain(error, self.expected)), self.gain, ratios))
        return max(measures, key=lambda measure: measure.ratio)

    def _without_truncation(self, error: Tensor) -> Tensor:
        """Takes truncation out of the error. It has one direction, so it needs no room."""
        loss = self.lost[:, None] * self.expected
        return error + min(1.0, max(0.0, -_gain(error, loss))) * loss if loss.any() else error


def _gain(error: Tensor, expected: Tensor) -> float:
    """Returns the part of the error that scales the answer, as truncation and wrong factors do."""
    return float((error * expected).sum() / (expected**2).sum())


def rounding_noise(dtype: torch.dtype) -> float:
    """Returns the RMS relative error of rounding to nearest, averaged over a binade."""
    return 0.21 * torch.finfo(dtype).eps


def truncation(expected: Tensor, variance: Tensor, terms: int, dtype: torch.dtype) -> Tensor:
    """Returns the share of each row that a tensor core loses over a sum of this many terms.

    It aligns each product to the accumulator and cuts it to 24 bits, and cuts the accumulator to
    23 after each step of 8 products (Ampere; later GPUs lose half as much). A cut loses half a
    unit on average, of an accumulator that is on average half its final size. The products'
    losses cancel but for the excess of one sign over the other, which the result's size over its
    terms' gives.
    """
    if dtype == torch.float32:  # which is not summed on tensor cores
        return torch.zeros_like(variance)
    coherence = squared_norms(expected)[:, 0] * rounding_noise(dtype) ** 2 / variance
    excess = (terms * coherence.nan_to_num(0, 0)).sqrt().clamp(max=terms)
    return (terms / 8 * 2**-23 + excess * 2**-24) / 4


def squared_norms(rows: Tensor) -> Tensor:
    return (rows**2).sum(-1, keepdim=True)
