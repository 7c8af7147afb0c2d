"""Logits below the constants that kernels use in place of minus infinity."""

import dataclasses
from collections.abc import Iterator

import torch
from torch import Tensor

from tritonbench_attn.families.softmax.accuracy.noise import FP32_EPS
from tritonbench_attn.families.softmax.accuracy.oracle import Oracle
from tritonbench_attn.families.softmax.accuracy.sample import as_rows
from tritonbench_attn.families.softmax.attempt import Attempt
from tritonbench_attn.families.softmax.trials.recipes import LEVEL_KEY, Draft, Ladder, tied
from tritonbench_attn.families.softmax.trials.trial import Scope, Trial, shape
from tritonbench_attn.verify.attempt import Evidence, NotApplicable, Observation
from tritonbench_attn.verify.finding import Extent, Finding

_DEEP = Ladder((-(2.0**12), -(2.0**14), -(2.0**16), -(2.0**17)))
_DEEPEST = (-(2.0**19), -(2.0**21), -(2.0**22), -3 * 2.0**21, -(2.0**23))


def by_stretch(draft: Draft) -> None:
    """Makes tied logits, and a V in which each channel marks one stretch of the keys."""
    tied(draft, torch.zeros(()), lambda _: 1)
    channel = (draft.key_shares()[..., None] * draft.case.d_head_v).ceil() - 1
    draft.v = (channel == torch.arange(draft.case.d_head_v)) * (1 + draft.uniform(*draft.v.shape))


def lowered(attempt: Attempt) -> Evidence:
    """Lowers all of a row's logits alike. Softmax ignores that, so the reference is unchanged."""
    if attempt.case.v_from_k:
        raise NotApplicable("it needs a v of its own")
    inputs = attempt.copy()
    q = inputs.tensors["q"]
    levels = torch.tensor(_DEEPEST, device=q.device).repeat(q.shape[2])[: q.shape[2]]
    q[..., 0] = levels / (attempt.case.softmax_scale * LEVEL_KEY)
    attempt.activity = f"with all of a row's logits equal, down to {min(_DEEPEST):.0f}"
    answer = attempt.bind(inputs).run(backward=False)
    yield Observation(answer, attempt.inputs, judge=lambda: _judge(attempt, answer["out"], levels))


def _judge(attempt: Attempt, out: Tensor, levels: Tensor) -> tuple[list[Finding], Extent]:
    """Judges the output, allowing for a split-K kernel, which weighs each part by its fp32 lse.

    Each lse is off by up to an eps of its size, so each weight is by a known factor. V is never
    negative, so that factor bounds every element. Lost keys and masked keys that leak lie
    outside.
    """
    inputs = attempt.inputs
    oracle = Oracle(inputs, backward=False)
    (finding,) = oracle.judge({"out": out}, attempt.backend.lossy)
    by_row = levels.abs()[:, None].expand(*out.shape[:3], 1)
    found, size = (as_rows(oracle.sample.blocks(inputs, "out", t)) for t in (out, by_row))
    factor = (2 * FP32_EPS * size + 4 * torch.finfo(out.dtype).eps).exp()
    expected = oracle.expected["out"]
    is_within_factor = ((expected / factor <= found) & (found <= expected * factor)).all()
    if finding.verdict == "fail" and is_within_factor:
        summary = "out is off by no more than the rounding of an fp32 log-sum-exp can make it"
        finding = dataclasses.replace(
            finding, verdict="imprecise", summary=summary, eager_budget_used=None
        )
    return [finding], oracle.checked


def trials(scope: Scope) -> Iterator[Trial]:
    # A scale of 1 lets fp16 reach below -5e4. The window hides whole first tiles from late rows.
    plain = shape(batch=2, scale=1.0)
    windowed = shape(100, 400, heads=(1, 1), scale=1.0, causal=True, window=(37, 0))
    yield Trial(plain, _DEEP)
    yield Trial(windowed, _DEEP)
    yield Trial(shape(kv_lens=(150, 67)), _DEEP, about=("kv_lens",), turn=0)
    for case in (plain, windowed):
        yield Trial(case, by_stretch, lowered, backward=False, dtypes=("bf16",))
