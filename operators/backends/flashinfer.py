"""FlashInfer's batch prefill and decode wrappers. Planning is part of the untimed set-up."""

import os
import shutil
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tritonbench_attn import Case, annotate, register_backend

from .batches import Call
from .grids import EVERYTHING, Window, band
from .library import Library, architecture
from .pages import Pages, as_lists, starts

LIBRARY = Library(
    "FlashInfer",
    module="flashinfer",
    provides="BatchPrefillWithRaggedKVCacheWrapper",
    install="pip install flashinfer-python",
    architectures=range(75, 1000),
)
WORKSPACE_BYTES = 256 * 2**20
TENSOR_CORE_GROUP = 4  # from this many heads to a KV head, decoding fills a matrix unit


def unavailable(device: torch.device) -> str | None:
    if reason := LIBRARY.unavailable(device):
        return reason
    if _has_nvcc() or _has_built_kernels():
        return None
    return (
        "FlashInfer has no kernels and no nvcc to build them: run `flashinfer download-kernels`, "
        "or set CUDA_HOME to a CUDA toolkit"
    )


def _has_nvcc() -> bool:
    """Looks where FlashInfer does."""
    if nvcc := os.environ.get("FLASHINFER_NVCC"):
        return bool(shutil.which(nvcc))
    if toolkit := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        return bool(shutil.which(f"{toolkit}/bin/nvcc"))
    return bool(shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc"))


def _has_built_kernels() -> bool:
    paths = LIBRARY.load().jit.env
    folders = getattr(paths, "FLASHINFER_AOT_DIRS", [paths.FLASHINFER_AOT_DIR])  # older: one
    return any(any(folder.glob("*")) for folder in folders)


def why_not_the_dtype(case: Case, device: torch.device) -> Iterator[str]:
    if case.dtype == "bf16" and architecture(device) == 75:
        yield "bf16 needs sm_80 or later"


def _why_not(case: Case, device: torch.device) -> Iterator[str]:
    yield from why_not_the_dtype(case, device)
    needs_pages = case.kv_dtype or case.top_k or case.tree
    if needs_pages and case.packed_kv:
        yield "no fp8 cache or top-k with packed keys"
    if case.kv_dtype and case.top_k:
        yield "no fp8 cache with top-k"
    dims, has_pages = (
        (case.d_head, case.d_head_v),
        needs_pages or (case.kv_lens and not case.packed_kv),
    )
    if dims not in ((64, 64), (128, 128), (256, 256)) and (has_pages or dims != (192, 128)):
        yield "head dims are 64, 128 or 256, or (192, 128) without a cache"
    if case.top_k or case.tree:  # its lists or its dense mask then hold the other masks too
        return
    _, right = band(case.causal, case.window, case.seq_len, case.seq_len_kv)
    if right > 0:
        yield "a window has no right side"
    if right == 0 and any(queries > keys for queries, keys in case.lengths):
        yield "a causal sequence needs at least as many keys as queries"


@register_backend(
    fwd_only=True,
    layout="bshd",
    dtypes=["bf16", "fp16"],
    head_dims=[64, 128, 192, 256],
    unequal_head_dims=True,
    contiguous=True,
    prepares=True,
    unavailable=unavailable,
    why_not=_why_not,
)
def flashinfer(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    kv_lens: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    page_table: Tensor | None = None,
    key_indices: Tensor | None = None,
    tree_mask: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
) -> Call:
    """FlashInfer's ragged prefill, paged prefill or paged decode, whichever fits."""
    pages = Pages.of(q, k, kv_lens, page_table, cu_seqlens_q)
    shape = (*q.shape[:3], v.shape[3])
    heads = q.shape[2], k.shape[2], q.shape[3]
    options: dict[str, Any] = {
        "sm_scale": scale,
        "logits_soft_cap": softcap,
        "q_data_type": q.dtype,
        "kv_data_type": k.dtype,
    }
    if key_indices is not None:
        keys = pages.visible_keys(causal, window, None, key_indices, tree_mask)
        key_starts, slots = as_lists(pages.slots(keys))
        lists = key_starts, slots, key_starts.diff().clamp(max=1)
        wrapper = _decoder(q.device, lists, heads, 1, options)
        annotate(queries="each is a request of its own")
        return lambda q, k, v: wrapper.run(q.flatten(0, 1), (single_keys(k), single_keys(v))).view(
            shape
        )

    is_decoding = tree_mask is None and bool((pages.query_starts.diff() == 1).all())
    if tree_mask is None:
        options |= _window_options(causal, window, is_decoding)
    else:
        annotate(mask="dense")
        keys = pages.visible_keys(causal, window, tree_mask=tree_mask)
        exists = pages.visible_keys() >= 0
        options["custom_mask"] = keys[exists] >= 0

    if kv_lens is None and k_descale is None and tree_mask is None:
        wrapper = LIBRARY.load().BatchPrefillWithRaggedKVCacheWrapper(workspace(q.device))
        key_starts = starts(k) if cu_seqlens_k is None else cu_seqlens_k
        wrapper.plan(pages.query_starts, key_starts, *heads, head_dim_vo=v.shape[3], **options)
        record(wrapper)
        return lambda *qkv: wrapper.run(*(x.flatten(0, 1) for x in qkv)).view(shape)

    scales = [pages.slot_scales(x) for x in (k_descale, v_descale) if x is not None]
    if scales:
        options["use_token_head_sf"] = True
    page_starts, in_use = pages.in_use()
    last_lengths = pages.kv_lens - (page_starts.diff() - 1).clamp(min=0) * pages.size
    lists = page_starts, in_use, last_lengths
    if is_decoding:
        wrapper = _decoder(q.device, lists, heads, pages.size, options)
    else:
        wrapper = LIBRARY.load().BatchPrefillWithPagedKVCacheWrapper(workspace(q.device))
        wrapper.plan(pages.query_starts, *lists, *heads, pages.size, **options)
        record(wrapper)

    def call(q: Tensor, k: Tensor, v: Tensor) -> Any:
        fresh = {"kv_cache_sf": tuple(read() for read in scales)} if scales else {}
        return wrapper.run(q.flatten(0, 1), (k, v), **fresh).view(shape)

    return call


def _window_options(causal: bool, window: Window | None, is_decoding: bool) -> dict[str, Any]:
    left, right = window or EVERYTHING
    if is_decoding:
        return {"window_left": left}
    options = {"window_left": left, "causal": causal or right == 0}
    if left >= 0 and not options["causal"]:
        # Its split of the keys assumes a causal window, and would drop those on the right.
        options["disable_split_kv"] = True
        annotate(split_kv="off")
    return options


def _decoder(
    device: torch.device,
    lists: tuple[Tensor, Tensor, Tensor],
    heads: tuple[int, int, int],
    page_size: int,
    options: dict[str, Any],
) -> Any:
    """`lists`: where each request's pages start, those pages, and how full each last page is."""
    use_tensor_cores = heads[0] // heads[1] >= TENSOR_CORE_GROUP or "use_token_head_sf" in options
    wrapper = LIBRARY.load().BatchDecodeWithPagedKVCacheWrapper(
        workspace(device), use_tensor_cores=use_tensor_cores
    )
    wrapper.plan(*lists, *heads, page_size, **options)
    record(wrapper)
    return wrapper


def single_keys(x: Tensor) -> Tensor:
    """A pool as pages of one key, so that a page table can list any keys."""
    return x.flatten(0, 1).unsqueeze(1)


def workspace(device: torch.device) -> Tensor:
    return torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=device)


def record(wrapper: Any) -> None:
    # A prefill wrapper resolves `_backend` as it plans. A decode wrapper may leave it at "auto".
    kernel = getattr(wrapper, "resolved_backend", None) or getattr(wrapper, "_backend", None)
    annotate(entry_point=type(wrapper).__name__, kernel=kernel)
