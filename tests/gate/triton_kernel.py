"""A small Triton flash attention, forward and backward, in which a named fault can be planted."""

import torch
import triton
import triton.language as tl


@triton.jit
def _logits(q, k, rows, keys, n_q, n_k, scale, left, CAUSAL: tl.constexpr, FAULT: tl.constexpr):
    distance = rows[:, None] + (n_k - n_q) - keys[None, :]
    keep = keys[None, :] < (n_k + 10000 if FAULT == "counts_padding" else n_k)
    keep = keep.broadcast_to(distance.shape)  # A branch may not change its shape.
    if CAUSAL:
        keep = keep & (distance >= (n_k - n_q if FAULT == "top_left" else 0))
    if left > 0 or (left == 0 and FAULT != "window_0_is_off"):
        keep = keep & (distance <= left)
    return tl.where(keep, tl.dot(q, tl.trans(k)) * scale, -float("inf"))


@triton.jit
def _tile(pointer, positions, length, D: tl.constexpr):
    at = pointer + positions[:, None] * D + tl.arange(0, D)[None, :]
    return at, positions[:, None] < length


@triton.jit
def _load(pointer, positions, length, D: tl.constexpr):
    at, inside = _tile(pointer, positions, length, D)
    return tl.load(at, inside, other=0.0)


@triton.jit
def _forward(
    Q, K, V, Out, Lse, n_q, n_k, group, scale, left,
    CAUSAL: tl.constexpr, D: tl.constexpr, TILE: tl.constexpr, FAULT: tl.constexpr,
):  # fmt: skip
    head, rows = tl.program_id(1), tl.program_id(0) * TILE + tl.arange(0, TILE)
    q = _load(Q + head * n_q * D, rows, n_q, D)
    peak = tl.full([TILE], -5e4 if FAULT == "finite_max" else -float("inf"), tl.float32)
    total, acc = tl.zeros([TILE], tl.float32), tl.zeros([TILE, D], tl.float32)
    for start in range(0, n_k, TILE):
        keys = start + tl.arange(0, TILE)
        k = _load(K + head // group * n_k * D, keys, n_k, D)
        v = _load(V + head // group * n_k * D, keys, n_k, D)
        x = _logits(q, k, rows, keys, n_q, n_k, scale, left, CAUSAL, FAULT)
        new_peak = tl.maximum(peak, tl.max(x, 1))
        base = tl.where(new_peak == -float("inf"), 0.0, new_peak)
        p, rescale = tl.exp(x - base[:, None]), tl.exp(peak - base)
        total = total * rescale + tl.sum(p, 1)
        acc = acc * rescale[:, None] + tl.dot(p.to(v.dtype), v)
        peak = new_peak
    at, inside = _tile(Out + head * n_q * D, rows, n_q, D)
    if FAULT == "skips_empty_rows":
        inside = inside & (total > 0)[:, None]
    tl.store(at, acc / tl.where(total == 0, 1.0, total)[:, None], inside)
    tl.store(Lse + head * n_q + rows, tl.where(total == 0, 0.0, peak + tl.log(total)), rows < n_q)


@triton.jit
def _backward(
    Q, K, V, GradOut, Lse, Delta, Dq, Dk, Dv, n_q, n_k, group, scale, left,
    CAUSAL: tl.constexpr, D: tl.constexpr, TILE: tl.constexpr, FAULT: tl.constexpr,
):  # fmt: skip
    head, keys = tl.program_id(1), tl.program_id(0) * TILE + tl.arange(0, TILE)
    k = _load(K + head // group * n_k * D, keys, n_k, D)
    v = _load(V + head // group * n_k * D, keys, n_k, D)
    dk, dv = tl.zeros([TILE, D], tl.float32), tl.zeros([TILE, D], tl.float32)
    for start in range(0, n_q, TILE):
        rows = start + tl.arange(0, TILE)
        q = _load(Q + head * n_q * D, rows, n_q, D)
        grad_out = _load(GradOut + head * n_q * D, rows, n_q, D)
        lse = tl.load(Lse + head * n_q + rows, rows < n_q, other=float("inf"))
        delta = tl.load(Delta + head * n_q + rows, rows < n_q, other=0.0)
        x = _logits(q, k, rows, keys, n_q, n_k, scale, left, CAUSAL, FAULT)
        p = tl.exp(x - lse[:, None])
        ds = (p * (tl.dot(grad_out, tl.trans(v)) - delta[:, None])).to(q.dtype)
        dv += tl.dot(tl.trans(p.to(q.dtype)), grad_out)
        dk += tl.dot(tl.trans(ds), q) * scale
        at, inside = _tile(Dq + head * n_q * D, rows, n_q, D)
        if FAULT == "dq_without_atomics":
            tl.store(at, tl.load(at, inside, other=0.0) + tl.dot(ds, k) * scale, inside)
        else:
            tl.atomic_add(at, tl.dot(ds, k) * scale, inside)
    at, inside = _tile(Dk + head // group * n_k * D, keys, n_k, D)
    if FAULT == "last_head_wins":
        tl.store(at, dk, inside)
    else:
        tl.atomic_add(at, dk, inside)
    at, inside = _tile(Dv + head // group * n_k * D, keys, n_k, D)
    tl.atomic_add(at, dv, inside)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, scale, left, causal, tile, fault):
        if fault != "assumes_contiguous":
            q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
        batch, heads, n_q, dim = q.shape
        out = torch.empty(q.shape, dtype=q.dtype, device=q.device)
        lse = torch.empty(q.shape[:3], device=None if fault == "lse_off_device" else q.device)
        ctx.sizes = n_q, k.shape[2], heads // k.shape[1], scale, left, causal, dim, tile, fault
        _forward[triton.cdiv(n_q, tile), batch * heads](q, k, v, out, lse, *ctx.sizes)
        ctx.save_for_backward(q, k, v, out, lse)
        return out

    @staticmethod
    def backward(ctx, grad_out):
        q, k, v, out, lse = ctx.saved_tensors
        delta = (grad_out.float() * out.float()).sum(3).contiguous()
        gradients = [torch.zeros(x.shape, device=q.device) for x in (q, k, v)]
        grid = triton.cdiv(k.shape[2], ctx.sizes[-2]), q.shape[0] * q.shape[1]
        _backward[grid](q, k, v, grad_out.contiguous(), lse, delta, *gradients, *ctx.sizes)
        return *(gradient.to(q.dtype) for gradient in gradients), *[None] * 5


def with_fault(fault, tile=64):
    def attention(q, k, v, *, causal=False, scale=None, window=None):
        left, right = window or (-1, -1)
        if q.shape[3] not in (16, 32, 64, 128) or v.shape[3] != q.shape[3]:
            raise NotImplementedError("the head dim must be 16, 32, 64 or 128")
        if right > 0 and not causal:
            raise NotImplementedError("a window has no right side")
        scale = q.shape[3] ** -0.5 if scale is None else scale
        return _Function.apply(q, k, v, scale, left, causal or right == 0, tile, fault)

    return attention


attention = with_fault("none")
racy = with_fault("dq_without_atomics")
