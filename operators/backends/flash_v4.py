"""flash-attn 4, written in the CuTe DSL."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tritonbench_attn import Case, register_backend

from .batches import Call, over_packed
from .flash_v4_blocks import Blocks, why_no_block_backward, why_no_blocks
from .grids import Window, band
from .library import Library, architecture
from .pages import Pages, padded
from .wrappers import MAX_HEAD_DIM, entry_point, without_backward

LIBRARY = Library(
    "flash-attn 4",
    module="flash_attn.cute",
    provides="flash_attn_func",
    install="pip install --pre flash-attn-4",
    distribution="flash-attn-4",  # flash-attn 2 holds an early draft of this module
)
LATENT_DIMS = ((576, 512), (512, 512))  # wider than the rest, and have kernels of their own
INDEX_MULTIPLE = 128


def _family(device: torch.device) -> int:
    return (architecture(device) or 90) // 10


def _why_not(case: Case, device: torch.device) -> Iterator[str]:
    family, dims = _family(device), (case.d_head, case.d_head_v)
    if max(dims) > MAX_HEAD_DIM or case.top_k:
        yield from _why_not_latent(case, family)
        return
    if case.block_size:
        yield from why_no_blocks(case, family)
    if family in (10, 11) and max(dims) > 128 and dims not in ((192, 128), (256, 256)):
        yield "on this GPU, head dims are at most 128, or (192, 128) or (256, 256)"
    if family in (9, 10, 11) and case.page_size and any(dim % 16 for dim in dims):
        yield "on this GPU, pages need head dims that are multiples of 16"


def _why_not_latent(case: Case, family: int) -> Iterator[str]:
    if case.block_size:
        yield "a block mask needs head dims of at most 256, and no top-k"
        return
    if not (case.v_from_k and (case.d_head, case.d_head_v) in LATENT_DIMS):
        yield "top-k and head dims over 256 need --v-from-k, at 576/512 or 512/512"
        return
    if family not in (10, 11):
        yield "its latent kernels need sm_100 to sm_110"
    if case.softcap or (case.window and not case.top_k):
        yield "its latent kernels take no softcap or window"
    if case.group_size > 128 or (case.n_heads_kv > 1 and 128 % case.group_size):
        yield f"its latent kernels take no groups of {case.group_size} heads"
    if case.top_k and (case.n_heads_kv > 1 or case.packed_kv):
        yield "top-k needs one KV head, and keys that are not packed"


def _why_no_backward(q: Tensor, v: Tensor, *, sinks: bool, deterministic: bool) -> Iterator[str]:
    family, d_head, d_head_v = _family(q.device), q.shape[3], v.shape[3]
    if d_head > MAX_HEAD_DIM:
        yield "its latent kernels, in this adapter"
    if family == 9 and d_head != d_head_v:
        if q.shape[2] != v.shape[2]:
            yield "grouped heads with unequal head dims"
        elif not d_head_v < d_head <= 192:  # it picks its tiles by q's head dim alone
            yield f"head dims ({d_head}, {d_head_v})"
    if family == 12 and sinks:
        yield "sinks"
    if family == 12 and deterministic:
        yield "deterministic mode"
    if family == 12 and max(d_head, d_head_v) > 128 and (d_head, d_head_v) != (192, 128):
        yield f"head dims ({d_head}, {d_head_v})"  # its one tile would overflow shared memory


_SHARED: dict[str, Any] = {
    "layout": "bshd",
    "dtypes": ["bf16", "fp16"],
    "head_dims": [*range(8, 257, 8), 512, 576],
    "unequal_head_dims": True,
    "prepares": True,
    "unavailable": LIBRARY.unavailable,
    "why_not": _why_not,
}


@register_backend(fwd_only=lambda device: _family(device) < 9, **_SHARED)
def flash_v4(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    key_indices: Tensor | None = None,
    block_mask: Tensor | None = None,
    block_size: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    deterministic: bool = False,
) -> Call:
    """flash-attn 4's flash_attn_func; for packed sequences, its flash_attn_varlen_func."""
    options = _options(causal, scale, window, softcap, sinks) | {"deterministic": deterministic}
    limits = list(_why_no_backward(q, v, sinks=sinks is not None, deterministic=deterministic))
    if block_mask is not None:
        assert block_size and key_indices is None and cu_seqlens_q is None
        family, queries, keys, d_head = _family(q.device), q.shape[1], k.shape[1], q.shape[3]
        blocks = Blocks(block_mask, block_size, band(causal, window, queries, keys), queries, keys)
        options["block_sparse_tensors"] = blocks.for_forward(family, d_head)
        # Without lists of its own, the backward would silently be that of dense attention.
        options["block_sparse_tensors_bwd"] = blocks.for_backward(family, d_head)
        limits += why_no_block_backward(family, block_size, d_head, deterministic=deterministic)
    attend: Call = functools.partial(entry_point(LIBRARY, "flash_attn_func", q), **options)
    if key_indices is not None:
        attend = _sparse(q, Pages.of(q, k, None), key_indices, causal, scale, window, sinks)
    elif cu_seqlens_q is not None:
        attend = over_packed(
            entry_point(LIBRARY, "flash_attn_varlen_func", q),
            cu_seqlens_q=cu_seqlens_q,
            cu_seqlens_k=cu_seqlens_k,
            max_seqlen_q=max_seqlen_q,
            max_seqlen_k=max_seqlen_k,
            **options,
        )
    if limits:
        return without_backward(attend, f"on this GPU, no backward for {' or '.join(limits)}")
    return attend


@register_backend(needs=["kv_lens"], fwd_only=True, **_SHARED)
def flash_v4_kvcache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    kv_lens: Tensor,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    max_seqlen_q: int | None = None,
    causal: bool = False,
    scale: float | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    key_indices: Tensor | None = None,
    block_mask: Tensor | None = None,
    block_size: int | None = None,
) -> Call:
    """flash-attn 4's flash_attn_varlen_func, over a KV cache."""
    options = _options(causal, scale, window, softcap, sinks)
    if block_mask is not None:
        assert block_size and key_indices is None and cu_seqlens_q is None and page_table is None
        queries, keys = q.shape[1], k.shape[1]
        sides = band(causal, window, queries, keys)
        blocks = Blocks(block_mask, block_size, sides, queries, keys, kv_lens)
        options["block_sparse_tensors"] = blocks.for_forward(_family(q.device), q.shape[3])
    if key_indices is not None:
        pages = Pages.of(q, k, kv_lens, page_table, cu_seqlens_q)
        return _sparse(q, pages, key_indices, causal, scale, window, sinks)
    attend = functools.partial(
        entry_point(LIBRARY, "flash_attn_varlen_func", q),
        seqused_k=kv_lens,
        page_table=page_table,
        cu_seqlens_q=cu_seqlens_q,
        max_seqlen_q=max_seqlen_q,
        max_seqlen_k=max(1, int(kv_lens.max())),  # or it splits for the cache's capacity
        num_splits=0,  # its own heuristic; the default never splits
        **options,
    )
    return attend if cu_seqlens_q is None else over_packed(attend, has_cache=True)


def _sparse(
    q: Tensor,
    pages: Pages,
    key_indices: Tensor,
    causal: bool,
    scale: float | None,
    window: Window | None,
    sinks: Tensor | None,
) -> Call:
    """Its indices take no page table, so the whole pool is passed as one sequence."""
    slots = pages.slots(pages.visible_keys(causal, window, key_indices=key_indices))
    attend = functools.partial(
        entry_point(LIBRARY, "flash_attn_func", q),
        gather_kv_indices=padded(slots, INDEX_MULTIPLE).unsqueeze(0),
        softmax_scale=scale,
        learnable_sink=sinks,
    )

    def call(q: Tensor, k: Tensor, v: Tensor) -> Any:
        out, _ = attend(*(x.flatten(0, 1).unsqueeze(0) for x in (q, k, v)))
        return out.view(*q.shape[:3], -1)

    return call


def _options(
    causal: bool,
    scale: float | None,
    window: Window | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> dict[str, Any]:
    return {
        "causal": causal,
        "softmax_scale": scale,
        "window_size": tuple(None if side < 0 else side for side in window or (-1, -1)),
        "softcap": softcap or 0.0,
        "learnable_sink": sinks,
    }
