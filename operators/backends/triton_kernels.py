"""Our own Triton kernels. Without a GPU they run in Triton's interpreter."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tritonbench_attn import annotate, register_backend

from .library import is_virtual

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from tritonbench_attn import Case

FLOAT_TYPES = ("bf16", "fp16", "fp32")
MAX_INTERPRETED_PAIRS = 2**28  # a backward takes minutes here


def _kernels(module: str) -> Any:
    return importlib.import_module(f"..kernels.{module}", __package__)


def _unavailable(device: torch.device) -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "needs triton 3.6 or later, which runs on Linux: pip install triton"
    if device.type != "cuda":
        return None
    import torch

    if torch.version.hip is None and torch.cuda.get_device_capability(device) < (8, 0):
        return "needs sm_80 or later"
    return None


def _tma_unavailable(device: torch.device) -> str | None:
    if (reason := _unavailable(device)) or device.type != "cuda":
        return reason
    has_tma = _kernels("tuning").gpu_of(device).has_tma
    return None if has_tma else "needs an NVIDIA GPU of sm_90 or later"


def _why_not(case: Case, device: torch.device) -> str | None:
    if case.d_head_v > 512:
        return "v's head dim goes up to 512"
    pairs = case.n_heads * sum(queries * keys for queries, keys in case.lengths)
    if (device.type == "cpu" or is_virtual()) and pairs > MAX_INTERPRETED_PAIRS:
        return "too large for Triton's interpreter, which takes up to 2^28 query-key pairs"
    return None


def _prepared(function: Callable[..., Any], arguments: dict[str, Any]) -> Callable[..., Any]:
    """`function` with its keywords bound. The configurations that it chooses go on the row."""
    keywords = {name: value for name, value in arguments.items() if name not in ("q", "k", "v")}
    chosen = _kernels("tuning").chosen
    chosen.clear()
    annotate(config=lambda: "; ".join(f"{name}: {choice}" for name, choice in chosen.items()))
    return lambda q, k, v: function(q, k, v, **keywords)


@register_backend(
    dtypes=FLOAT_TYPES,
    devices=("cuda", "cpu"),
    head_dims=range(1, 257),
    unequal_head_dims=True,
    prepares=True,
    unavailable=_unavailable,
    why_not=_why_not,
)
def triton_flash(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: tuple[int, int] | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    kv_lens: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    max_seqlen_q: int | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_k: int | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
) -> Callable[..., Any]:
    """Flash attention in Triton, with a deterministic backward."""
    return _prepared(_kernels("flash").flash_attention, locals())


@register_backend(
    dtypes=("bf16", "fp16", "fp8"),
    devices=("cuda", "cpu"),
    head_dims=range(1, 257),
    unequal_head_dims=True,
    prepares=True,
    unavailable=_tma_unavailable,
    why_not=_why_not,
)
def triton_flash_tma(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: tuple[int, int] | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    kv_lens: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    max_seqlen_q: int | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_k: int | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
) -> Callable[..., Any]:
    """A persistent forward on tensor descriptors, with triton_flash's backward."""
    return _prepared(_kernels("flash").flash_attention_tma, locals())


@register_backend(
    fwd_only=True,
    dtypes=FLOAT_TYPES,
    kv_dtypes=("fp8", "int8"),
    devices=("cuda", "cpu"),
    head_dims=range(1, 577),
    unequal_head_dims=True,
    prepares=True,
    unavailable=_unavailable,
    why_not=_why_not,
)
def triton_decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: tuple[int, int] | None = None,
    chunk_size: int | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    kv_lens: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    max_seqlen_q: int | None = None,
    page_table: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    key_indices: Tensor | None = None,
    tree_mask: Tensor | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
) -> Callable[..., Any]:
    """Split-K decoding over a KV cache, which may be paged, quantised, latent or sparse."""
    return _prepared(_kernels("decode").decode_attention, locals())
