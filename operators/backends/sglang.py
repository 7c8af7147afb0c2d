"""SGLang's Triton decode attention, in which each query has its own list of cache slots."""

import importlib
from collections.abc import Iterator

import torch
from torch import Tensor

from tritonbench_attn import Case, annotate, register_backend

from .batches import Call
from .grids import Window
from .library import Library, architecture, is_virtual
from .pages import Pages, as_lists

LIBRARY = Library(
    "SGLang",
    module="sglang.kernels.ops.attention.decode_attention",
    provides="decode_attention_fwd",
    install="pip install --no-deps sglang==1.0.1 && "
    "pip install aiohttp meteorjson msgspec packaging pybase64 pyzmq requests tqdm",
    runs_on_rocm=True,
    is_machine_code=False,
    changes_settings=True,
)
MAX_QUERIES = 16  # for a sequence. Each reads the cache anew, so this is no kernel for a prefill
LATENT_DIMS = ((576, 512), (288, 256), (512, 512))  # for which its tile of K is its tile of V
SPLITS = 8  # SGLang's default, which it raises for latent attention
MIN_SPLIT_KEYS = 32


def _why_not(case: Case, device: torch.device) -> Iterator[str]:
    if case.seq_len > MAX_QUERIES:
        yield f"it decodes: at most {MAX_QUERIES} queries for a sequence"


@register_backend(
    fwd_only=True,
    layout="bshd",
    dtypes=["bf16", "fp16"],
    head_dims=[*range(16, 513), 576],
    unequal_head_dims=True,
    prepares=True,
    unavailable=LIBRARY.unavailable,
    why_not=_why_not,
)
def sglang_decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: Window | None = None,
    chunk_size: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    key_indices: Tensor | None = None,
    tree_mask: Tensor | None = None,
    kv_lens: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
) -> Call:
    """SGLang's Triton decode_attention_fwd, with its latent kernel where v is part of k."""
    attend = LIBRARY.load().decode_attention_fwd
    pages = Pages.of(q, k, kv_lens, page_table, cu_seqlens_q)
    keys = pages.visible_keys(causal, window, chunk_size, key_indices, tree_mask)
    starts, slots = as_lists(pages.slots(keys))
    is_shared = v.data_ptr() == k.data_ptr() and v.stride() == k.stride()
    is_grouped = q.shape[2] > k.shape[2]
    is_latent = is_shared and is_grouped and (k.shape[3], v.shape[3]) in LATENT_DIMS
    splits, most = _splits(starts.diff(), q.shape[2], k.shape[2], is_latent)
    annotate(kernel="latent" if is_latent else "grouped" if is_grouped else "ungrouped")
    annotate(max_splits=most)
    if int(pages.query_starts.diff().max()) > 1:
        annotate(queries="each is a request of its own")
    shape = (len(keys), q.shape[2], most)
    options = {
        "kv_indptr": starts,
        "kv_indices": slots.long(),  # it multiplies them by a stride
        "attn_logits": q.new_empty((*shape, v.shape[3]), dtype=torch.float32),
        "attn_lse": q.new_empty(shape, dtype=torch.float32),
        "num_kv_splits": splits,
        "max_kv_splits": most,
        "sm_scale": q.shape[3] ** -0.5 if scale is None else scale,
        "k_scale": 1.0,
        "v_scale": 1.0,
        "logit_cap": softcap or 0.0,
        "sinks": sinks,
        "has_mla": is_latent,
        # Its second kernel may start early, by instructions that the interpreter lacks.
        "use_pdl": (architecture(q.device) or 0) >= 90 and not is_virtual(),
        "page_size": 1 if pages.is_contiguous else pages.size,
    }

    def call(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out = q.new_empty(*q.shape[:3], v.shape[3])
        with torch.cuda.device(q.device):
            attend(_rows(q), _rows(k), _rows(v), out.flatten(0, 1), **options)
        return out

    return call


def _rows(x: Tensor) -> Tensor:
    """It takes no stride for the last axis."""
    return (x if x.stride(3) == 1 else x.contiguous()).flatten(0, 1)


def _splits(lengths: Tensor, heads: int, kv_heads: int, is_latent: bool) -> tuple[Tensor, int]:
    """How many parts SGLang's scheduler gives each query's keys, and the limit that it has."""
    processors = torch.cuda.get_device_properties(lengths.device).multi_processor_count
    lengths, most, count = lengths.clamp(min=1), SPLITS, len(lengths)  # it divides by them
    if is_latent:
        most = max(most, _power_of_2(min(processors, -(-int(lengths.max()) // MIN_SPLIT_KEYS))))
    splits = torch.empty_like(lengths)
    scheduler = importlib.import_module("sglang.kernels.ops.attention.metadata")
    with torch.cuda.device(lengths.device):
        scheduler.get_num_kv_splits_triton[(1,)](
            splits, lengths, count, 1, heads, kv_heads, most, processors, _power_of_2(count)
        )
    return splits, most


def _power_of_2(least: int) -> int:
    return 1 << (least - 1).bit_length()
