"""Masks and biases as dense tensors, for kernels that cannot work them out for themselves."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from .batches import Batch

Window = tuple[int, int]
EVERYTHING: Window = (-1, -1)
CAUSAL: Window = (-1, 0)


def band(causal: bool, window: Window | None, queries: int, keys: int) -> Window:
    """`causal` and `window` as one window. A side that hides nothing is -1."""
    left, right = window or EVERYTHING
    right = 0 if causal else right
    return (-1 if left >= keys - 1 else left, -1 if right >= queries - 1 else right)


def listed(key_indices: Tensor, keys: int) -> Tensor:
    """[..., N] as [..., keys]: true at each index."""
    shape = (*key_indices.shape[:-1], 1 + keys)  # the first column takes each -1
    kept = torch.zeros(shape, dtype=torch.bool, device=key_indices.device)
    return kept.scatter_(-1, key_indices.long() + 1, True)[..., 1:]


def expanded_blocks(batch: Batch, block_mask: Tensor, block_size: int) -> Tensor:
    """What a block mask keeps of a batch, as [B, H, Sq, Sk]."""
    rows, keys = (torch.arange(n, device=block_mask.device) for n in (batch.queries, batch.keys))
    return block_mask[batch.sequences, :, rows[:, None] // block_size, keys // block_size]


def sparse_masks(
    batch: Batch, key_indices: Tensor | None, tree_mask: Tensor | None, cu_seqlens_q: Tensor | None
) -> Iterator[Tensor]:
    """What top-k and a tree each keep of a batch, as [B, 1, Sq, Sk]."""
    if key_indices is not None and cu_seqlens_q is not None:
        start, stop = cu_seqlens_q[[batch.sequences.start, batch.sequences.stop]].tolist()
        rows = key_indices[0, start:stop].unflatten(0, (batch.size, batch.queries))
        yield listed(rows, batch.keys)[:, None]
    elif key_indices is not None:
        yield listed(key_indices[batch.sequences], batch.keys)[:, None]
    if tree_mask is not None:
        cache = (batch.keys - batch.queries, 0)
        yield torch.nn.functional.pad(tree_mask[batch.sequences, None], cache, value=True)


@dataclass(frozen=True)
class Grid:
    """What masks and biases do to every query-key pair of a batch."""

    batch: Batch
    device: torch.device
    causal: bool = False
    window: Window | None = None
    mask: Tensor | None = None
    alibi_slopes: Tensor | None = None
    bias: Tensor | None = None
    relative_bias: Tensor | None = None
    chunk_size: int | None = None

    @property
    def band(self) -> Window:
        return band(self.causal, self.window, self.batch.queries, self.batch.keys)

    @property
    def is_only_a_band(self) -> bool:
        others = (self.mask, self.alibi_slopes, self.bias, self.relative_bias, self.chunk_size)
        return all(other is None for other in others)

    def hidden(self) -> Tensor | None:
        """True for the pairs that are masked out; None if there is no mask."""
        hidden = None if self.mask is None else ~self.batch.crop(self.mask)
        if self.band == EVERYTHING and not self.chunk_size:
            return hidden
        (left, right), queries, keys = self.band, self.batch.queries, self.batch.keys
        kept = torch.ones(queries, keys, dtype=torch.bool, device=self.device)
        if right >= 0:
            kept = kept.tril(keys - queries + right)
        if left >= 0:
            kept = kept.triu(keys - queries - left)
        if self.chunk_size:
            positions = torch.arange(keys - queries, keys, device=self.device)
            chunks = torch.arange(keys, device=self.device) // self.chunk_size
            kept &= positions[:, None] // self.chunk_size == chunks
        return ~kept if hidden is None else hidden | ~kept

    def biases(self, dtype: torch.dtype) -> list[Callable[[], Tensor]]:
        """The terms to add to the logits. Learnable ones are read afresh at each call."""
        terms: list[Callable[[], Tensor]] = []
        if self.alibi_slopes is not None:
            alibi = (-self.alibi_slopes[None, :, None, None] * self._distance().abs()).to(dtype)
            terms.append(lambda: alibi)
        if (bias := self.bias) is not None:
            terms.append(lambda: self.batch.crop(bias).to(dtype))
        if (relative_bias := self.relative_bias) is not None:
            index = self._distance() + (self.batch.queries - 1)
            terms.append(lambda: relative_bias[None, :, index].to(dtype))
        return terms

    def additive(self, dtype: torch.dtype) -> Callable[[], Tensor | None]:
        """All biases in one tensor, with -inf for masked pairs. What is constant is built now."""
        terms = self.biases(dtype)
        if (hidden := self.hidden()) is not None:
            mask = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -math.inf)
            terms.append(lambda: mask)

        def total() -> Tensor | None:
            return sum((term() for term in terms[1:]), start=terms[0]()) if terms else None

        if self.bias is not None or self.relative_bias is not None:
            return total
        constant = total()
        return lambda: constant

    def _distance(self) -> Tensor:
        """p - j, as [Sq, Sk]."""
        queries, keys = self.batch.queries, self.batch.keys
        positions = torch.arange(keys - queries, keys, device=self.device)
        return positions[:, None] - torch.arange(keys, device=self.device)
