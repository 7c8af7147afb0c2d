"""Honest flash attention in PyTorch, in small steps so that a fault can replace just one."""

import math
from types import SimpleNamespace

import torch


class Tiled:
    """An online softmax over tiles of keys, and a backward that rebuilds P from the log-sum-exp.

    Accumulators are fp32; P and dS are rounded to the dtype, as they are for tensor cores.
    """

    first_max = -math.inf

    def __init__(self, tile=64, prescale=False):
        """With `prescale`, Q is rounded once it has been multiplied by the scale, times that."""
        self.tile, self.prescale = tile, prescale

    def __call__(
        self, q, k, v, *, causal=False, scale=None, window=None, softcap=None,
        alibi_slopes=None, sinks=None, kv_lens=None, return_lse=False,
    ):  # fmt: skip
        lens = torch.full((len(k),), k.shape[2], device=q.device) if kv_lens is None else kv_lens
        call = SimpleNamespace(
            causal=causal,
            scale=q.shape[3] ** -0.5 if scale is None else scale,
            window=window or (-1, -1),
            softcap=softcap,
            slopes=alibi_slopes,
            lens=lens[:, None, None, None],
            dtype=q.dtype,
            is_backward=False,
        )
        out, lse = _Function.apply(self, call, q, k, v, sinks)
        return (out, self.reported(lse[..., 0])) if return_lse else out

    def forward(self, call, q, k, v, sinks):
        peak = q.new_full((*q.shape[:3], 1), self.first_max, dtype=torch.float32)
        total = torch.zeros_like(peak)
        acc = q.new_zeros((*q.shape[:3], v.shape[3]), dtype=torch.float32)
        if sinks is not None:
            peak, total = total + sinks[:, None, None], total + 1
        for start in self.starts(call, k):
            keys, k_tile, v_tile = self.load(call, q, k, v, start)
            x, _ = self.logits(call, q, k_tile, keys)
            new_peak = self.new_peak(peak, x, start)
            base = self.finite(new_peak)
            p, rescale = (x - base).exp(), (peak - base).exp()
            total = self.add(call, total * rescale, p.sum(3, keepdim=True))
            acc = self.add(call, self.rescaled(acc, rescale), self.round(call, p) @ v_tile)
            peak = new_peak
        return self.store(call, acc / self.nonzero(total)), peak + total.log()

    def backward(self, call, q, k, v, sinks, out, lse, grad_out):
        grad_out, lse = grad_out.float(), self.finite(lse)
        delta = (grad_out * out.float()).sum(3, keepdim=True)
        dq, dk, dv = torch.zeros_like(q, dtype=torch.float32), self.blank(k), self.blank(v)
        for start in self.starts(call, k):
            keys, k_tile, v_tile = self.load(call, q, k, v, start)
            x, slope = self.logits(call, q, k_tile, keys)
            p = (x - lse).exp()
            ds = self.round(call, p * (grad_out @ v_tile.mT - delta) * slope)
            dq = self.add(call, dq, ds @ k_tile * call.scale)
            tile = slice(start, start + self.tile)
            count = dk[:, :, tile].shape[2]
            dk_tile = self.over_rows(call, ds, q.float()) * call.scale
            dv_tile = self.over_rows(call, self.round(call, p), grad_out)
            dk[:, :, tile] = self.by_kv_head(dk_tile, k)[:, :, :count]
            dv[:, :, tile] = self.by_kv_head(dv_tile, k)[:, :, :count]
        dsinks = None if sinks is None else self.sink_gradient(sinks, lse, delta)
        return dq.to(q.dtype), dk, dv, dsinks

    def starts(self, call, k):
        return range(0, k.shape[2], self.tile)

    def load(self, call, q, k, v, start):
        """A whole tile for each query head, with zeros past each sequence's end."""
        keys = torch.arange(start, start + self.tile, device=q.device)
        index, used = keys.clamp(max=k.shape[2] - 1), keys[:, None] < call.lens
        tiles = (self.zeroed(x[:, :, index].float(), used) for x in (k, v))
        return keys, *(x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in tiles)

    def zeroed(self, tile, used):
        return torch.where(used, tile, 0)

    def logits(self, call, q, k_tile, keys):
        if self.prescale:
            x = (
                self.round(call, q.float() * (call.scale * self.prescale))
                @ k_tile.mT
                / self.prescale
            )
        else:
            x = q.float() @ k_tile.mT * call.scale
        slope = 1
        if call.softcap:
            x, slope = self.cap(x, call.softcap)
        rows = torch.arange(q.shape[2], device=q.device)
        distance = self.distance(call, rows[:, None] - q.shape[2], keys)
        if call.slopes is not None:
            x = x - call.slopes[:, None, None] * distance.abs()
        return self.hide(x, self.visible(call, distance) & self.in_length(call, keys)), slope

    def cap(self, x, softcap):
        bent = torch.tanh(x / softcap)
        return softcap * bent, 1 - bent**2

    def distance(self, call, rows_from_end, keys):
        return rows_from_end + call.lens - keys

    def visible(self, call, distance):
        left, right = call.window
        right = 0 if call.causal else right
        return ((distance <= left) | (left < 0)) & ((distance >= -right) | (right < 0))

    def in_length(self, call, keys):
        return keys < call.lens

    def hide(self, x, keep):
        return x.masked_fill(~keep, -math.inf)

    def new_peak(self, peak, x, start):
        return peak.maximum(x.amax(3, keepdim=True))

    def finite(self, peak):
        return peak.masked_fill(peak.isneginf(), 0)

    def nonzero(self, total):
        return total.masked_fill(total == 0, 1)

    def rescaled(self, acc, rescale):
        return acc * rescale

    def add(self, call, acc, term):
        return acc + term

    def over_rows(self, call, scores, by_row):
        return scores.mT @ by_row

    def round(self, call, x):
        return x.to(call.dtype).float()

    def store(self, call, out):
        return out.to(call.dtype)

    def blank(self, like):
        return torch.empty(like.shape, dtype=like.dtype, device=like.device)

    def by_kv_head(self, gradient, k):
        return gradient.unflatten(1, (k.shape[1], -1)).sum(2)

    def sink_gradient(self, sinks, lse, delta):
        return -((sinks[:, None, None] - lse).exp() * delta).sum((0, 2, 3))

    def reported(self, lse):
        return lse.clone()


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx, kernel, call, *inputs):
        out, lse = kernel.forward(call, *inputs)
        ctx.kernel, ctx.call = kernel, SimpleNamespace(**vars(call) | {"is_backward": True})
        ctx.save_for_backward(*inputs, out, lse)
        ctx.mark_non_differentiable(lse)
        return out, lse

    @staticmethod
    def backward(ctx, grad_out, _):
        return None, None, *ctx.kernel.backward(ctx.call, *ctx.saved_tensors, grad_out)
