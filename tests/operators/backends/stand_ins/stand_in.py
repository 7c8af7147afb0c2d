"""Plain attention in flash-attn's conventions, to stand in for a compiled extension.

It shows that a call reaches the extension with the right arguments in the right places. It says
nothing about the real kernel. Its dropout is for the forward only: a backward draws a new mask.
"""

import itertools
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch


@dataclass
class StandIn:
    """Tensors are [B, S, H, D], or [total, H, D] where their `starts` are given."""

    scale: float | None = None
    causal: bool = False
    left: int = -1
    right: int = -1
    softcap: float = 0.0
    dropout: float = 0.0
    slopes: torch.Tensor | None = None  # [B, H]
    query_starts: torch.Tensor | None = None
    key_starts: torch.Tensor | None = None
    key_counts: torch.Tensor | None = None
    pages: torch.Tensor | None = None
    descales: tuple = (None, None, None)
    longest: tuple = (None, None)  # max_seqlen of queries and of keys
    chunk_size: int = 0

    def forward(self, q, k, v, bias=None):
        for index in (self.query_starts, self.key_starts, self.key_counts, self.pages):
            assert index is None or index.dtype == torch.int32
        assert q.stride(-1) == k.stride(-1) == v.stride(-1) == 1
        queries = _sequences(q, self.query_starts)
        keys, values = (self._keys(x) for x in (k, v))
        for parts, longest in zip((queries, keys), self.longest, strict=True):
            assert longest is None or longest >= max(map(len, parts))
        outs = [
            self._attend(b, *qkv, bias)
            for b, qkv in enumerate(zip(queries, keys, values, strict=True))
        ]
        out = torch.stack(outs) if self.query_starts is None else torch.cat(outs)
        return out.to(torch.bfloat16 if q.itemsize == 1 else q.dtype)

    def gradients(self, grad_out, *inputs):
        def differentiate():
            leaves = [x.detach().float().requires_grad_() for x in inputs]
            # The device's own autograd thread is the one that is waiting for this.
            with torch.autograd.set_multithreading_enabled(False):
                return torch.autograd.grad(self.forward(*leaves), leaves, grad_out.float())

        # Inside an operator, this thread has autograd switched off at the dispatcher.
        with ThreadPoolExecutor(1) as pool:
            found = pool.submit(differentiate).result()
        return [gradient.to(x.dtype) for gradient, x in zip(found, inputs, strict=True)]

    def write_gradients(self, grad_out, inputs, into):
        for buffer, gradient in zip(into, self.gradients(grad_out, *inputs), strict=True):
            buffer.copy_(gradient)

    def _keys(self, x):
        counts = self.key_counts
        if self.pages is None:
            rows = _sequences(x, self.key_starts)
        else:
            rows = [x[pages].flatten(0, 1) for pages in self.pages]
            counts = self.key_starts.diff() if counts is None else counts
        return rows if counts is None else [row[:n] for row, n in zip(rows, counts, strict=True)]

    def _attend(self, b, q, k, v, bias):
        q, k, v = (
            _per_head(x, None if descale is None else descale[b], q.shape[1])
            for x, descale in zip((q, k, v), self.descales, strict=True)
        )
        logits = q @ k.mT * (q.shape[-1] ** -0.5 if self.scale is None else self.scale)
        queries, keys = logits.shape[1:]
        positions = torch.arange(keys - queries, keys, device=q.device)
        back = positions[:, None] - torch.arange(keys, device=q.device)
        if self.softcap:
            logits = self.softcap * (logits / self.softcap).tanh()
        if self.slopes is not None:
            logits = logits - self.slopes[b, :, None, None] * back.abs()
        if bias is not None:
            logits = logits + bias[b]
        right = 0 if self.causal else self.right
        hidden = (back > self.left) & (self.left >= 0) | (-back > right) & (right >= 0)
        if self.chunk_size:
            chunks = torch.arange(keys, device=q.device) // self.chunk_size
            hidden = hidden | (positions[:, None] // self.chunk_size != chunks)
        hidden = hidden | logits.isneginf()
        weights = logits.masked_fill(hidden, -1e30).softmax(-1) * ~hidden
        return (torch.dropout(weights, self.dropout, train=True) @ v).transpose(0, 1)


def unread(*shape):
    """For a result that the adapters must not use, such as the log-sum-exp."""
    return torch.full(shape, math.nan, device="cuda")


def _sequences(x, starts):
    if starts is None:
        assert x.ndim == 4
        return list(x)
    assert x.ndim == 3
    return [x[start:stop] for start, stop in itertools.pairwise(starts.tolist())]


def _per_head(x, descale, heads):
    x = x.float().transpose(0, 1)
    if descale is not None:
        x = x * descale.repeat_interleave(len(x) // len(descale))[:, None, None]
    return x.repeat_interleave(heads // len(x), 0)
