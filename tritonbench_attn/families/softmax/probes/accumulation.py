"""Long sums whose terms all point one way, so that rounding errors add up rather than cancel."""

from collections.abc import Iterator

import torch
from torch import Tensor

from tritonbench_attn.families.softmax.trials.recipes import Draft, tied
from tritonbench_attn.families.softmax.trials.trial import Scope, Trial, shape

_KINDS = 4


def coherent(draft: Draft) -> None:
    """Puts nearly even weights on a V with a mean. K follows V's noise, so dQ is such a sum too."""
    draft.spread_logits(0.25)
    width = min(draft.case.d_head, draft.case.d_head_v)
    draft.k[..., :width] = draft.v[..., :width]
    draft.v = draft.v / 4 + _means(draft, draft.v)
    draft.grad_out = draft.grad_out / 4 + _means(draft, draft.grad_out)
    # Keys of four kinds take turns. Each head and row has its own liking for them.
    kind = torch.arange(draft.case.seq_len_kv) % _KINDS
    draft.k[..., :_KINDS] = (kind[:, None] == torch.arange(_KINDS))[:, : draft.case.d_head]
    likings = draft.normal(*draft.q[..., :_KINDS].shape)
    draft.q[..., :_KINDS] = likings / (2 * (draft.case.softmax_scale or 1))
    draft.v += draft.normal(_KINDS, draft.case.d_head_v)[kind] / 3


def periodic(draft: Draft) -> None:
    """Has every tile add the same to a sum, so a weak accumulator rounds the same way each time."""
    key = torch.arange(draft.case.seq_len_kv) % 16
    draft.spread_logits(0.5)
    draft.k, draft.v = draft.k[:, :, key], draft.v[:, :, key]


def coherent_rows(draft: Draft) -> None:
    """Does what `coherent` does for dK and dV, which are sums over rows."""
    draft.q = draft.q / 4 + _means(draft, draft.q)
    draft.spread_logits(0.25)
    draft.grad_out = (draft.grad_out / 4 + _means(draft, draft.grad_out)) / 64  # fp16 must hold dV


def rising(draft: Draft) -> None:
    """Makes logits climb to 0 along the keys, at each row's own pace, over a V that drifts."""
    along = draft.key_shares()
    tied(draft, draft.by_row(0.5, 2, 4, 8, 16, 48, 160), lambda _: along - 1)
    draft.v = draft.v / 4 + (2 * along[..., None] - 1) * _means(draft, draft.v)


def _means(draft: Draft, like: Tensor) -> Tensor:
    size = (*like.shape[:2], 1, like.shape[3])
    return draft.normal(*size).sign() * (1 + draft.uniform(*size))


def trials(scope: Scope) -> Iterator[Trial]:
    # The lengths allow a gradient a dozen or so additions in the dtype, as in SDPA's CPU kernel.
    yield Trial(shape(8, 16400, heads=(1, 1), dim=32), coherent)
    yield Trial(shape(4100, 8, heads=(1, 1), dim=32), coherent_rows)
    yield Trial(shape(16, 6150, heads=(1, 1), dim=32), periodic)
    yield Trial(shape(batch=2), coherent)
    yield Trial(shape(14, 2100, heads=(1, 1)), rising)
    # Hopper's fp8 tensor cores keep 13 bits, so a kernel has to move its sums out of them.
    yield Trial(shape(8, 16400, heads=(1, 1)), coherent, dtypes=("fp8",))
    yield Trial(shape(16, 6150, heads=(1, 1)), periodic, dtypes=("fp8",))
