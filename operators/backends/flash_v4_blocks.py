"""A block mask as the lists of tiles that flash-attn 4 visits.

`family` is the GPU's major version: 9 for an H100.
"""

import importlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tritonbench_attn import Case, annotate

from .grids import Window

Tile = tuple[int, int]  # its queries and its keys


def why_no_blocks(case: Case, family: int) -> Iterator[str]:
    """A tile is kept or dropped whole, so it must not span two blocks."""
    assert case.block_size
    multiple = 64
    if family in (10, 11):
        multiple = 128 if case.seq_len <= 128 else 256
    if case.block_size % multiple:
        yield f"on this GPU, its tiles need a --block-size that is a multiple of {multiple}"


def why_no_block_backward(
    family: int, block_size: int, d_head: int, *, deterministic: bool
) -> Iterator[str]:
    if family == 12:
        yield "a block mask"
    elif deterministic:
        yield "a block mask in deterministic mode"
    elif family in (10, 11) and d_head == 192 and block_size % 256:
        yield "head dim 192, unless --block-size is a multiple of 256"


@dataclass(frozen=True)
class Blocks:
    """A block mask, and the band and lengths that cut through its blocks."""

    table: Tensor
    size: int
    sides: Window
    queries: int
    keys: int
    kv_lens: Tensor | None = None

    def for_forward(self, family: int, d_head: int) -> Any:
        tile = self._tile(family, d_head, widest=128)
        annotate(block_lists=f"{tile[0]}x{tile[1]}")
        return _sparse_tensors(*self._cut_and_whole(tile), tile)

    def for_backward(self, family: int, d_head: int) -> Any:
        """Lists the tiles of queries that see each tile of keys."""
        tile = self._tile(family, d_head, widest=256)
        cut, whole = self._cut_and_whole(tile)
        return _sparse_tensors(cut.mT, whole.mT, tile)

    def _tile(self, family: int, d_head: int, widest: int) -> Tile:
        if family in (10, 11):
            return 256, math.gcd(self.size, widest)
        side = math.gcd(self.size, 128)
        return side, side if d_head <= 128 else 64

    def _cut_and_whole(self, tile: Tile) -> tuple[Tensor, Tensor]:
        """Finds the kept tiles in which some pairs are visible, and those in which all are.

        The kernel may apply no mask at all to a whole tile, and visits every tile that is listed.
        """
        device = self.table.device
        first_row = torch.arange(0, self.queries, tile[0], device=device)[:, None]
        first_key = torch.arange(0, self.keys, tile[1], device=device)
        kept = self.table[:, :, first_row // self.size, first_key // self.size]

        lengths = self.keys if self.kv_lens is None else self.kv_lens[:, None, None, None]
        first_position = first_row + lengths - self.queries
        last_position = (first_row + tile[0]).clamp(max=self.queries) - 1 + lengths - self.queries
        last_key = first_key + tile[1] - 1
        seen = kept & (first_key < lengths)
        whole = kept & (last_key < lengths)
        left, right = self.sides
        if left >= 0:
            seen &= last_key >= first_position - left
            whole &= first_key >= last_position - left
        if right >= 0:
            seen &= first_key <= last_position + right
            whole &= last_key <= first_position + right
        return seen & ~whole, whole


def _sparse_tensors(cut: Tensor, whole: Tensor, tile: Tile) -> Any:
    for dim in (0, 1):  # it packs a group's heads into one tile only if they share their lists
        if all((tiles == tiles.narrow(dim, 0, 1)).all() for tiles in (cut, whole)):
            cut, whole = cut.narrow(dim, 0, 1), whole.narrow(dim, 0, 1)
    library = importlib.import_module("flash_attn.cute.block_sparsity")
    return library.BlockSparseTensorsTorch(*_listed(cut), *_listed(whole), block_size=tile)


def _listed(tiles: Tensor) -> tuple[Tensor, Tensor]:
    """Gives each row's count and indices. They ascend: only the last is checked for the end."""
    indices = tiles.to(torch.int8).argsort(dim=3, descending=True, stable=True)
    counts = tiles.sum(3)
    # The library needs a last stride of 1 even on an axis of length 1, which `contiguous` skips.
    return (
        counts.to(torch.int32, memory_format=torch.contiguous_format),
        indices.to(torch.int32, memory_format=torch.contiguous_format),
    )
