"""Turns a tensor's error into a verdict, and says where the error is worst."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor

from tritonbench_attn.results.records import Verdict
from tritonbench_attn.verify.budget import Excess
from tritonbench_attn.verify.finding import Finding

Tolerance = tuple[float, float]  # rtol and atol

# An answer that uses this share of a budget passes without the yardsticks that could widen it.
WELL_WITHIN = 0.7


class BaseOracle(ABC):
    """Holds the reference's answer to one set of inputs, as a [rows, width] tensor by name."""

    budget_names: ClassVar[tuple[str, str]]  # of the limits for `pass`, and for `imprecise`
    expected: dict[str, Tensor]

    @abstractmethod
    def strict_excess(self, name: str, found: Tensor) -> Excess:
        """Measures rows against the limits for `pass`."""

    @abstractmethod
    def relaxed_excess(self, name: str, found: Tensor, lossy: str | None) -> Excess:
        """Measures rows against the limits for `imprecise`."""

    @abstractmethod
    def coordinates(self, name: str) -> tuple[Tensor, str]:
        """Returns each row's sequence, head and position, and what such a position is called."""

    def grade(self, name: str, found: Tensor, lossy: str | None) -> Finding:
        expected = self.expected[name]
        if invalid := int((~found.isfinite()).sum()):
            summary = f"{name} holds {invalid} NaN or infinite values"
            ratios = torch.where(found.isfinite().all(1), 0, math.inf)
            return Finding(name, "fail", summary, **self._locate(name, found, ratios))

        strict = self.strict_excess(name, found)
        relative = float((found - expected).norm() / expected.norm()) if expected.any() else None
        if strict.ratio <= 1:
            return Finding(name, "pass", f"{name} is within budget", strict.ratio, relative)
        relaxed = self.relaxed_excess(name, found, lossy)
        verdict: Verdict
        if relaxed.ratio <= 1:
            verdict, excess, yardstick = "imprecise", strict, self.budget_names[0]
        else:
            verdict, excess, yardstick = "fail", relaxed, lossy or self.budget_names[1]
        summary = (
            f"{name}: {excess.measure} {excess.error:.3g} is {excess.ratio:.3g}x "
            f"the {yardstick} budget of {excess.limit:.3g}"
        )
        place = self._locate(name, found, excess.row_ratios)
        place["eager_budget_used"] = relaxed.ratio
        return Finding(name, verdict, summary, strict.ratio, relative, **place)

    def _locate(self, name: str, found: Tensor, ratios: Tensor) -> dict[str, Any]:
        coordinates, position_name = self.coordinates(name)
        row = int(ratios.argmax())
        expected = self.expected[name][row]
        column = int((found[row] - expected).abs().nan_to_num(math.inf).argmax())
        worst = dict(zip(("sequence", "head", "position"), coordinates[row].tolist(), strict=True))
        worst |= {
            "column": column,
            "found": float(found[row, column]),
            "expected": float(expected[column]),
        }
        return {
            "worst": worst,
            "row_ratios": ratios.cpu(),
            "coordinates": coordinates,
            "position_name": position_name,
        }


def outside_tolerance(
    name: str, found: Tensor, expected: Tensor, tolerance: Tolerance | None
) -> Iterator[Finding]:
    """Applies --rtol and --atol, if they were given."""
    if tolerance:
        rtol, atol = tolerance
        if not torch.allclose(found.double(), expected, rtol, atol):
            yield Finding(name, "fail", f"{name} is outside --rtol {rtol:g} --atol {atol:g}")
