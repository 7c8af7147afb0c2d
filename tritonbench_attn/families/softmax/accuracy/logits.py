"""Turns scaled scores into logits and a mask, for one chunk of the reference."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from tritonbench_attn.families.softmax.accuracy.precision import Precision
from tritonbench_attn.families.softmax.blocks import expanded
from tritonbench_attn.families.softmax.inputs import Inputs
from tritonbench_attn.families.softmax.masks import general_mask_mod, over_grid, sparse_mask
from tritonbench_attn.user_code.loading import load_function


@dataclass(frozen=True)
class Chunk:
    """Some rows and keys of sequence b, in whole KV groups. Scores are [heads, rows, keys]."""

    inputs: Inputs
    b: int
    heads: Tensor
    rows: slice
    keys: slice
    place: slice  # of its rows among those that are solved

    @cached_property
    def grid(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The index arguments of a flex function."""
        device = self.inputs.device
        rows, keys = (torch.arange(s.start, s.stop, device=device) for s in (self.rows, self.keys))
        return torch.tensor(self.b, device=device), self.heads, rows, keys

    @cached_property
    def distance(self) -> Tensor:
        """How far each key lies before each row's own position, as [rows, keys]."""
        _, _, rows, keys = self.grid
        n_queries, n_keys = self.inputs.case.lengths[self.b]
        return rows[:, None] + (n_keys - n_queries) - keys

    @property
    def relative_index(self) -> Tensor:
        return self.distance + (self.inputs.case.seq_len - 1)

    def dot(self, by_head: Tensor, by_kv_head: Tensor) -> Tensor:
        """Multiplies [heads, rows, n] by [KV heads, n, m], each head with its own KV head."""
        product = self._by_group(by_head) @ by_kv_head
        return product.view(*by_head.shape[:2], product.shape[-1])

    def dot_over_rows(self, scores: Tensor, by_row: Tensor) -> Tensor:
        """Returns `scores.T @ by_row`, summed over each group's heads, as [KV heads, keys, m]."""
        return self._by_group(scores).mT @ self._by_group(by_row)

    def sinks(self, like: Tensor) -> Tensor:
        """Returns the logit that has no value, as [heads, rows, 1]. Without sinks it is -inf."""
        shape = (*like.shape[:2], 1)
        if (sinks := self.inputs.tensors.get("sinks")) is None:
            return like.new_full(shape, -math.inf)
        return sinks[self.heads, None, None].to(like.dtype).expand(shape)

    def add_bias_gradients(self, into: dict[str, Tensor], by_logit: Tensor, sink: Tensor) -> None:
        """Sums a quantity of each logit into the bias or sink element that feeds it."""
        if "dbias" in into:
            rows = self.place if into["dbias"].shape[1] > 1 else slice(None)
            elements = into["dbias"][:, rows, self.keys]
            elements += by_logit.sum_to_size(elements.shape)
        elif "drelative_bias" in into:
            index = self.relative_index.flatten()
            into["drelative_bias"][:, 0].index_add_(1, index, by_logit.flatten(1))
        if "dsinks" in into:
            into["dsinks"] += sink.sum(1, keepdim=True)

    def _by_group(self, by_head: Tensor) -> Tensor:
        return torch.unflatten(by_head, 0, (-1, self.inputs.case.group_size)).flatten(1, 2)


def logits(
    chunk: Chunk, scores: Tensor, precision: Precision, *, with_slope: bool
) -> tuple[Tensor, Tensor | float]:
    """Returns the logits before masking, and their derivative with respect to `scores`."""
    case, tensors = chunk.inputs.case, chunk.inputs.tensors
    rounded = precision.intermediate
    x = scores
    slope: Tensor | float = 1.0
    if case.softcap:
        bent = rounded(torch.tanh(rounded(x / case.softcap)))
        x, slope = rounded(case.softcap * bent), 1 - bent**2
    if case.score_mod and x.numel():
        x, own_slope = _apply_score_mod(chunk, x, case.score_mod.location, with_slope)
        x, slope = rounded(x), slope * own_slope
    if case.alibi:
        slopes = tensors["alibi_slopes"][chunk.heads, None, None].to(x.dtype)
        x = rounded(x - rounded(slopes * chunk.distance.abs()))
    if case.bias == "relative":
        x = rounded(x + rounded(tensors["relative_bias"][chunk.heads][:, chunk.relative_index]))
    elif case.bias:
        bias = tensors["bias"].expand(case.batch, case.n_heads, case.seq_len, -1)
        x = rounded(x + bias[chunk.b, :, chunk.rows, chunk.keys][chunk.heads])
    return x, slope


def visible(chunk: Chunk, first: Tensor, stop: Tensor) -> Tensor:
    """Returns the mask of keys that each row sees, given the sequence's `key_ranges`."""
    keys, inputs = chunk.grid[3], chunk.inputs
    keep = (keys >= first[chunk.rows, None]) & (keys < stop[chunk.rows, None])
    keep &= sparse_mask(inputs.case, inputs.tensors, chunk.b, chunk.rows, chunk.keys)
    if size := inputs.case.block_size:
        table = inputs.tensors["block_mask"][chunk.b, chunk.heads]
        keep = keep & expanded(table, size, chunk.grid[2], keys)
    if inputs.case.mask_mod and keep.numel():
        keeps = over_grid(general_mask_mod(inputs.case, inputs.device), takes_score=False)
        return keep & keeps(*chunk.grid)
    return keep


def _apply_score_mod(
    chunk: Chunk, scores: Tensor, spec: str, with_slope: bool
) -> tuple[Tensor, Tensor | float]:
    modify = over_grid(load_function(spec), takes_score=True)
    with torch.set_grad_enabled(with_slope):
        leaf = scores.detach().requires_grad_(with_slope)
        # The function may edit its score in place, and may return another dtype.
        x = modify(leaf.clone(), *chunk.grid).to(scores.dtype)
        if not with_slope or not x.requires_grad:
            return x, 0.0
        slope = torch.autograd.grad(x.sum(), leaf, materialize_grads=True)[0]
    # A masked score can lie outside the function's domain; its weight is zero anyway.
    return x.detach(), slope.nan_to_num(0, 0, 0)
