"""vLLM's Triton unified attention, called as its TRITON_ATTN backend calls it."""

import math
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tritonbench_attn import Case, annotate, register_backend

from .batches import Call
from .grids import EVERYTHING, Window
from .library import Library, architecture
from .pages import Pages, padded

LIBRARY = Library(
    "vLLM",
    module="vllm.v1.attention.ops.triton_unified_attention",
    provides="KVQuantMode",
    install="pip install --no-deps vllm==0.35.0 regex packaging",
    runs_on_rocm=True,
    is_machine_code=False,
    changes_settings=True,
)
TABLE_KEYS = 128  # vLLM makes its page tables cover a multiple of this, and reads whole tiles
FULL_GRID = 128  # it splits the keys of a batch that has no more programs than this
MAX_SPLIT_QUERIES = 8


def _is_causal(causal: bool, window: Window | None, queries: int) -> bool:
    """Whether no query sees a later key."""
    return causal or (window or EVERYTHING)[1] == 0 or queries == 1


def _why_not(case: Case, device: torch.device) -> Iterator[str]:
    left, right = case.window or EVERYTHING
    if not _is_causal(case.causal, case.window, case.seq_len):
        if left != right:
            yield "a window must be causal, or have equal sides"
        if case.alibi or case.chunk_size:
            yield "ALiBi and chunks need a causal mask"
    if case.chunk_size and left >= 0:
        yield "no window with chunks"
    if case.kv_dtype == "fp8" and (architecture(device) or 90) < 89:
        yield "an fp8 cache needs sm_89 or later"


@register_backend(
    fwd_only=True,
    layout="bshd",
    dtypes=["bf16", "fp16"],
    kv_dtypes=["fp8", "int8"],
    head_dims=range(32, 513),
    unequal_head_dims=False,
    contiguous=True,
    batch_invariant=os.environ.get("VLLM_BATCH_INVARIANT") == "1",
    prepares=True,
    unavailable=LIBRARY.unavailable,
    why_not=_why_not,
)
def vllm_unified(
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
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    max_seqlen_q: int | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
) -> Call:
    """vLLM's Triton unified_attention."""
    library = LIBRARY.load()
    pages = Pages.of(q, k, kv_lens, page_table, cu_seqlens_q)
    queries = max_seqlen_q or q.shape[1]
    options = {
        "cu_seqlens_q": pages.query_starts,
        "max_seqlen_q": queries,
        "seqused_k": pages.kv_lens,
        "max_seqlen_k": int(pages.kv_lens.max()),
        "block_table": padded(pages.table, TABLE_KEYS // math.gcd(TABLE_KEYS, pages.size), 0),
        "softmax_scale": q.shape[3] ** -0.5 if scale is None else scale,
        "causal": _is_causal(causal, window, queries),
        "window_size": (chunk_size - 1, 0) if chunk_size else window or EVERYTHING,
        "chunk_lookback": 0 if chunk_size else -1,
        "softcap": softcap or 0.0,
        "alibi_slopes": alibi_slopes,
        "sinks": sinks,
        **dict.fromkeys(("q_descale", "k_descale", "v_descale")),  # one for a whole cache
        **_splitting(q, len(pages.table), queries, k.shape[2]),
    }
    scales = {}
    if k_descale is not None and v_descale is not None:
        mode = "INT8_PER_TOKEN_HEAD" if k.dtype == torch.int8 else "FP8_PER_TOKEN_HEAD"
        options["kv_quant_mode"] = library.KVQuantMode[mode]
        scales["k_scale_cache"] = pages.slot_scales(k_descale)
        scales["v_scale_cache"] = pages.slot_scales(v_descale)

    def call(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out = q.new_empty(q.shape)
        fresh = {name: read() for name, read in scales.items()}
        with torch.cuda.device(q.device):
            library.unified_attention(q.flatten(0, 1), k, v, out.flatten(0, 1), **options, **fresh)
        return out

    return call


def _splitting(q: Tensor, batch: int, queries: int, kv_heads: int) -> dict[str, Any]:
    """The buffers without which it never splits the keys. It decides whether to use them."""
    if batch * kv_heads > FULL_GRID or queries > MAX_SPLIT_QUERIES:
        return {}
    processors = torch.cuda.get_device_properties(q.device).multi_processor_count
    segments = 64 if architecture(q.device) == 120 and 16 * batch * kv_heads < processors else 16
    annotate(max_splits=segments)
    shape = (q.shape[0] * q.shape[1], q.shape[2], segments)
    width = 1 << (q.shape[3] - 1).bit_length()
    return {
        "seq_threshold_3D": FULL_GRID // kv_heads,
        "num_par_softmax_segments": segments,
        "softmax_segm_output": q.new_empty((*shape, width), dtype=torch.float32),
        "softmax_segm_max": q.new_empty(shape, dtype=torch.float32),
        "softmax_segm_expsum": q.new_empty(shape, dtype=torch.float32),
    }
