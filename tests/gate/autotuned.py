"""Forward-only Triton kernels with faults that one configuration, or only a GPU, would show."""

import torch
import triton
import triton.language as tl
from triton.language import exp  # bound before the interpreter replaces it

from tests.gate import triton_kernel
from tritonbench_attn import register_backend


def kernel_with(*configs):
    tuned = [triton.Config({"ROWS": m, "KEYS": n}, num_stages=stages) for m, n, stages in configs]

    @triton.autotune(tuned, key=[])
    @triton.jit
    def forward(
        Q, K, V, Out, n_q, n_k, scale,
        CAUSAL: tl.constexpr, D: tl.constexpr, FAULT: tl.constexpr,
        ROWS: tl.constexpr, KEYS: tl.constexpr,
    ):  # fmt: skip
        head, rows = tl.program_id(1), tl.program_id(0) * ROWS + tl.arange(0, ROWS)
        at, inside = triton_kernel._tile(Q + head * n_q * D, rows, n_q, D)
        q = tl.load(at, inside)  # these lanes reach no result
        peak = tl.full([ROWS], -float("inf"), tl.float32)
        total, acc = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, D], tl.float32)
        stop = n_k
        if CAUSAL:
            stop = min(n_k, (tl.program_id(0) + 1) * ROWS + n_k - n_q)
            if FAULT == "wide_keys" and KEYS > ROWS and stop < n_k:
                stop = stop // KEYS * KEYS
        if FAULT == "changes_type":
            total = 0.0
        for start in range(0, stop, KEYS):
            keys = start + tl.arange(0, KEYS)
            k = triton_kernel._load(K + head * n_k * D, keys, n_k, D)
            at_v, has_v = triton_kernel._tile(V + head * n_k * D, keys, n_k, D)
            if FAULT == "needs_zeros":  # noqa: SIM108
                v = tl.load(at_v, has_v)
            else:
                v = tl.load(at_v, has_v, other=0.0)
            x = triton_kernel._logits(q, k, rows, keys, n_q, n_k, scale, -1, CAUSAL, "none")
            if FAULT == "assembly" and CAUSAL:
                x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
            if FAULT == "overruns" and CAUSAL:
                x = x + tl.load(Q - 1)
            if FAULT == "breaks" and CAUSAL and start > n_k:
                break
            new_peak = tl.maximum(peak, tl.max(x, 1), tl.PropagateNan.ALL)
            base = tl.where(new_peak == -float("inf"), 0.0, new_peak)
            p, rescale = exp(x - base[:, None]), exp(peak - base)
            total = total * rescale + tl.sum(p, 1)
            acc = acc * rescale[:, None] + tl.dot(p.to(v.dtype), v)
            peak = new_peak
        at, inside = triton_kernel._tile(Out + head * n_q * D, rows, n_q, D)
        tl.store(at, acc / tl.where(total == 0, 1.0, total)[:, None], inside)

    return forward


def with_fault(fault, *configs, dims=(64,)):
    forward = kernel_with(*configs or [(128, 128, 2)])
    if fault == "thin_tile":
        tile = {"ROWS": lambda _: 64, "KEYS": lambda given: 8 if given["n_k"] == 257 else 64}
        forward = triton.heuristics(tile)(forward.fn)

    def attention(q, k, v, *, causal=False):
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
        (batch, heads, n_q, dim), out = q.shape, torch.empty_like(q)
        with torch.cuda.device(q.device if q.is_cuda else -1):
            forward[lambda meta: (triton.cdiv(n_q, meta["ROWS"]), batch * heads)](
                q, k, v, out, n_q, k.shape[2], dim**-0.5, causal, dim, fault
            )
        return out

    limits = {"fwd_only": True, "gqa": False, "head_dims": dims, "unequal_head_dims": False}
    return attention, limits


def __getattr__(name):
    """Registers only the one that --kernel asks for."""
    if name not in KERNELS:
        raise AttributeError(name)
    attention, limits = with_fault(*KERNELS[name], dims=(64, 256) if "wide" in name else (64,))
    globals()[name] = register_backend(attention, name=name, **limits)
    return attention


TILES = (128, 128, 2), (128, 64, 2), (64, 128, 2), (64, 64, 2)
TOO_LARGE = (64, 256, 8)  # for an A10's 99 KiB
KERNELS = {
    "right": ("none", *TILES),
    "one_bad_tile": ("wide_keys", *TILES),
    "bad_tile_too_large": ("wide_keys", TOO_LARGE, (64, 64, 2)),
    "all_too_large": ("none", TOO_LARGE),
    "fits_only_hopper": ("none", (64, 256, 3)),
    "too_wide": ("none", (64, 128, 4)),
    "thin_tile": ("thin_tile",),
    "changes_type": ("changes_type",),
    "needs_zeros": ("needs_zeros",),
    "assembly": ("assembly",),
    "overruns": ("overruns",),
    "breaks": ("breaks",),
}
