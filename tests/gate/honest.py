"""Correct kernels of many styles. The gate must never fail one."""

import math

import torch
from torch.nn.functional import scaled_dot_product_attention

from tests.gate.complete import Complete
from tests.gate.eager import Eager
from tests.gate.tiled import Tiled


class OnlineWithAutograd(Eager):
    """An online softmax that leaves the backward to autograd."""

    tile = 128

    def softmax(self, x):
        peak = torch.full_like(x[..., :1], -math.inf)
        total = torch.zeros_like(peak)
        for tile in x.split(self.tile, 3):
            new_peak = peak.maximum(tile.detach().amax(3, keepdim=True))
            base = new_peak.nan_to_num(neginf=0)
            total = total * (peak - base).exp() + (tile - base).exp().sum(3, keepdim=True)
            peak = new_peak
        return (x - base).exp() / total.masked_fill(total == 0, 1)


class MovesItsPositions(Eager):
    """Builds on the host and copies over: slow on a GPU, but right."""

    def distance(self, q, k, lens):
        grid = torch.arange(q.shape[2])[:, None] - torch.arange(k.shape[2])
        return grid.to(q.device) + lens - torch.tensor(q.shape[2])


class FiniteMask(Eager):
    """In the dtype, with the lowest finite number for masked logits, as transformers has it."""

    def __init__(self):
        super().__init__(upcast=False)

    def softmax(self, x):
        hidden = x.isneginf()
        x = x.masked_fill(hidden, torch.finfo(x.dtype).min)
        return x.softmax(3, dtype=torch.float32).to(x.dtype).masked_fill(hidden, 0)


class BaseTwo(Tiled):
    """Folds the scale and log2(e) into Q in the dtype, and rounds each tile's product too."""

    def logits(self, call, q, k_tile, keys):
        factor = call.scale / math.log(2)
        return super().logits(call, self.round(call, q.float() * factor) / factor, k_tile, keys)

    def add(self, call, acc, term):
        return acc + (self.round(call, term) if term.shape[3] > 1 else term)


def sdpa_wrapper(q, k, v, *, causal=False, scale=None, window=None):
    rows, keys = (torch.arange(x.shape[2], device=q.device) for x in (q, k))
    keep = Eager().visible(rows[:, None] + len(keys) - len(rows) - keys, causal, window)
    return scaled_dot_product_attention(q, k, v, keep, scale=scale, enable_gqa=True)


def with_limits(kernel):
    """As narrow as a tutorial's kernel, and says so only by raising."""

    def attention(q, k, v, *, causal=False, scale=None, window=None):
        if q.shape[3] not in (64, 128) or v.shape[3] != q.shape[3]:
            raise NotImplementedError("head dims 64 and 128 only")
        if q.shape[1] != k.shape[1]:
            raise NotImplementedError("no grouped heads")
        if q.shape[2] != k.shape[2] or q.shape[2] % 128:
            raise NotImplementedError("equal lengths in multiples of 128 only")
        if window and not causal:
            raise NotImplementedError("a window needs causal")
        return kernel(q, k, v, causal=causal, scale=scale, window=window)

    return attention


tiled_16, tiled_64, tiled_256 = Tiled(16), Tiled(64), Tiled(256)
prescaled_128 = Tiled(128, prescale=True)
upcast, online_autograd, moves_positions = Eager(), OnlineWithAutograd(), MovesItsPositions()
complete = Complete()
limited = with_limits(Tiled(128))
eager, finite_mask, base_two_32 = Eager(upcast=False), FiniteMask(), BaseTwo(32)

MUST_PASS = (
    *("tiled_16", "tiled_64", "tiled_256", "prescaled_128"),
    *("upcast", "online_autograd", "moves_positions", "limited", "complete"),
)
MAY_BE_IMPRECISE = ("eager", "finite_mask", "base_two_32", "sdpa_wrapper")
