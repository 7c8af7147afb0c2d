"""Gradients that are easy to forget: a softcap's slope, and those of sinks and biases."""

from collections.abc import Iterator

import torch

from tritonbench_attn.families.softmax.trials.recipes import Draft, tied, typical
from tritonbench_attn.families.softmax.trials.trial import Scope, Trial, shape


def around_the_cap(draft: Draft) -> None:
    """Puts rows' logits well inside the cap, near it and past it. A few keys carry them."""
    cap = draft.case.softcap or 1.0
    levels = draft.by_row(0.25, 1, -1, 2) * cap
    tied(draft, levels, lambda _: torch.where(draft.uniform(*draft.k.shape[:3]) > 0.5, 1, 7 / 8))


def far_past_the_cap(draft: Draft) -> None:
    """Makes logits so large that a tanh which is built from exp overflows."""
    levels = draft.by_row(0.5, 1, 8, 100)
    draft.spread_logits((draft.case.softcap or 1.0) * levels)
    # Rounding Q leaves little of the largest rows' gradients, so they must not drown out the rest.
    draft.grad_out /= levels.clamp(min=1)


def extreme_sinks(draft: Draft) -> None:
    typical(draft)
    draft.sinks[1::4], draft.sinks[2::4], draft.sinks[3::4] = 120, -120, 0


def trials(scope: Scope) -> Iterator[Trial]:
    yield Trial(shape(batch=2, softcap=50.0), around_the_cap, about=("softcap",))
    yield Trial(shape(batch=2, softcap=2.0), far_past_the_cap, about=("softcap",))
    yield Trial(shape(150, 70, batch=3, causal=True, sinks=True), about=("sinks",))
    yield Trial(shape(heads=(4, 2), sinks=True), extreme_sinks, about=("sinks",), turn=0)
    for turn, bias in enumerate(("full", "head", "relative")):
        case = shape(70, 150, batch=2, heads=(4, 2), causal=True, softcap=3.0, bias=bias)
        yield Trial(case, about=("bias",), turn=turn)
