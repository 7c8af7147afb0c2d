"""Thin cases that are long one way, and two squares, with the features that use positions."""

from collections.abc import Iterator
from typing import Any

from tritonbench_attn.families.softmax.trials.flex_functions import source
from tritonbench_attn.families.softmax.trials.recipes import Draft, edges, edges_and_middle, typical
from tritonbench_attn.families.softmax.trials.trial import Scope, Trial, packed, shape

_PAST_15_BITS, _PAST_16_BITS = 40009, 65601
# What a kernel indexes or computes by position, each under the name of its feature.
_BY_ROW_AND_KEY: list[tuple[str, dict[str, Any]]] = [
    ("bias", {"bias": "full"}),
    ("mask", {"mask_mod": source("stripes")}),
]
_BY_KEY: list[tuple[str, dict[str, Any]]] = [
    ("bias", {"bias": "relative"}),
    ("score_mod", {"score_mod": source("bend")}),
    ("alibi", {"alibi": True, "window": (40000, 0)}),
    ("chunk_size", {"chunk_size": 40000}),
    ("top_k", {"top_k": 64}),
    ("page_size", {"page_size": 1, "kv_lens": (_PAST_16_BITS,)}),
    ("kv_dtype", {"kv_dtype": "fp8", "page_size": 16, "kv_lens": (_PAST_16_BITS,)}),
]


def few_gradients(draft: Draft) -> None:
    """Gives only the first and last rows a gradient, so their share of dK and dV stands out."""
    typical(draft)
    draft.grad_out[:, :, 32:-256] = 0


def trials(scope: Scope) -> Iterator[Trial]:
    thin: dict[str, Any] = {"heads": (1, 1), "dim": 32, "causal": True}
    yield Trial(shape(4, _PAST_16_BITS, kv_lens=(65599,), **thin), edges, turn=0)
    yield Trial(shape(20, _PAST_15_BITS, **thin), edges_and_middle, backward=False, turn=1)
    yield Trial(shape(33001, 20, **thin | {"causal": False}), few_gradients, turn=1)
    yield Trial(shape(1100, 1100, heads=(1, 1), causal=True), edges, turn=0)
    yield Trial(shape(20, 4300, heads=(1, 1), causal=True, window=(2500, 0)), edges)
    if scope.is_full:
        yield Trial(shape(4200, 4200, heads=(1, 1), causal=True), edges, turn=0)
        yield Trial(shape(4, 262200, **thin), edges, turn=0)
        yield Trial(shape(_PAST_16_BITS, 20, **thin | {"causal": False}), few_gradients, turn=1)
    # A path that long sequences take must serve every head and every sequence.
    several: dict[str, Any] = {"batch": 3, "heads": (3, 3), "dim": 32}
    yield Trial(shape(2100, 20, **several), few_gradients, turn=0)
    yield Trial(shape(4, 4300, **several), turn=1)
    yield Trial(shape(2100, 2100, heads=(3, 3), dim=32, causal=True), backward=False, turn=1)
    yield from _each_tensor_past_16_bits()


def _each_tensor_past_16_bits() -> Iterator[Trial]:
    """Crosses all that goes by position with a decode and a prefill, which may be two kernels."""
    thin: dict[str, Any] = {"heads": (1, 1), "dim": 16}
    for turn, queries in enumerate((1, 17)):
        options: dict[str, Any] = {"turn": turn, "backward": False, "lse": True}
        for about, fields in (*_BY_ROW_AND_KEY, *_BY_KEY):
            case = shape(queries, _PAST_16_BITS, causal=True, **thin, **fields)
            values = typical if about == "alibi" else edges_and_middle  # its slopes stay steep
            yield Trial(case, values, about=(about,), **options)
        # The second sequence starts past the limit.
        case = packed((queries, _PAST_16_BITS), (queries, 70), causal=True, **thin)
        yield Trial(case, edges_and_middle, about=("q_lens",), **options)
    for about, fields in _BY_ROW_AND_KEY:
        yield Trial(
            shape(_PAST_16_BITS, 17, **thin, **fields), about=(about,), backward=False, turn=0
        )
