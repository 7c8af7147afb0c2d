"""Judges every element of a linear answer, and the slots of a pool that no request had."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from functools import cached_property

import torch
from torch import Tensor

from tritonbench_attn.backends.inputs import QKV, Tensors, same_bits
from tritonbench_attn.families.common.grading import Tolerance, outside_tolerance
from tritonbench_attn.families.linear.inputs import LinearInputs
from tritonbench_attn.families.linear.oracle import Oracle
from tritonbench_attn.verify.budget import Limits
from tritonbench_attn.verify.finding import Extent, Finding
from tritonbench_attn.verify.verifier import BaseExaminer

_LARGE = 2**22  # a case's size, from which its reference is not worth keeping


class Examiner(BaseExaminer):
    """Judges answers to one set of inputs, which must never reach a backend."""

    def __init__(
        self, inputs: LinearInputs, *, backward: bool, tolerance: Tolerance | None, is_quick: bool
    ) -> None:
        self._inputs, self._backward = inputs, backward and inputs.case.has_backward
        self._tolerance, self._is_quick = tolerance, is_quick

    @cached_property
    def _oracle(self) -> Oracle:
        return Oracle(self._inputs, backward=self._backward, is_quick=self._is_quick)

    @property
    def checked(self) -> Extent:
        return Extent("all heads and tokens", is_whole=True)

    @property
    def is_sampled(self) -> bool:
        return self._inputs.case.size > _LARGE

    def judge(self, answer: Mapping[str, Tensor], lossy: str | None) -> list[Finding]:
        oracle, findings = self._oracle, list(self._stray_writes(answer))
        for name, tensor in self._by_sequence(answer).items():
            found = oracle.rows(name, tensor).double()
            if found.numel():
                findings.append(oracle.grade(name, found, lossy))
                findings += outside_tolerance(name, found, oracle.expected[name], self._tolerance)
        return findings

    def spot_check(
        self, answer: Mapping[str, Tensor], lossy: str | None, spot: int
    ) -> list[Finding]:
        """Judges the one group of heads that `spot` picks."""
        case = self._inputs.case
        group = spot % case.n_heads_kv

        def of_the_group(tensors: Mapping[str, Tensor]) -> Tensors:
            return {
                name: tensor.chunk(case.n_heads_kv, 1)[group]
                for name, tensor in tensors.items()
                if tensor.is_floating_point()
            }

        smaller = dataclasses.replace(case, n_heads=case.group_size, n_heads_kv=1)
        inputs = dataclasses.replace(self._inputs.transformed(of_the_group), case=smaller)
        part = Examiner(inputs, backward=self._backward, tolerance=self._tolerance, is_quick=True)
        findings = part.judge(of_the_group(answer), lossy)
        # They are found again in the whole, so that the heads have their own numbers.
        return findings if all(f.verdict == "pass" for f in findings) else self.judge(answer, lossy)

    def describe_inputs(self) -> str:
        tensors, parts = self._inputs.tensors, []
        for name in self._inputs.case.gates:
            parts.append(f"{name} from {tensors[name].min():.3g} to {tensors[name].max():.3g}")
        for name in (*QKV, "initial_state"):
            if name in tensors:
                parts.append(f"|{name}| up to {tensors[name].abs().max():.3g}")
        return ", ".join(parts)

    def limits(
        self, answer: Mapping[str, Tensor], lossy: str | None, *, strict: bool
    ) -> dict[str, Limits]:
        oracle = self._oracle
        numbered = {
            name: torch.arange(each.numel(), device=each.device).view(each.shape)
            for name, each in answer.items()
        }
        limits = {}
        for name, places in self._by_sequence(numbered).items():
            if oracle.expected[name].numel():
                budget = oracle.strict(name) if strict else oracle.relaxed(name)
                limits[name] = budget.as_limits(oracle.rows(name, places))
        if "pool" in answer:  # the other slots must stay as they were
            used, idle = limits.pop("state"), self._idle_slots()
            before = self._inputs.tensors["initial_state"][idle].flatten(0, 2).double()
            limits["pool"] = Limits(
                torch.cat([used.places, numbered["pool"][idle].flatten(0, 2)]),
                torch.cat([used.expected, before]),
                torch.cat([used.rows, before.new_full([len(before)], math.ulp(0))]),
                used.whole,
            )
        return limits

    def _by_sequence(self, answer: Mapping[str, Tensor]) -> Tensors:
        """Replaces a pool with the state that each sequence has in it."""
        named = dict(answer)
        if "pool" in named:
            named["state"] = named.pop("pool")[self._inputs.slots()]
        return named

    def _idle_slots(self) -> list[int]:
        return sorted(set(range(self._inputs.case.pool_size or 0)) - set(self._inputs.slots()))

    def _stray_writes(self, answer: Mapping[str, Tensor]) -> Iterator[Finding]:
        if "pool" not in answer:
            return
        before, after, idle = (
            self._inputs.tensors["initial_state"],
            answer["pool"],
            self._idle_slots(),
        )
        if not same_bits(before[idle], after[idle]):
            slot = next(slot for slot in idle if not same_bits(before[slot], after[slot]))
            summary = f"it changed slot {slot} of a pool of {len(before)}, which no request has"
            yield Finding("pool", "fail", summary)
