"""Judges answers to one set of inputs."""

import dataclasses
import math
from collections.abc import Mapping
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from tritonbench_attn.backends.inputs import TORCH_DTYPES
from tritonbench_attn.families.common.grading import WELL_WITHIN, BaseOracle
from tritonbench_attn.families.softmax.accuracy.noise import NoiseModel
from tritonbench_attn.families.softmax.accuracy.precision import Precision, quantisers
from tritonbench_attn.families.softmax.accuracy.reference import Blocks, Kept, solve
from tritonbench_attn.families.softmax.accuracy.sample import Sample, as_rows, is_by_query
from tritonbench_attn.families.softmax.inputs import Inputs
from tritonbench_attn.hardware.tf32 import true_fp32
from tritonbench_attn.verify.budget import Budget, Excess, Limits
from tritonbench_attn.verify.finding import Extent, Finding

_NO_KEYS_LSE = -1e30  # stands in for -inf, so that errors can be subtracted


class Oracle(BaseOracle):
    """Computes the reference and its budgets once. `inputs` must never reach a backend.

    With `is_quick`, an answer that is well within what the noise model alone allows passes without
    the yardsticks, which could only widen its budget. Its `budget_used` may then be overstated.
    """

    budget_names = ("fused-kernel", "eager")

    def __init__(
        self,
        inputs: Inputs,
        *,
        backward: bool,
        sample: Sample | None = None,
        kept: Kept | None = None,
        is_quick: bool = False,
    ) -> None:
        self.inputs, self.backward, self._kept = inputs, backward, kept
        self.sample = sample or Sample.of(inputs, backward=backward)
        self.solution = solve(inputs, self.sample, backward=backward, kept=kept, noise=NoiseModel)
        self.expected = _rows(self.solution.values)
        self._is_quick = is_quick
        self._budgets: dict[tuple[str, str], Budget] = {}
        self._quantised: dict[str, list[dict[str, Tensor]]] = {}

    @property
    def checked(self) -> Extent:
        case = self.inputs.case
        return Extent(self.sample.describe(case), is_whole=self.sample == Sample.everything(case))

    def has_solved(self, name: str) -> bool:
        """Whether the reference has this tensor. A sum over rows needs all that add to it."""
        return is_by_query(self.inputs.case, name) or self._has_every_gradient

    @cached_property
    def _has_every_gradient(self) -> bool:
        if self.sample.rows is None:
            return True
        return torch.equal(self.sample.confine(self.inputs).grad_out, self.inputs.grad_out)

    def judge(self, answer: Mapping[str, Tensor], lossy: str | None = None) -> list[Finding]:
        """Returns a finding for each tensor of an answer. `lossy` is as the backend declares it."""
        return [self._judge(name, tensor, lossy) for name, tensor in answer.items()]

    def limits(self, name: str, like: Tensor, lossy: str | None, *, strict: bool) -> Limits:
        """Returns the limits for one tensor of an answer, which has the shape of `like`."""
        numbered = torch.arange(like.numel(), device=like.device).view(like.shape)
        places = as_rows(self.sample.blocks(self.inputs, name, numbered)).long()
        if lossy:
            return self._lossy(name, lossy).as_limits(places)
        return (self._budget(name, "fused") if strict else self._relaxed(name)).as_limits(places)

    def rejects_zeros(self, name: str) -> bool:
        """Whether an all-zero tensor would fail. If not, a pass says little about this one."""
        expected = self.expected[name]
        return bool(expected.numel()) and (
            self._relaxed(name).excess(torch.zeros_like(expected)).ratio > 1
        )

    def _judge(self, name: str, tensor: Tensor, lossy: str | None) -> Finding:
        if not self.expected[name].numel():
            return Finding(name, "pass", f"{name} is empty")
        found = _rows({name: self.sample.blocks(self.inputs, name, tensor)})[name]
        expected = self.expected[name]
        if name == "lse":  # libraries mark a row that sees no key with either infinity
            found = torch.where(found.isposinf() & (expected == _NO_KEYS_LSE), expected, found)
        return self.grade(name, found, lossy)

    def strict_excess(self, name: str, found: Tensor) -> Excess:
        strict = self._budget(name, "model").excess(found) if self._is_quick else None
        if strict is None or strict.ratio > WELL_WITHIN:
            strict = self._budget(name, "fused").excess(found)
        return strict

    def relaxed_excess(self, name: str, found: Tensor, lossy: str | None) -> Excess:
        relaxed = self._relaxed(name).excess(found)
        if lossy and relaxed.ratio > 1:
            relaxed = min(relaxed, self._lossy(name, lossy).excess(found), key=lambda e: e.ratio)
        return relaxed

    def coordinates(self, name: str) -> tuple[Tensor, str]:
        places = self.sample.coordinates(self.inputs.case, name, self.solution.values[name])
        return places, "key" if name in ("dk", "dv") else "row"

    def _relaxed(self, name: str) -> Budget:
        return self._budget(name, "fused").relaxed(self._budget(name, "eager"))

    def _lossy(self, name: str, lossy: str) -> Budget:
        if lossy not in self._quantised:
            precisions = (Precision.quantised(self.inputs.case, q) for q in quantisers(lossy))
            self._quantised[lossy] = [self._yardstick(self.inputs, each) for each in precisions]
        budget = self._budget_from(name, [*self._fused, *self._quantised[lossy]])
        return dataclasses.replace(budget, gain=math.inf)

    @cached_property
    def _fused(self) -> list[dict[str, Tensor]]:
        inputs, case = self.inputs, self.inputs.case
        # Tied values round alike in every row too, so a whole tensor's error is one draw, which no
        # other draw bounds. Kernels fold in the scale for base 2 or base e: then both are tried.
        units = [None, math.log(2)]
        if self.solution.has_ties:
            units.append(1.0)
        precisions = [Precision.fused(case, q_unit=unit) for unit in units]
        if case.sinks and self.solution.has_ties:  # tied weights round alike, under either maximum
            precisions.append(dataclasses.replace(precisions[0], adds_sink_last=True))
        if case.kv_dtype:  # a kernel may scale the cache itself, rather than its products
            precisions += [dataclasses.replace(each, rounds_cache=True) for each in precisions]
        yardsticks = [self._yardstick(inputs, precision) for precision in precisions]
        if inputs.unquantized:  # what quantising alone costs
            original = {n: t for n, t in inputs.tensors.items() if not n.endswith("_descale")}
            unquantized = Inputs(case, original | inputs.unquantized, inputs.grad_out)
            yardsticks.append(self._yardstick(unquantized, Precision()))
        return yardsticks

    @cached_property
    def _eager(self) -> dict[str, Tensor]:
        return self._yardstick(self.inputs, Precision.eager(self.inputs.case))

    def _yardstick(self, inputs: Inputs, precision: Precision) -> dict[str, Tensor]:
        with true_fp32(inputs.device):
            solution = solve(
                inputs, self.sample, backward=self.backward, precision=precision, kept=self._kept
            )
        return _rows(solution.values)

    def _budget(self, name: str, kind: Literal["model", "fused", "eager"]) -> Budget:
        if (name, kind) not in self._budgets:
            yardsticks = [] if kind == "model" else list(self._fused)
            if kind == "eager":
                yardsticks.append(self._eager)
            self._budgets[name, kind] = self._budget_from(name, yardsticks, kind == "eager")
        return self._budgets[name, kind]

    def _budget_from(
        self, name: str, yardsticks: list[dict[str, Tensor]], is_eager: bool = False
    ) -> Budget:
        variance = as_rows(self.solution.variances[name]).sum(1)
        expected, answers = self.expected[name], [yardstick[name] for yardstick in yardsticks]
        if name != "lse":
            case = self.inputs.case
            terms = dict.fromkeys(("out", "dq"), self.solution.most_keys)
            terms |= dict.fromkeys(("dk", "dv"), case.seq_len * case.group_size)
            dtype = TORCH_DTYPES[case.out_dtype]
            return Budget.from_yardsticks(expected, answers, variance, dtype, terms.get(name, 0))
        if is_eager:
            variance = variance + as_rows(self.solution.variances["eager_lse"]).sum(1)
        # Rows that see no key must match exactly, and must not set the size of the others' limits.
        seen = expected != _NO_KEYS_LSE
        budget = Budget.from_yardsticks(
            expected * seen, [answer * seen for answer in answers], variance, torch.float32
        )
        return dataclasses.replace(budget, expected=expected, gain=math.inf)


def confined(inputs: Inputs) -> Inputs:
    """Returns `inputs`, changed only if a backward is too long to solve: see `Sample.confine`."""
    return Sample.of(inputs, backward=True).confine(inputs)


def _rows(values: Blocks) -> dict[str, Tensor]:
    rows = {name: as_rows(blocks) for name, blocks in values.items()}
    if "lse" in rows:
        rows["lse"] = rows["lse"].clamp(min=_NO_KEYS_LSE)
    return rows
