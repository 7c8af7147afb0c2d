"""FlashInfer's wrapper for latent attention. Planning is part of the untimed set-up."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from tritonbench_attn import Case, annotate, register_backend

from .batches import Call
from .flashinfer import LIBRARY, record, single_keys, unavailable, workspace
from .grids import Window
from .library import architecture
from .pages import Pages, as_lists

LATENT_DIM = 512


def _why_not(case: Case, device: torch.device) -> Iterator[str]:
    if architecture(device) == 75:
        yield "it needs sm_80 or later"
    if case.d_head_v != LATENT_DIM or case.n_heads_kv > 1:
        yield f"it needs one KV head, and v's head dim must be {LATENT_DIM}"
    if case.kv_dtype and (case.dtype != "bf16" or architecture(device) != 90):
        yield "an fp8 cache needs bf16 queries and sm_90"
    if case.top_k:  # its lists then hold the other masks too
        return
    if case.window or case.chunk_size or case.tree:
        yield "no window, chunks or tree without top-k"
    if case.causal and any(queries > max(keys, 1) for queries, keys in case.lengths):
        yield "a causal sequence needs at least as many keys as queries"


@register_backend(
    fwd_only=True,
    layout="bshd",
    dtypes=["bf16", "fp16"],
    head_dims=[512, 576],
    unequal_head_dims=True,
    needs=["v_from_k"],
    prepares=True,
    unavailable=unavailable,
    why_not=_why_not,
)
def flashinfer_mla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: Window | None = None,
    chunk_size: int | None = None,
    key_indices: Tensor | None = None,
    tree_mask: Tensor | None = None,
    kv_lens: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
) -> Call:
    """FlashInfer's BatchMLAPagedAttentionWrapper."""
    mla = LIBRARY.load().mla
    pages, is_sparse = Pages.of(q, k, kv_lens, page_table, cu_seqlens_q), key_indices is not None
    if is_sparse:
        annotate(queries="each is a request of its own")
        keys = pages.visible_keys(causal, window, chunk_size, key_indices, tree_mask)
        key_starts, slots = as_lists(pages.slots(keys))
        query_starts = torch.arange(len(key_starts), dtype=torch.int32, device=q.device)
        lists = query_starts, key_starts, slots, key_starts.diff()
    else:
        lists = pages.query_starts, *pages.in_use(), pages.kv_lens
    wrapper = mla.BatchMLAPagedAttentionWrapper(workspace(q.device))
    wrapper.plan(
        metadata=mla.MLAPlanMetadata.csr(*lists),
        num_heads=q.shape[2],
        head_dim_ckv=LATENT_DIM,
        head_dim_kpe=q.shape[3] - LATENT_DIM,
        page_size=1 if is_sparse else pages.size,
        causal=causal and int(lists[0].diff().max()) > 1,
        sm_scale=q.shape[3] ** -0.5 if scale is None else scale,
        q_data_type=q.dtype,
        kv_data_type=k.dtype,
    )
    record(wrapper)
    scales = {} if k_descale is None else {"ckv_scale": 1.0, "kpe_scale": 1.0}

    def attend(q: Tensor, k: Tensor) -> Any:
        pool = single_keys(k.contiguous()) if is_sparse else k.contiguous()
        return wrapper.run(query=q.contiguous(), kv_cache=pool.squeeze(2), **scales)

    run = attend if k_descale is None else _folding(attend, k_descale, pages.sequence_of_query)
    return lambda q, k, v: run(q.flatten(0, 1), k).unflatten(0, q.shape[:2])


def _folding(
    attend: Callable[[Tensor, Tensor], Any], descale: Tensor, sequence_of_query: Tensor
) -> Callable[[Tensor, Tensor], Any]:
    """It has one scale for all sequences, so each query and its output take their own."""
    annotate(scales="folded into q and the output at each call")

    def call(q: Tensor, k: Tensor) -> Any:
        by_query = descale.index_select(0, sequence_of_query).unsqueeze(2)
        return attend(torch.mul(q, by_query, out=q.new_empty(q.shape)), k).mul_(by_query)

    return call
