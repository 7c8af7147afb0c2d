"""Masks that causal and window cannot express, and score functions."""

from collections.abc import Iterator

from tritonbench_attn.families.softmax.trials.flex_functions import source
from tritonbench_attn.families.softmax.trials.recipes import edges
from tritonbench_attn.families.softmax.trials.trial import Scope, Trial, shape


def trials(scope: Scope) -> Iterator[Trial]:
    mask, score = ("mask",), ("score_mod",)
    yield Trial(shape(100, 150, prefix_len=65), edges, about=mask, turn=0)
    documents = (1, 63, 0, 129, 7)
    yield Trial(shape(200, 200, doc_lens=documents, causal=True), edges, about=mask, turn=1)
    striped = shape(batch=2, heads=(4, 2), mask_mod=source("stripes"))
    yield Trial(striped, about=mask)
    bent = shape(batch=2, heads=(4, 2), score_mod=source("bend"))
    yield Trial(bent, about=score)
