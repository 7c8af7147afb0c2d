"""Judges all of an answer, however large the case: a sample exactly, and the rest by a screen."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

from torch import Tensor

from tritonbench_attn.backends.inputs import QKV
from tritonbench_attn.families.common.grading import Tolerance, outside_tolerance
from tritonbench_attn.families.softmax.accuracy import dropout
from tritonbench_attn.families.softmax.accuracy.oracle import Oracle
from tritonbench_attn.families.softmax.accuracy.reference import solve
from tritonbench_attn.families.softmax.accuracy.sample import Sample, as_rows
from tritonbench_attn.families.softmax.accuracy.screen import Block, Screen, Suspect
from tritonbench_attn.families.softmax.inputs import Inputs
from tritonbench_attn.verify.budget import Limits
from tritonbench_attn.verify.finding import Extent, Finding, worst_finding
from tritonbench_attn.verify.verifier import BaseExaminer

Answer = Mapping[str, Tensor]

# The screen's score above which a place is judged exactly, if the sample is as precise as a fused
# kernel, and if it is not. Both lie below the budget's limits: that for `pass`, and for `fail`.
_SUSPECT_IF_PRECISE, _SUSPECT = 1.0, 2.0
# For each tensor. Any others look less wrong than these, which have been found acceptable.
_MOST_SUSPECTS = 2
_ROWS_WITH_DROPOUT = 256  # of a spot check


class Examiner(BaseExaminer):
    """Judges answers to one set of inputs, which must never reach a backend."""

    def __init__(
        self,
        inputs: Inputs,
        *,
        backward: bool,
        tolerance: Tolerance | None = None,
        is_quick: bool = False,
    ) -> None:
        self._inputs, self._backward = inputs, backward
        self._tolerance, self._is_quick = tolerance, is_quick
        self._parts = Sample.parts(inputs, backward=backward)
        self._screens: dict[bool, Screen] = {}  # for lossy kernels, and for the others
        self._follow_ups: dict[tuple[Sample, bool], Oracle] = {}

    @cached_property
    def _oracle(self) -> Oracle:
        return Oracle(self._inputs, backward=self._backward, is_quick=self._is_quick)

    @property
    def is_sampled(self) -> bool:
        return self._oracle.sample != Sample.everything(self._inputs.case)

    @property
    def checked(self) -> Extent:
        extent = self._oracle.checked
        if self.is_sampled:
            extent = Extent(f"all heads against fp32, and {extent.text} against float64")
        if self._inputs.case.dropout:
            extent = Extent(f"{extent.text}; {dropout.BY_STATISTICS}")
        return extent

    def judge(self, answer: Answer, lossy: str | None) -> list[Finding]:
        oracle = self._oracle
        solved = {name: tensor for name, tensor in answer.items() if oracle.has_solved(name)}
        findings = oracle.judge(solved, lossy)
        verdict = worst_finding(findings).verdict
        if self.is_sampled and verdict != "fail":
            limit = _SUSPECT_IF_PRECISE if verdict == "pass" else _SUSPECT
            return findings + self._screen(answer, lossy, self._parts, limit)
        if self._tolerance:
            for name, tensor in solved.items():
                found = as_rows(oracle.sample.blocks(self._inputs, name, tensor))
                findings += outside_tolerance(name, found, oracle.expected[name], self._tolerance)
        return findings

    def judge_random(self, answer: Answer) -> list[Finding]:
        rate = self._inputs.case.dropout
        findings = dropout.judge_dropout(self._oracle, answer, rate)
        if self.is_sampled:
            findings += dropout.judge_means(self._blocks(answer, None, self._parts), rate)
        return findings

    def spot_check(self, answer: Answer, lossy: str | None, spot: int) -> list[Finding]:
        """Judges the one part that `spot` picks, in far less time than `judge` takes."""
        part = self._parts[spot % len(self._parts)]
        if rate := self._inputs.case.dropout:
            sample = dataclasses.replace(part, rows=_ROWS_WITH_DROPOUT)
            oracle = Oracle(self._inputs, backward=False, sample=sample, is_quick=True)
            return dropout.judge_dropout(oracle, answer, rate)
        return self._screen(answer, lossy, [part], _SUSPECT)

    def describe_inputs(self) -> str:
        solution = solve(self._inputs, self._oracle.sample, backward=False, with_extremes=True)
        extremes = solution.extremes
        sizes = ", ".join(
            f"|{name}| up to {max(map(abs, extremes[name])):.3g}"
            for name in QKV
            if name in extremes
        )
        if "logits" not in extremes:
            return f"no row sees a key; {sizes}".removesuffix("; ")
        lowest, highest = extremes["logits"]
        return f"logits from {lowest:.3g} to {highest:.3g}; {sizes}"

    def limits(self, answer: Answer, lossy: str | None, *, strict: bool) -> dict[str, Limits]:
        oracle = self._oracle
        return {
            name: oracle.limits(name, tensor, lossy, strict=strict)
            for name, tensor in answer.items()
            if oracle.has_solved(name) and oracle.expected[name].numel()
        }

    def _screen(
        self, answer: Answer, lossy: str | None, parts: Sequence[Sample], limit: float
    ) -> list[Finding]:
        findings = [Finding(name, "pass", f"{name} is within budget") for name in answer]
        suspects: dict[str, list[Suspect]] = defaultdict(list)
        for block in self._blocks(answer, lossy, parts):
            if (suspect := block.worst(self._inputs)).score > limit:
                suspects[block.name].append(suspect)
            findings += outside_tolerance(block.name, block.found, block.expected, self._tolerance)
        for name, found in suspects.items():
            for suspect in sorted(found, key=lambda each: -each.score)[:_MOST_SUSPECTS]:
                findings += self._follow_up(suspect.sample, name).judge({name: answer[name]}, lossy)
                if findings[-1].verdict == "fail":
                    return findings
        return findings

    def _blocks(
        self, answer: Answer, lossy: str | None, parts: Sequence[Sample]
    ) -> Iterable[Block]:
        is_lossy, is_exact = bool(lossy), bool(self._tolerance)
        if is_lossy not in self._screens:
            self._screens[is_lossy] = Screen(
                self._inputs, backward=self._backward, is_lossy=is_lossy, is_exact=is_exact
            )
        return self._screens[is_lossy].blocks(answer, parts)

    def _follow_up(self, sample: Sample, name: str) -> Oracle:
        backward = name not in ("out", "lse")
        if (sample, backward) not in self._follow_ups:
            oracle = Oracle(self._inputs, backward=backward, sample=sample, is_quick=True)
            self._follow_ups[sample, backward] = oracle
        return self._follow_ups[sample, backward]
