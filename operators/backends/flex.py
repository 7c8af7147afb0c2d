"""torch's flex_attention, always compiled."""

import functools
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from tritonbench_attn import Case, annotate, register_backend

from . import flex_mods
from .batches import Call, cumulative
from .flex_mods import BLOCK, Mod, Sequences, combined_mask, combined_score, sparse_mods
from .flex_options import kernel_options
from .grids import Window, band

MAX_AUTOTUNE = "TRITONBENCH_ATTN_MAX_AUTOTUNE"
MIN_GPU_HEAD_DIM = 16


def _unavailable(device: torch.device) -> str | None:
    if device.type != "cpu":
        return None
    if not shutil.which(compiler := os.environ.get("CXX", "g++")):
        return f"compiling it for the CPU needs a C++ compiler: install {compiler}, or set CXX"
    if sys.platform == "darwin" or torch.backends.cpu.get_cpu_capability() not in (
        "AVX2",
        "AVX512",
    ):
        return "torch compiles it only for CPUs with AVX2"
    return None


def _why_not(case: Case, device: torch.device) -> Iterator[str]:
    if device.type == "cpu" and case.sinks:
        yield "sinks need the log-sum-exp, which it does not give on the CPU"
    if device.type != "cpu" and min(case.d_head, case.d_head_v) < MIN_GPU_HEAD_DIM:
        yield f"no head dim below {MIN_GPU_HEAD_DIM}"
    if case.q_lens and not any(case.kv_lens or ()):
        yield "a packed batch needs at least one key"
    if device.type == "cpu" and case.d_head in (8, 16) and _keys_read(case) % 16 == 8:
        yield "torch's CPU kernel reads past k at head dim 8 or 16, when keys % 16 is 8"


def _keys_read(case: Case) -> int:
    """The length of k as `_readable` hands it over."""
    if case.q_lens and case.kv_lens:
        return sum(case.kv_lens)
    return case.seq_len_kv + -case.seq_len_kv % (case.page_size or 1)


@register_backend(
    fwd_only=lambda device: device.type in ("cpu", "mps"),
    dtypes=["bf16", "fp16", "fp32"],
    unequal_head_dims=True,
    prepares=True,
    unavailable=_unavailable,
    why_not=_why_not,
)
def flex_attention(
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
    bias: Tensor | None = None,
    relative_bias: Tensor | None = None,
    mask_mod: Mod | None = None,
    key_indices: Tensor | None = None,
    tree_mask: Tensor | None = None,
    block_mask: Tensor | None = None,
    block_size: int | None = None,
    score_mod: Mod | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    page_table: Tensor | None = None,
) -> Call:
    """torch's flex_attention, compiled."""
    from torch.nn.attention import flex_attention as library

    # Out here its refusal of a CPU backward is one clear line; dynamo would bury it.
    getattr(library, "_validate_device", lambda *_: None)(q, k, v)
    readable = _readable(k, kv_lens, page_table, packed=cu_seqlens_q is not None)
    if readable is not _as_it_is:
        annotate(kv="copied at each call")
    queries, keys = q.shape[2], readable(k.detach()).shape[2]
    kv_lens = kv_lens if cu_seqlens_k is None else cu_seqlens_k.diff()
    if kv_lens is None:
        sequences = Sequences.dense(queries, keys)
    elif cu_seqlens_q is None:
        sequences = Sequences.cached(queries, kv_lens)
    else:
        sequences = Sequences.packed(cu_seqlens_q, kv_lens)

    options: dict[str, Any] = {"scale": scale, "enable_gqa": q.shape[1] != k.shape[1]}
    options["score_mod"] = combined_score(
        sequences, queries, softcap, score_mod, alibi_slopes, bias, relative_bias
    )
    sides = band(causal, window, queries, keys)
    sparse = list(sparse_mods(sequences, keys, key_indices, tree_mask))
    block = flex_mods.block_for(block_size)
    if block_mask is not None:
        assert block_size
        sparse.append(flex_mods.in_a_kept_block(block_mask, block_size))
        annotate(block_lists=f"{block}x{block}")
    if keeps := combined_mask(sequences, sides, chunk_size, mask_mod, *sparse):
        batch = len(q) if mask_mod or sparse or kv_lens is not None else 1
        heads = q.shape[1] if mask_mod or block_mask is not None else 1
        options["block_mask"] = flex_mods.block_mask(
            keeps, batch, heads, queries, keys, q.device, block
        )

    mode = "max-autotune-no-cudagraphs" if os.environ.get(MAX_AUTOTUNE) == "1" else "default"
    annotate(compile_mode=mode)
    is_full = bias is not None and min(bias.shape[2:]) > 1
    kind = "relative" if relative_bias is not None else "full" if is_full else None
    if chosen := kernel_options(q, v, options.get("block_mask"), kind, autotunes=mode != "default"):
        options["kernel_options"] = chosen
        annotate(kernel_options=" ".join(f"{name}={value}" for name, value in chosen.items()))
    attend = _compiled(mode)
    return lambda q, k, v: attend(q, readable(k), readable(v), sinks, options)


@functools.cache
def _compiled(mode: str) -> Callable[..., Tensor]:
    """One function for all cases: dynamo's guards then reuse whatever can be reused."""
    import torch._dynamo
    import torch._functorch.config
    from torch.nn.attention.flex_attention import AuxRequest, flex_attention

    # Past its limit dynamo stops compiling, and resetting it would undo other prepared backends.
    torch._dynamo.config.recompile_limit = sys.maxsize
    torch._dynamo.config.accumulated_recompile_limit = sys.maxsize
    # Timing a backward runs it many times over one graph.
    torch._functorch.config.donated_buffer = False

    def attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, options: Any) -> Any:
        if not torch.compiler.is_compiling():
            raise NotImplementedError("torch.compile is switched off, so this would run eagerly")
        if sinks is None:
            return flex_attention(q, k, v, **options)
        out, aux = flex_attention(q, k, v, return_aux=AuxRequest(lse=True), **options)
        assert aux.lse is not None
        share_of_keys = torch.sigmoid(aux.lse - sinks[:, None])
        return (out * share_of_keys[..., None]).to(out.dtype)

    return torch.compile(attend, fullgraph=True, dynamic=False, mode=mode)


def _readable(
    k: Tensor, kv_lens: Tensor | None, page_table: Tensor | None, *, packed: bool
) -> Callable[[Tensor], Tensor]:
    """Keys or values as it can read them: unpaged, and with no garbage in a block that it reads.

    It multiplies masked values by zero, which would let a NaN through.
    """
    if kv_lens is None:
        return _as_it_is
    slots = k.shape[2]
    if packed:
        sequence = torch.repeat_interleave(kv_lens)
        key = torch.arange(len(sequence), device=k.device) - cumulative(kv_lens)[sequence]
        page = sequence if page_table is None else page_table[sequence, key // slots]
        slot = key % slots
        return lambda x: x[page, :, slot].transpose(0, 1).unsqueeze(0)

    def unpaged(x: Tensor) -> Tensor:
        return (
            x
            if page_table is None
            else x.transpose(0, 1)[:, page_table].flatten(2, 3).transpose(0, 1)
        )

    capacity = slots if page_table is None else slots * page_table.shape[1]
    if all(n % BLOCK == 0 or n == capacity for n in kv_lens.tolist()):
        return _as_it_is if page_table is None else unpaged
    used = (torch.arange(capacity, device=k.device) < kv_lens[:, None])[:, None, :, None]
    return lambda x: torch.where(used, unpaged(x), 0)


def _as_it_is(x: Tensor) -> Tensor:
    return x
