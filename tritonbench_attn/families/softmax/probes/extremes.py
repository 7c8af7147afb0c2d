"""Each feature at the ends of its range, as its declaration gives them."""

from collections.abc import Iterator

from tritonbench_attn.families.softmax.case import FEATURES
from tritonbench_attn.families.softmax.trials.recipes import Draft, typical
from tritonbench_attn.families.softmax.trials.trial import Scope, Trial, shape


def up_to_the_cap(draft: Draft) -> None:
    """Makes logits large enough for a wide softcap to change them."""
    typical(draft)
    if cap := draft.case.softcap:
        draft.q *= min(max(1, cap / 6), 8)


def trials(scope: Scope) -> Iterator[Trial]:
    for name, declared in FEATURES.items():
        for turn, value in enumerate(declared.extremes):
            # Both have a last tile that is partly padding. The first has whole tiles too.
            prefill = shape(heads=(1, 1), causal=name != "window", **{name: value})
            decode = shape(1, 150, kv_lens=(150, 41), **{name: value})
            yield Trial(prefill, up_to_the_cap, about=(name,), turn=turn, lse=True)
            yield Trial(decode, up_to_the_cap, about=(name,), turn=turn + 1, backward=False)
