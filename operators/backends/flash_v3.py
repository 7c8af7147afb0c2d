"""flash-attn 3: its dense, packed and KV-cache entry points, each also in fp8 and latent."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tritonbench_attn import Case, register_backend

from .batches import Call, over_packed
from .grids import Window
from .library import Library, architecture
from .wrappers import MAX_HEAD_DIM, entry_point, require_unit_stride, without_backward

LIBRARY = Library(
    "flash-attn 3",
    module="flash_attn_interface",
    provides="flash_attn_func",
    install="pip install --no-build-isolation ./hopper, in flash-attention's source",
    architectures=range(80, 91),
)
LATENT_DIMS = ((576, 512), (320, 256), (288, 256))  # wider than the rest, and are passed as `qv`


def _why_not(case: Case, device: torch.device) -> Iterator[str]:
    qk, v = case.d_head, case.d_head_v
    if qk > MAX_HEAD_DIM:
        if not (case.v_from_k and (qk, v) in LATENT_DIMS and case.dtype != "fp8"):
            yield "head dims over 256 need --v-from-k in 16 bits, at 576/512, 320/256 or 288/256"
    elif qk != v and not ((qk <= 64 and v <= 512) or (128 < qk <= 192 and 96 < v <= 128)):
        yield f"no head dims {qk} and {v} together"
    if case.dtype == "fp8" and (qk % 16 or v % 16 or v > 256):
        yield "in fp8, head dims are multiples of 16 up to 256"
    if (case.dtype == "fp8" or qk != v) and architecture(device) not in (90, None):
        yield "fp8 and unequal head dims need sm_90"


_SHARED: dict[str, Any] = {
    "layout": "bshd",
    "dtypes": ["bf16", "fp16", "fp8"],
    "head_dims": range(8, 577, 8),
    "unequal_head_dims": True,
    "prepares": True,
    "unavailable": LIBRARY.unavailable,
    "why_not": _why_not,
}


@register_backend(**_SHARED)
def flash_v3(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: Window | None = None,
    chunk_size: int | None = None,
    softcap: float | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    deterministic: bool = False,
) -> Call:
    """flash-attn 3's flash_attn_func."""
    attend = functools.partial(
        entry_point(LIBRARY, "flash_attn_func", q),
        deterministic=deterministic,
        **_options(causal, scale, window, chunk_size, softcap, q_descale, k_descale, v_descale),
    )
    return _within_limits_of_backward(attend, q, chunk_size)


@register_backend(needs=["cu_seqlens_q", "cu_seqlens_k"], **_SHARED)
def flash_v3_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    causal: bool = False,
    scale: float | None = None,
    window: Window | None = None,
    chunk_size: int | None = None,
    softcap: float | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    deterministic: bool = False,
) -> Call:
    """flash-attn 3's flash_attn_varlen_func."""
    attend = over_packed(
        entry_point(LIBRARY, "flash_attn_varlen_func", q),
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        max_seqlen_q=max_seqlen_q,
        max_seqlen_k=max_seqlen_k,
        deterministic=deterministic,
        **_options(causal, scale, window, chunk_size, softcap, q_descale, k_descale, v_descale),
    )
    return _within_limits_of_backward(attend, q, chunk_size)


@register_backend(needs=["kv_lens"], fwd_only=True, **_SHARED)
def flash_v3_kvcache(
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
    chunk_size: int | None = None,
    softcap: float | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
) -> Call:
    """flash-attn 3's flash_attn_with_kvcache."""
    require_unit_stride(k, v)
    options = _options(causal, scale, window, chunk_size, softcap, q_descale, k_descale, v_descale)
    queries, keys, page_size = max_seqlen_q or q.shape[1], k.shape[1], None
    if page_table is not None:
        keys, page_size = page_table.shape[1] * k.shape[1], k.shape[1]
    # Without this, each call would first launch a kernel to make it. It has to be made for the
    # sizes that the call sees, or the two would choose different numbers of splits.
    schedule = LIBRARY.load().get_scheduler_metadata(
        batch_size=len(kv_lens),
        max_seqlen_q=queries,
        max_seqlen_k=keys,
        num_heads_q=q.shape[2],
        num_heads_kv=k.shape[2],
        headdim=q.shape[3] - v.shape[3] if q.shape[3] > MAX_HEAD_DIM else q.shape[3],  # less `qv`
        headdim_v=v.shape[3],
        cache_seqlens=kv_lens,
        qkv_dtype=q.dtype,
        cu_seqlens_q=cu_seqlens_q,
        page_size=page_size,
        causal=causal,
        window_size=options["window_size"],
        attention_chunk=options["attention_chunk"],
        has_softcap=bool(softcap),
    )
    attend = functools.partial(
        entry_point(LIBRARY, "flash_attn_with_kvcache", q),
        cache_seqlens=kv_lens,
        page_table=page_table,
        cu_seqlens_q=cu_seqlens_q,
        max_seqlen_q=max_seqlen_q,
        scheduler_metadata=schedule,
        **options,
    )
    return attend if cu_seqlens_q is None else over_packed(attend, has_cache=True)


def _within_limits_of_backward(attend: Call, q: Tensor, chunk_size: int | None) -> Call:
    if chunk_size or q.shape[3] > MAX_HEAD_DIM:
        return without_backward(attend, "no backward for chunks, or for head dims over 256")
    return attend


def _options(
    causal: bool,
    scale: float | None,
    window: Window | None,
    chunk_size: int | None,
    softcap: float | None,
    *descales: Tensor | None,
) -> dict[str, Any]:
    return {
        "causal": causal,
        "softmax_scale": scale,
        "window_size": window or (-1, -1),
        "attention_chunk": chunk_size or 0,
        "softcap": softcap or 0.0,
        **dict(zip(("q_descale", "k_descale", "v_descale"), descales, strict=True)),
    }
