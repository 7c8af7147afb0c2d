"""A ladder of magnitudes, a late key that dwarfs the rest, and values that fp16 cannot hold."""

from collections.abc import Iterator

from tritonbench_attn.families.softmax.trials.recipes import Draft, Ladder, typical
from tritonbench_attn.families.softmax.trials.trial import Scope, Trial, shape

_LEVELS = (8.0, 16.0, 64.0, 128.0, 1024.0, 2.0**14, 2.0**17)


def beyond_fp16(draft: Draft) -> None:
    typical(draft)
    draft.q *= 2.0**17
    draft.k *= 2.0**-17
    draft.v *= 2.0**17
    draft.grad_out *= 2.0**-30


def sharp(draft: Draft) -> None:
    draft.spread_logits(4.0)


def trials(scope: Scope) -> Iterator[Trial]:
    yield Trial(shape(100, 100, causal=True), Ladder(_LEVELS), lse=True)
    yield Trial(shape(40, 600, heads=(1, 1)), Ladder(_LEVELS, rest=1 / 8, late=True))
    yield Trial(shape(batch=2), sharp, turn=1)
    yield Trial(shape(batch=2), beyond_fp16, dtypes=("bf16",))
