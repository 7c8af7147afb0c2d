"""Rows and sequences that see no key, in first, middle and last place, and for every reason."""

import math
from collections.abc import Iterator

from tritonbench_attn.families.softmax.trials.flex_functions import source
from tritonbench_attn.families.softmax.trials.recipes import Draft, typical
from tritonbench_attn.families.softmax.trials.trial import MANY_FEATURES, Scope, Trial, shape


def masking_bias(draft: Draft) -> None:
    """Hides whole rows, and the first keys of the others, with a bias of minus infinity."""
    typical(draft)
    draft.bias[..., : draft.case.seq_len_kv * 7 // 8] = -math.inf
    if draft.case.bias == "full":
        draft.bias[:, :, ::13] = -math.inf


def trials(scope: Scope) -> Iterator[Trial]:
    lens = (0, 150, 0, 17, 0)
    yield Trial(shape(330, 40, heads=(1, 1), causal=True), about=("causal",), lse=True)
    yield Trial(shape(150, 40, window=(9, 4)), about=("window",), turn=0)
    yield Trial(shape(20, 150, kv_lens=lens), about=("kv_lens",), lse=True)
    yield Trial(shape(20, 150, **MANY_FEATURES | {"kv_lens": lens}), lse=True, turn=1)
    # A split-K kernel gets splits that lie wholly past the length, or wholly before the window.
    cache = shape(2, 1100, kv_lens=(3, 1100, 600), causal=True, window=(40, 0))
    yield Trial(cache, lse=True, turn=0)
    yield Trial(shape(batch=2, mask_mod=source("holes")), about=("mask",), lse=True, turn=1)
    yield Trial(shape(batch=2, bias="full"), masking_bias, about=("bias",), turn=0)
