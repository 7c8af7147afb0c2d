"""Eager attention, with every step stored in the dtype: the default baseline."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from tritonbench_attn import register_backend

from .batches import Batch, Call, in_batches
from .grids import Grid, Window, expanded_blocks, sparse_masks


@register_backend(
    dtypes=["bf16", "fp16", "fp32", "fp8"],
    kv_dtypes=["fp8", "int8"],
    unequal_head_dims=True,
    prepares=True,
)
def aten(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: Window | None = None,
    chunk_size: int | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    kv_lens: Tensor | None = None,
    bias: Tensor | None = None,
    relative_bias: Tensor | None = None,
    mask: Tensor | None = None,
    key_indices: Tensor | None = None,
    tree_mask: Tensor | None = None,
    block_mask: Tensor | None = None,
    block_size: int | None = None,
    score_mod: Callable[..., Tensor] | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    page_table: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    dropout_p: float = 0.0,
    return_lse: bool = False,
) -> Call:
    """Eager PyTorch: matmul, softmax, matmul."""
    factor = q.shape[-1] ** -0.5 if scale is None else scale
    dtype = q.dtype if q_descale is None else torch.bfloat16

    def prepare(batch: Batch, *_: Tensor) -> Call:
        grid = Grid(
            batch, q.device, causal, window, mask, alibi_slopes, bias, relative_bias, chunk_size
        )
        hidden, biases = grid.hidden(), grid.biases(dtype)
        masks = list(sparse_masks(batch, key_indices, tree_mask, cu_seqlens_q))
        if block_mask is not None and block_size:
            masks.append(expanded_blocks(batch, block_mask, block_size))
        for kept in masks:
            hidden = ~kept if hidden is None else hidden | ~kept
        modify = _over_scores(score_mod, grid, q.shape[1]) if score_mod else None
        may_see_nothing = batch.queries > batch.keys or any(
            feature is not None for feature in (mask, bias, score_mod, key_indices, block_mask)
        )

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor | tuple[Tensor, Tensor]:
            q, k, v = (
                x if descale is None else _dequantized(x, descale[batch.sequences], dtype)
                for x, descale in ((q, q_descale), (k, k_descale), (v, v_descale))
            )
            logits = _grouped_matmul(q, k.mT) * factor
            if softcap:
                logits = softcap * torch.tanh(logits / softcap)
            if modify:
                logits = modify(logits)
            for term in biases:
                logits = logits + term()
            if hidden is not None:
                logits = logits.masked_fill(hidden, -math.inf)
            if sinks is not None:  # they are float32, and so this softmax is too
                logits = torch.cat([logits, sinks[:, None, None].expand(*logits.shape[:3], 1)], -1)
            weights = _guarded_softmax(logits) if may_see_nothing else logits.softmax(-1)
            if sinks is not None:
                weights = weights[..., :-1].to(dtype)
            if dropout_p:
                weights = torch.dropout(weights, dropout_p, train=True)
            out = _grouped_matmul(weights, v)
            return (out, _log_sum_exp(logits.float())) if return_lse else out

        return attend

    return in_batches(prepare, q, k, v, kv_lens, cu_seqlens_q, cu_seqlens_k, page_table)


def _grouped_matmul(by_head: Tensor, by_kv_head: Tensor) -> Tensor:
    """Stacks the rows of the heads that share a KV head, so that k and v are never repeated."""
    batch, heads, rows, width = by_head.shape
    kv_heads = by_kv_head.shape[1]
    if heads == kv_heads:
        return by_head @ by_kv_head
    product = by_head.reshape(batch, kv_heads, heads // kv_heads * rows, width) @ by_kv_head
    return product.view(batch, heads, rows, product.shape[-1])


def _guarded_softmax(logits: Tensor) -> Tensor:
    """Zeros and zero gradients, rather than NaN, for a row that sees no key."""
    empty = logits.isneginf().all(-1, keepdim=True)
    return logits.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0)


def _log_sum_exp(logits: Tensor) -> Tensor:
    """With zero gradients, rather than NaN, for a row that sees no key."""
    empty = logits.isneginf().all(-1)
    return logits.masked_fill(empty[..., None], 0).logsumexp(-1).masked_fill(empty, -math.inf)


def _dequantized(x: Tensor, descale: Tensor, dtype: torch.dtype) -> Tensor:
    by_head = descale.repeat_interleave(x.shape[1] // descale.shape[1], 1)
    return (x.float() * by_head[:, :, None, None]).to(dtype)


def _over_scores(
    score_mod: Callable[..., Tensor], grid: Grid, heads: int
) -> Callable[[Tensor], Tensor] | None:
    """A flex_attention `score_mod`, which takes scalars, as a function of [B, H, Sq, Sk]."""
    batch = grid.batch
    if not batch.queries or not batch.keys:
        return None
    for axis in (3, 2, 1, 0):
        score_mod = torch.vmap(score_mod, (0, *(0 if n == axis else None for n in range(4))))
    indices = [
        torch.arange(batch.sequences.start, batch.sequences.stop, device=grid.device),
        *(torch.arange(n, device=grid.device) for n in (heads, batch.queries, batch.keys)),
    ]
    # The copy lets a function edit its score in place without spoiling what autograd saved.
    return lambda scores: score_mod(scores.clone(), *indices).to(scores.dtype)
