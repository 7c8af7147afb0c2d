"""Judges attention with dropout: exactly if its mask has been read back, and else by statistics.

With each weight kept at probability 1 - p and divided by that, the output's mean is the reference
and its variance is known. And whatever the mask, both passes must have used the same one.
"""

import dataclasses
import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from tritonbench_attn.backends.inputs import TORCH_DTYPES
from tritonbench_attn.families.softmax.accuracy.oracle import Oracle
from tritonbench_attn.families.softmax.accuracy.reference import Kept, Solution
from tritonbench_attn.families.softmax.accuracy.sample import Sample, as_rows
from tritonbench_attn.families.softmax.accuracy.screen import Block
from tritonbench_attn.families.softmax.inputs import Inputs
from tritonbench_attn.verify.finding import Finding, worst_finding

BY_STATISTICS = "with dropout, by mean, variance and the two passes' agreement"
BY_ITS_MASK = "with dropout, by its rate, and exactly on the weights that it keeps"
_SIGMAS = 6
_LEAST_ROWS, _STRETCH = 32, 256  # whose mean is tested
_MOST_COARSENESS = 0.2  # what a threshold of few bits can do to that mean
_THRESHOLD_BITS = (8, 4)  # against which flash-attn and cuDNN compare their random numbers


def judge_kept(
    inputs: Inputs,
    answer: Mapping[str, Tensor],
    sample: Sample,
    masks: dict[int, Tensor],
    lossy: str | None,
) -> list[Finding]:
    """Judges an answer exactly, given the masks that its dropout applied."""

    def oracle(rate: float) -> Oracle:
        kept = Kept(masks, 1 / (1 - rate))
        return Oracle(inputs, backward="dv" in answer, sample=sample, kept=kept, is_quick=True)

    p = inputs.case.dropout
    nominal = oracle(p)
    count = _count(nominal.solution, p)
    findings = nominal.judge(answer, lossy)
    if worst_finding(findings).verdict == "fail":
        for rate in _coarse_rates(p):
            if worst_finding(oracle(rate).judge(answer, lossy)).verdict != "fail":
                summary = f"with dropout {p:g}, it rescales for a rate of {rate:.4g}"
                return [count, Finding("dropout", "imprecise", summary)]
    return [*findings, count]


def _count(solution: Solution, p: float) -> Finding:
    """Judges how many weights the masks drop."""
    total, dropped = solution.weights, solution.dropped

    def used(rate: float) -> float:  # a threshold of 16 bits counts as exact
        limit = _tail_bound(total * rate * (1 - rate), 1) + total * 2**-15
        return abs(dropped - total * rate) / limit

    if used(p) <= 1:
        return Finding("dropout", "pass", "dropout is within its statistical limits", used(p))
    measured = dropped / total
    fits = [rate for rate in _coarse_rates(p) if used(rate) <= 1 and dropped]
    if fits or abs(measured - p) <= min(2 ** -max(_THRESHOLD_BITS), p / 2):
        return _coarse(p, min(fits, key=used, default=measured), used(p))
    summary = f"with dropout {p:g}, it drops {measured:.4g} of the weights"
    return Finding("dropout", "fail", summary, used(p))


def _coarse(p: float, rate: float, used: float) -> Finding:
    summary = f"with dropout {p:g}, it really drops {rate:.4g}, as a threshold of few bits does"
    return Finding("dropout", "imprecise", summary, used)


def _coarse_rates(p: float) -> list[float]:
    """Returns what p becomes in a threshold of few bits. A rate of 0 is not among them."""
    rates = (
        to(p * 2**bits) / 2**bits for bits in _THRESHOLD_BITS for to in (math.floor, math.ceil)
    )
    return [rate for rate in dict.fromkeys(rates) if 0 < rate < 1 and rate != p]


def judge_dropout(oracle: Oracle, answer: Mapping[str, Tensor], p: float) -> list[Finding]:
    """Judges by statistics an answer that had dropout `p`, on the oracle's inputs."""
    for name, tensor in answer.items():
        if name != "lse" and not tensor.isfinite().all():
            return [Finding("dropout", "fail", f"with dropout, {name} holds NaN or infinity")]
    out = as_rows(oracle.sample.blocks(oracle.inputs, "out", answer["out"]))
    eps = torch.finfo(TORCH_DTYPES[oracle.inputs.case.dtype]).eps
    # Each row's sum of |weight x value|^2: what dropping a weight can move it by.
    terms = as_rows(oracle.solution.variances["terms"])[:, 0]
    if not terms.any():
        return oracle.judge({"out": answer["out"]})
    # In units of each row's own noise, so that a few short rows do not drown the rest.
    seen = terms > 0
    expected, found = (t[seen] / terms[seen, None].sqrt() for t in (oracle.expected["out"], out))
    findings = _of_the_rate(found, expected, p, eps)
    if "dv" in answer:
        findings.append(_same_mask(oracle, answer, eps))
    return findings


def judge_means(blocks: Iterable[Block], p: float) -> list[Finding]:
    """Checks that on average dropout changes nothing, in any stretch of rows of any tensor."""
    for block in blocks:
        found, expected = (each.float().flatten(0, 1) for each in (block.found, block.expected))
        energy = expected.square().sum(1)
        # A row that is mostly rounding error says nothing.
        is_clear = energy > _SIGMAS**2 * block.variance.flatten()
        gains = (found * expected).sum(1)[is_clear] / energy[is_clear]
        if block.name == "lse" or len(gains) < _LEAST_ROWS:
            continue
        size = min(_STRETCH, len(gains))
        stretches = torch.cat([gains.unfold(0, size, size), gains[None, -size:]])
        # The second bound is for few keys, where every row of a stretch may come out alike.
        scatter = stretches.std(1).clamp(min=math.sqrt(p / (1 - p)))
        limits = _SIGMAS * scatter / math.sqrt(size) + _MOST_COARSENESS
        used, worst = ((stretches.mean(1) - 1).abs() / limits).max(0)
        if used > 1:
            heads = block.part.kv_heads
            summary = (
                f"with dropout, part of {block.name} is on average {stretches[worst].mean():.3f} "
                f"times the reference, in sequence {block.sequence} and KV heads {heads[0]} to "
                f"{heads[-1]}"
            )
            return [Finding("dropout", "fail", summary, float(used))]
    return []


def _of_the_rate(found: Tensor, expected: Tensor, p: float, eps: float) -> list[Finding]:
    def tested(rate: float, rescaled_for: float) -> list[Finding]:
        error = found * (1 - rescaled_for) / (1 - rate) - expected
        return [_mean(error, expected, rate, eps), _variance(error, rate, eps)]

    def used(findings: list[Finding]) -> float:
        return max(finding.budget_used or 0.0 for finding in findings)

    findings = tested(p, p)
    if used(findings) <= 1:
        return findings
    fits = [(used(tested(rate, to)), rate) for rate in _coarse_rates(p) for to in (p, rate)]
    best, rate = min(fits, default=(math.inf, p))
    return findings if best > 1 else [_coarse(p, rate, used(findings))]


def _mean(error: Tensor, expected: Tensor, p: float, eps: float) -> Finding:
    odds, energy = p / (1 - p), (expected**2).sum(1)
    total = float(energy.sum())
    gain = float((error * expected).sum()) / total
    limit = _tail_bound(odds * total, max(1, odds) * float(energy.max().sqrt())) / total + eps
    return _finding(gain, limit, f"the output is on average {1 + gain:.3f} times the reference")


def _variance(error: Tensor, p: float, eps: float) -> Finding:
    odds, count = p / (1 - p), len(error)
    ratio = float((error**2).sum()) / (odds * count)
    # A row's square scatters like a normal's, or at worst like that of one Bernoulli draw.
    scatter = max(2, 1 / (p * (1 - p)) - 4)
    limit = _tail_bound(scatter * count, max(2, odds, 1 / odds)) / count + 4 * eps**2 / p
    return _finding(ratio - 1, limit, f"the noise is {ratio:.3f} times that of dropout {p:g}")


def _tail_bound(variance: float, largest_term: float) -> float:
    """Returns how far a sum strays as rarely as a normal does 6 sigmas (Bernstein's bound)."""
    return _SIGMAS * math.sqrt(variance) + _SIGMAS**2 / 3 * largest_term


def _same_mask(oracle: Oracle, answer: Mapping[str, Tensor], eps: float) -> Finding:
    """Checks that both passes used one mask. For any one, <dO, O> = <dV, V> in each column."""
    inputs, groups = oracle.inputs, dataclasses.replace(oracle.sample, rows=None)

    def rows(name: str, tensor: Tensor) -> Tensor:
        return as_rows(groups.blocks(inputs, name, tensor))

    forward = rows("out", inputs.grad_out) * rows("out", answer["out"])
    backward = rows("dv", answer["dv"]) * rows("dv", inputs.tensors["v"]).nan_to_num(0)
    gap = float((forward.sum(0) - backward.sum(0)).norm())
    limit = _SIGMAS * max(eps, 1e-5) * float(forward.norm() + backward.norm()) / 2
    return _finding(gap, limit, "the backward drops other weights than the forward did")


def _finding(deviation: float, limit: float, fault: str) -> Finding:
    used = abs(deviation) / max(limit, 1e-30)
    if used <= 1:
        return Finding("dropout", "pass", "dropout is within its statistical limits", used)
    return Finding("dropout", "fail", f"with dropout, {fault}", used)
