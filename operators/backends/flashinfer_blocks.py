"""FlashInfer's block-sparse wrapper. Planning is part of the untimed set-up."""

from collections.abc import Iterator

import torch
from torch import Tensor

from tritonbench_attn import Case, register_backend

from .batches import Call
from .flashinfer import LIBRARY, record, unavailable, why_not_the_dtype, workspace


def _why_not(case: Case, device: torch.device) -> Iterator[str]:
    yield from why_not_the_dtype(case, device)
    if not case.block_size:
        return
    if case.group_size > 1 and case.block_sharing is None:
        yield "the heads of a group share one table: use --block-sharing group or all"
    if case.causal and case.seq_len > 1:
        offset, *others = {keys - queries for queries, keys in case.lengths}
        if others or offset < 0 or offset % case.block_size:
            yield (
                "a causal mask must follow the corners of the blocks: give every sequence "
                "as many keys as queries, or the same multiple of --block-size more"
            )


@register_backend(
    needs=["block_mask"],
    fwd_only=True,
    dtypes=["bf16", "fp16"],
    head_dims=[64, 128, 256],
    contiguous=True,
    prepares=True,
    unavailable=unavailable,
    why_not=_why_not,
)
def flashinfer_blocks(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    block_mask: Tensor,
    block_size: int,
    causal: bool = False,
    scale: float | None = None,
    softcap: float | None = None,
    kv_lens: Tensor | None = None,
) -> Call:
    """FlashInfer's VariableBlockSparseAttentionWrapper, with the batch folded into the heads."""
    (batch, heads, queries, d_head), (_, heads_kv, capacity, _) = q.shape, k.shape
    if kv_lens is None:
        kv_lens = torch.full((batch,), capacity, device=k.device)
    table = _for_each_group(block_mask, heads_kv)
    causal = causal and queries > 1
    if causal:
        table = _up_to_the_diagonal(table, block_size, kv_lens - queries)

    lengths = kv_lens.repeat_interleave(heads_kv)[:, None]
    heights = _block_lengths(torch.full_like(lengths, queries), block_size, table.shape[2])
    widths = _block_lengths(lengths, block_size, table.shape[3])
    # A head's widths must add up to its slots, so the unused ones form a last, dropped block.
    widths = torch.cat([widths, capacity - lengths], 1)
    table = torch.nn.functional.pad(table, (0, 1), value=False)

    wrapper = LIBRARY.load().VariableBlockSparseAttentionWrapper(workspace(q.device))
    wrapper.plan(
        table.flatten(0, 1),
        heights.int(),
        widths.int(),
        batch * heads,
        batch * heads_kv,
        d_head,
        causal=causal,
        logits_soft_cap=softcap,
        sm_scale=scale,
        q_data_type=q.dtype,
    )
    record(wrapper)
    return lambda *qkv: wrapper.run(*(x.flatten(0, 1) for x in qkv)).unflatten(0, (batch, heads))


def _for_each_group(block_mask: Tensor, heads_kv: int) -> Tensor:
    groups: Tensor = block_mask.unflatten(1, (heads_kv, -1))
    if not (groups == groups[:, :, :1]).all():
        raise NotImplementedError("the heads of a group must share one table")
    return groups[:, :, 0]


def _up_to_the_diagonal(table: Tensor, size: int, offsets: Tensor) -> Tensor:
    """Drops the blocks that a causal mask hides.

    The library lays its causal mask over the keys that a row keeps, as if they had no gaps. That
    is our mask only if they end with the queries' own keys.
    """
    rows, columns = (torch.arange(n, device=table.device) for n in table.shape[2:])
    own = rows[:, None] + offsets[:, None, None, None] // size
    if (offsets % size).any() or not (table & (columns == own)).any(3).all():
        raise NotImplementedError("under a causal mask, every row must keep its diagonal block")
    return table & (columns <= own)


def _block_lengths(totals: Tensor, size: int, count: int) -> Tensor:
    """Splits each of `totals`, which is [N, 1], into `count` blocks. The last may be short."""
    return (totals - size * torch.arange(count, device=totals.device)).clamp(0, size)
