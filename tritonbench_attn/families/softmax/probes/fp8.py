"""Descales that differ widely between tensors, sequences and heads."""

from collections.abc import Iterator

import torch

from tritonbench_attn.families.softmax.trials.recipes import Draft, edges, typical
from tritonbench_attn.families.softmax.trials.trial import MANY_FEATURES, Scope, Trial, shape


def uneven(draft: Draft) -> None:
    typical(draft)
    case = draft.case
    turn = torch.arange(case.batch)[:, None] + 2 * torch.arange(case.n_heads_kv)
    size = torch.exp2(turn % 3 - 1.0)[:, :, None, None]
    draft.q /= 3 * size.repeat_interleave(case.group_size, 1)
    draft.k *= 3 * size
    draft.v *= size.flip(0) * 5


def trials(scope: Scope) -> Iterator[Trial]:
    fp8 = ("fp8",)
    yield Trial(shape(batch=3, heads=(4, 2), dim=128), uneven, dtypes=fp8)
    yield Trial(shape(150, 150, batch=2, heads=(2, 2), causal=True), uneven, dtypes=fp8)
    yield Trial(shape(heads=(4, 2), **MANY_FEATURES), uneven, lse=True, dtypes=fp8)
    yield Trial(shape(150, 40, causal=True), edges, dtypes=fp8)
