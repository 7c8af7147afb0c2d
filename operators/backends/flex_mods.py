"""The calling convention's masks and biases, as flex_attention's mask and score functions."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from .batches import cumulative
from .grids import Window, listed

Mod = Callable[..., Tensor]
BLOCK = 128  # flex_attention's default, on both sides
SMALLEST_BLOCK = 16  # the smallest tile that Triton multiplies
PAIRS_AT_ONCE = 2**26  # bounds the memory that building a block mask takes


@dataclass(frozen=True)
class Sequences:
    """Where each query row sits among the keys."""

    position: Mod  # of (b, row)
    owns: Mod | None = None  # (b, h, row, key): whether the key is in the row's sequence
    first_key: Mod | None = None  # of (row): where its sequence starts, if not at key 0

    @classmethod
    def dense(cls, queries: int, keys: int) -> Self:
        offset = keys - queries
        return cls((lambda b, row: row + offset) if offset else (lambda b, row: row))

    @classmethod
    def cached(cls, queries: int, kv_lens: Tensor) -> Self:
        offsets = kv_lens - queries
        return cls(lambda b, row: row + offsets[b], lambda b, h, row, key: key < kv_lens[b])

    @classmethod
    def packed(cls, cu_seqlens_q: Tensor, kv_lens: Tensor) -> Self:
        sequence = torch.repeat_interleave(cu_seqlens_q.diff())
        edges = cumulative(kv_lens)
        first, stop = edges[sequence], edges[sequence + 1]
        offsets = stop - cu_seqlens_q[sequence + 1]
        return cls(
            lambda b, row: row + offsets[row],
            lambda b, h, row, key: (first[row] <= key) & (key < stop[row]),
            lambda row: first[row],
        )


def sparse_mods(
    sequences: Sequences, keys: int, key_indices: Tensor | None, tree_mask: Tensor | None
) -> Iterator[Mod]:
    """Top-k and a tree, as tables to look a pair up in."""
    if key_indices is not None:
        if sequences.first_key:
            first = sequences.first_key(
                torch.arange(key_indices.shape[1], device=key_indices.device)
            )
            key_indices = torch.where(key_indices < 0, -1, key_indices + first[:, None])
        table = listed(key_indices, keys).contiguous()
        yield lambda b, h, row, key: table[b, row, key]
    if tree_mask is not None:
        last = tree_mask.shape[2] - 1

        def in_the_tree(b: Tensor, h: Tensor, row: Tensor, key: Tensor) -> Tensor:
            node = key - (sequences.position(b, row) - row)
            return (node < 0) | tree_mask[b, row, node.clamp(0, last)]

        yield in_the_tree


def in_a_kept_block(table: Tensor, size: int) -> Mod:
    return lambda b, h, row, key: table[b, h, row // size, key // size]


def block_for(block_size: int | None) -> int:
    """Chooses the BlockMask's block: if it can, one that a case's block holds a whole number of."""
    common = math.gcd(block_size or BLOCK, BLOCK)
    return common if common >= SMALLEST_BLOCK else BLOCK


def combined_mask(
    sequences: Sequences, sides: Window, chunk_size: int | None, *mask_mods: Mod | None
) -> Mod | None:
    (left, right), position = sides, sequences.position
    parts = [part for part in (sequences.owns, *mask_mods) if part]
    if left >= 0:
        parts.append(lambda b, h, row, key: key >= position(b, row) - left)
    if right == 0:
        parts.append(lambda b, h, row, key: key <= position(b, row))
    elif right > 0:
        parts.append(lambda b, h, row, key: key <= position(b, row) + right)
    if chunk_size:

        def in_its_chunk(b: Tensor, h: Tensor, row: Tensor, key: Tensor) -> Tensor:
            first = sequences.first_key(row) if sequences.first_key else 0
            own = position(b, row) - first
            return (own >= 0) & (own // chunk_size == (key - first) // chunk_size)

        parts.append(in_its_chunk)
    return functools.reduce(_both, parts) if parts else None


def combined_score(
    sequences: Sequences,
    queries: int,
    softcap: float | None,
    score_mod: Mod | None,
    alibi_slopes: Tensor | None,
    bias: Tensor | None,
    relative_bias: Tensor | None,
) -> Mod | None:
    if all(part is None for part in (softcap, score_mod, alibi_slopes, bias, relative_bias)):
        return None
    position = sequences.position
    varies = [] if bias is None else [size > 1 for size in bias.shape]

    def modified(score: Tensor, b: Tensor, h: Tensor, row: Tensor, key: Tensor) -> Tensor:
        if softcap is not None:
            score = softcap * torch.tanh(score / softcap)
        if score_mod is not None:
            score = score_mod(score, b, h, row, key)
        if alibi_slopes is not None:
            score = score - alibi_slopes[h] * (position(b, row) - key).abs()
        if bias is not None:
            index = zip((b, h, row, key), varies, strict=True)
            score = score + bias[tuple(i if is_used else i * 0 for i, is_used in index)]
        if relative_bias is not None:
            # Only the unused slots of a cache lie below zero.
            distance = (position(b, row) - key + (queries - 1)).clamp(min=0)
            score = score + relative_bias[h, distance]
        return score

    return modified


def block_mask(
    mask_mod: Mod,
    batch: int,
    heads: int,
    queries: int,
    keys: int,
    device: torch.device,
    block: int = BLOCK,
) -> Any:
    """create_block_mask, a few rows at a time: it evaluates every pair in memory."""
    from torch.nn.attention.flex_attention import BlockMask, create_block_mask

    def for_rows(start: int, stop: int) -> list[Tensor]:
        def shifted(b: Tensor, h: Tensor, row: Tensor, key: Tensor) -> Tensor:
            return mask_mod(b, h, row + start, key)

        part: Any = create_block_mask(
            shifted, batch, heads, stop - start, keys, device=device, BLOCK_SIZE=block
        )
        return [part.kv_num_blocks, part.kv_indices, part.full_kv_num_blocks, part.full_kv_indices]

    step = block * max(1, PAIRS_AT_ONCE // (batch * heads * block * keys))
    parts = [for_rows(start, min(start + step, queries)) for start in range(0, queries, step)]
    tables = [torch.cat(column, 2) for column in zip(*parts, strict=True)]
    for dim in (0, 1):  # what sequences or heads share is stored once, as its users would
        if all((table == table.narrow(dim, 0, 1)).all() for table in tables):
            tables = [table.narrow(dim, 0, 1).clone() for table in tables]
    counts, indices, full_counts, full_indices = tables
    return BlockMask.from_kv_blocks(
        counts,
        indices,
        full_counts,
        full_indices,
        BLOCK_SIZE=block,
        mask_mod=mask_mod,
        seq_lengths=(queries, keys),
    )


def _both(first: Mod, second: Mod) -> Mod:
    return lambda b, h, row, key: first(b, h, row, key) & second(b, h, row, key)
