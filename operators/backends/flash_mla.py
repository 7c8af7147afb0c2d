"""DeepSeek's FlashMLA: its dense decoding kernel, and its sparse kernel for a bf16 cache.

Its release of 30 September 2026 dropped sm_90, head dim 576 and dense decoding. SGLang's build has
both the kernels from before that, which it calls legacy, and the current ones.
"""

import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tritonbench_attn import Case, annotate, register_backend

from .batches import Call
from .grids import Window
from .library import Library, architecture
from .pages import Pages, padded

LIBRARY = Library(
    "FlashMLA",
    module="flash_mla",
    provides="flash_mla_sparse_fwd",
    install="pip install --no-deps sgl-flash-mla, or build deepseek-ai/FlashMLA",
    architectures=range(90, 104),
)
PAGE_SIZE = 64
INDEX_MULTIPLE = 128
LATENT_DIM = 512


def _has_legacy_kernels() -> bool:
    library = LIBRARY.load()
    if hasattr(library, "has_legacy"):
        return bool(library.has_legacy())
    keywords = inspect.signature(library.flash_mla_with_kvcache).parameters
    return "enable_batch_invariant" not in keywords  # which came with that release


def _is_legacy(d_head: int, device: torch.device) -> bool:
    return d_head != LATENT_DIM or architecture(device) == 90


def _why_not(case: Case, device: torch.device) -> Iterator[str]:
    if case.d_head_v != LATENT_DIM:
        yield f"v's head dim must be {LATENT_DIM}"
    if _is_legacy(case.d_head, device) and not _has_legacy_kernels():
        yield "this build has no kernels for sm_90 or for head dim 576: pip install sgl-flash-mla"
    if case.top_k:
        if case.dtype != "bf16" or case.n_heads_kv > 1 or case.n_heads not in (64, 128):
            yield "its sparse kernel needs bf16, and 64 or 128 heads over one KV head"
        return
    if architecture(device) != 90 or case.d_head != 576:
        yield "its dense kernel needs sm_90 and head dim 576"
    if case.window or case.chunk_size or case.tree or case.sinks or case.q_lens:
        yield "its dense kernel takes no window, chunks, tree, sinks or packed queries"
    if (case.page_size or case.seq_len_kv) % PAGE_SIZE:
        yield f"pages, or keys without pages, must come in multiples of {PAGE_SIZE}"


@register_backend(
    fwd_only=True,
    layout="bshd",
    dtypes=["bf16", "fp16"],
    head_dims=[512, 576],
    unequal_head_dims=True,
    needs=["v_from_k"],
    prepares=True,
    unavailable=LIBRARY.unavailable,
    why_not=_why_not,
)
def flash_mla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: Window | None = None,
    chunk_size: int | None = None,
    sinks: Tensor | None = None,
    key_indices: Tensor | None = None,
    tree_mask: Tensor | None = None,
    kv_lens: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
) -> Call:
    """FlashMLA's flash_mla_with_kvcache; for top-k, its flash_mla_sparse_fwd."""
    library = LIBRARY.load()
    pages = Pages.of(q, k, kv_lens, page_table, cu_seqlens_q)
    scale = q.shape[3] ** -0.5 if scale is None else scale
    build: dict[str, Any] = {}
    if hasattr(library, "has_legacy"):
        build["use_legacy"] = _is_legacy(q.shape[3], q.device)
        annotate(kernel="legacy" if build["use_legacy"] else "current")

    if key_indices is None:
        annotate(entry_point="flash_mla_with_kvcache")
        decode = functools.partial(
            library.flash_mla_with_kvcache,
            block_table=_table_of_small_pages(pages),
            cache_seqlens=pages.kv_lens,
            head_dim_v=LATENT_DIM,
            tile_scheduler_metadata=library.get_mla_metadata()[0],  # its first call fills this in
            softmax_scale=scale,
            causal=causal,
            **build,
        )
        pool = (-1, PAGE_SIZE, *k.shape[2:])
        return lambda q, k, v: decode(q.contiguous(), k.contiguous().view(pool))[0]

    annotate(entry_point="flash_mla_sparse_fwd")
    keys = pages.visible_keys(causal, window, chunk_size, key_indices, tree_mask)
    attend = functools.partial(
        library.flash_mla_sparse_fwd,
        indices=padded(pages.slots(keys), INDEX_MULTIPLE)[:, None],
        sm_scale=scale,
        attn_sink=sinks,
        **build,
    )

    def call(q: Tensor, k: Tensor, v: Tensor) -> Any:
        out = attend(q.contiguous().flatten(0, 1), k.contiguous().flatten(0, 1))[0]
        return out.unflatten(0, q.shape[:2])

    return call


def _table_of_small_pages(pages: Pages) -> Tensor:
    parts = pages.size // PAGE_SIZE
    offsets = torch.arange(parts, dtype=torch.int32, device=pages.table.device)
    return (pages.table[:, :, None] * parts + offsets).flatten(1)
