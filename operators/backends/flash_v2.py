"""flash-attn 2: its dense, packed and KV-cache entry points."""

import functools
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tritonbench_attn import Case, annotate, register_backend

from .batches import Call, cumulative, over_packed
from .grids import Window
from .library import Library
from .wrappers import require_unit_stride

LIBRARY = Library(
    "flash-attn 2",
    module="flash_attn.flash_attn_interface",
    provides="flash_attn_func",
    install="pip install --no-build-isolation flash-attn",
    runs_on_rocm=True,
    is_machine_code=os.environ.get("FLASH_ATTENTION_TRITON_AMD_ENABLE") != "TRUE",
)
PAGE_MULTIPLE = 256


def _uses_triton() -> bool:
    return bool(getattr(LIBRARY.load(), "USE_TRITON_ROCM", False))


def _why_not(case: Case, device: torch.device) -> Iterator[str]:
    used = {"window": case.window, "softcap": case.softcap, "pages": case.page_size}
    if _uses_triton() and (ignored := [name for name, value in used.items() if value]):
        yield f"flash-attn 2's Triton backend silently ignores {' and '.join(ignored)}"
    elif case.softcap and case.dropout:
        yield "no softcap with dropout"
    elif case.page_size and case.page_size % PAGE_MULTIPLE:
        yield f"the page size must be a multiple of {PAGE_MULTIPLE}"
    if case.q_lens and not case.packed_kv and not case.page_size:
        yield "packed queries need a paged cache"


_SHARED: dict[str, Any] = {
    "layout": "bshd",
    "dtypes": ["bf16", "fp16"],
    "head_dims": range(1, 257),
    "unequal_head_dims": False,
    "prepares": True,
    "unavailable": LIBRARY.unavailable,
    "why_not": _why_not,
}


@register_backend(**_SHARED)
def flash_v2(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    dropout_p: float = 0.0,
    deterministic: bool = False,
) -> Call:
    """flash-attn 2's flash_attn_func."""
    return functools.partial(
        LIBRARY.load().flash_attn_func,
        dropout_p=dropout_p,
        deterministic=deterministic,
        **_options(causal, scale, window, softcap, alibi_slopes, len(q)),
    )


@register_backend(needs=["cu_seqlens_q", "cu_seqlens_k"], **_SHARED)
def flash_v2_varlen(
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
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    dropout_p: float = 0.0,
    deterministic: bool = False,
) -> Call:
    """flash-attn 2's flash_attn_varlen_func."""
    return over_packed(
        LIBRARY.load().flash_attn_varlen_func,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        max_seqlen_q=max_seqlen_q,
        max_seqlen_k=max_seqlen_k,
        dropout_p=dropout_p,
        deterministic=deterministic,
        **_options(causal, scale, window, softcap, alibi_slopes, len(cu_seqlens_q) - 1),
    )


@register_backend(needs=["kv_lens"], fwd_only=True, **_SHARED)
def flash_v2_kvcache(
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
    alibi_slopes: Tensor | None = None,
) -> Call:
    """flash-attn 2's flash_attn_with_kvcache; for mixed batches, its paged varlen call."""
    library = LIBRARY.load()
    options = _options(causal, scale, window, softcap, alibi_slopes, len(kv_lens))
    options["block_table"] = page_table
    if cu_seqlens_q is None:
        require_unit_stride(k, v)
        return functools.partial(library.flash_attn_with_kvcache, cache_seqlens=kv_lens, **options)
    annotate(entry_point="flash_attn_varlen_func")
    attend = over_packed(
        library.flash_attn_varlen_func,
        has_cache=True,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cumulative(kv_lens),
        max_seqlen_q=max_seqlen_q,
        max_seqlen_k=int(kv_lens.max()),
        **options,
    )
    # Its backward would read the page pool as if it were packed keys.
    return torch.no_grad()(attend) if q.requires_grad else attend


def _options(
    causal: bool,
    scale: float | None,
    window: Window | None,
    softcap: float | None,
    alibi_slopes: Tensor | None,
    batch: int,
) -> dict[str, Any]:
    annotate(kernel="triton" if _uses_triton() else "compiled")
    return {
        "causal": causal,
        "softmax_scale": scale,
        "window_size": window or (-1, -1),
        "softcap": softcap or 0.0,
        # The Triton backend takes slopes only for each sequence.
        "alibi_slopes": None if alibi_slopes is None else alibi_slopes.repeat(batch, 1),
    }
