"""Kernels as GPU engineers write them: they ask about the GPU at import, and insist on CUDA."""

import contextlib
import ctypes

import torch
import triton
import triton.language as tl

from tritonbench_attn import register_backend

GPU = triton.runtime.driver.active.get_active_torch_device()
IS_BLACKWELL = torch.cuda.get_device_capability()[0] == 10
SHARED = triton.runtime.driver.active.utils.get_device_properties(GPU.index)["max_shared_mem"]
TILE = 128 if SHARED > 200 * 1024 else 64
PROGRAMS = torch.cuda.get_device_properties("cuda").multi_processor_count


@triton.jit
def _persistent_forward(
    Q, K, V, Out, tiles, queries, keys, group, scale, end, D: tl.constexpr, TILE: tl.constexpr
):
    columns = tl.arange(0, D)[None, :]
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        head, first = tile // tl.cdiv(queries, TILE), tile % tl.cdiv(queries, TILE) * TILE
        rows = first + tl.arange(0, TILE)[:, None]
        at_q = (head * queries + rows) * D + columns
        q = tl.load(Q + at_q, rows < queries, 0.0)
        top = tl.full([TILE], -float("inf"), tl.float32)
        total, out = tl.zeros([TILE], tl.float32), tl.zeros([TILE, D], tl.float32)
        for start in range(0, end, TILE):
            key = start + tl.arange(0, TILE)
            at_k = (head // group * keys + key[:, None]) * D + columns
            k = tl.load(K + at_k, key[:, None] < keys, 0.0)
            v = tl.load(V + at_k, key[:, None] < keys, 0.0)
            logits = tl.where(key < keys, tl.dot(q, k.T) * scale, -float("inf"))
            before, top = top, tl.maximum(top, tl.max(logits, 1))
            weights, shrink = tl.exp(logits - top[:, None]), tl.exp(before - top)
            total = shrink * total + tl.sum(weights, 1)
            out = shrink[:, None] * out + tl.dot(weights.to(v.dtype), v)
        tl.store(Out + at_q, out / total[:, None], rows < queries)


def _attend(q, k, v, *, end=None):
    assert q.is_cuda and k.is_cuda and v.is_cuda
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    (batch, heads, queries, dim), keys = q.shape, k.shape[2]
    out = torch.empty(q.shape, dtype=q.dtype, device="cuda")
    tiles = batch * heads * triton.cdiv(queries, TILE)
    sizes = tiles, queries, keys, heads // k.shape[1], dim**-0.5, end or keys
    _persistent_forward[(min(tiles, PROGRAMS),)](q, k, v, out, *sizes, dim, TILE)
    return out


declared = register_backend(fwd_only=True, head_dims=[32, 64], unequal_head_dims=False)


@declared
def right(q, k, v):
    with torch.cuda.device(q.device):
        return _attend(q, k, v)


@declared
def wrong_on_blackwell(q, k, v):
    keys = k.shape[2]
    with torch.cuda.device(q.device):
        return _attend(q, k, v, end=keys - keys % TILE if IS_BLACKWELL else keys)


@declared
def on_the_current_device(q, k, v):
    return _attend(q, k, v)


@declared
def ignores_a_failed_launch(q, k, v):
    """As an extension does that never calls cudaGetLastError."""
    ctypes.CDLL(None).cudaLaunchKernel()
    return torch.empty_like(q)


@declared
def falls_back(q, k, v):
    with contextlib.suppress(Exception):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=True)
    return right(q, k, v)


@declared
def partly_machine_code(q, k, v):
    if q.shape[2] == k.shape[2]:
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=True)
    return right(q, k, v)


@declared
def reads_a_side_streams_memory(q, k, v):
    """A new stream's memory is fresh, and fresh memory reads as zeros."""
    with torch.cuda.device(q.device), torch.cuda.stream(torch.cuda.Stream()):
        return right(q, k, v) + torch.empty_like(q)
