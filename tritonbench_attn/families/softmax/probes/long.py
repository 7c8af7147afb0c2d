"""Thin cases that are long one way, and two squares, with the features that use positions."""

from collections.abc import Iterator
from typing import Any

from tritonbench_attn.families.softmax.trials.recipes import Draft, edges, typical
from tritonbench_attn.families.softmax.trials.trial import Scope, Trial, shape


def few_gradients(draft: Draft) -> None:
    """Gives only the first and last rows a gradient, so their share of dK and dV stands out."""
    typical(draft)
    draft.grad_out[:, :, 32:-256] = 0


def trials(scope: Scope) -> Iterator[Trial]:
    thin: dict[str, Any] = {"heads": (1, 1), "dim": 32, "causal": True}
    yield Trial(shape(4, 65601, kv_lens=(65599,), **thin), edges, turn=0)
    yield Trial(shape(4, 65601, window=(40000, 0), alibi=True, **thin), backward=False, turn=1)
    yield Trial(shape(33001, 20, **thin | {"causal": False}), few_gradients, turn=1)
    yield Trial(shape(1100, 1100, heads=(1, 1), causal=True), edges, turn=0)
    yield Trial(shape(20, 4300, heads=(1, 1), causal=True, window=(2500, 0)), edges)
    if scope.is_full:
        yield Trial(shape(4200, 4200, heads=(1, 1), causal=True), edges, turn=0)
        yield Trial(shape(4, 262200, **thin), edges, turn=0)
    # A path that long sequences take must serve every head and every sequence.
    several: dict[str, Any] = {"batch": 3, "heads": (3, 3), "dim": 32}
    yield Trial(shape(2100, 20, **several), few_gradients, turn=0)
    yield Trial(shape(4, 4300, **several), turn=1)
    yield Trial(shape(2100, 2100, heads=(3, 3), dim=32, causal=True), backward=False, turn=1)
