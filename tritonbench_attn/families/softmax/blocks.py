"""Block-sparse attention: the table of blocks that are kept, and the mask that it stands for."""

import math

import torch
from torch import Tensor

from tritonbench_attn.families.softmax.case import Case


def block_table(case: Case, generator: torch.Generator, *, is_awkward: bool = False) -> Tensor:
    """Draws `block_mask` on the CPU. Each row keeps its share of blocks, its own among them.

    An awkward table also has rows that are empty or full, and a column that no row keeps.
    """
    assert case.block_size and case.block_density
    rows, columns = (math.ceil(n / case.block_size) for n in (case.seq_len, case.seq_len_kv))
    batch, heads = {
        None: (case.batch, case.n_heads),
        "group": (case.batch, case.n_heads_kv),
        "all": (1, 1),
    }[case.block_sharing]
    with torch.device("cpu"):
        scores = torch.rand(batch, heads, rows, columns, generator=generator)
        row = torch.arange(rows)
        offset = min(keys for _, keys in case.lengths) - case.seq_len
        own = (row + offset // case.block_size).clamp(0, columns - 1)
        scores[:, :, row, own] = 2
        count = max(1, round(case.block_density * columns))
        table = torch.zeros_like(scores, dtype=torch.bool)
        table.scatter_(3, scores.topk(count).indices, True)
        if is_awkward:
            table = _made_awkward(table, generator)
    return table.repeat_interleave(case.n_heads // heads, 1).repeat(case.batch // batch, 1, 1, 1)


def _made_awkward(table: Tensor, generator: torch.Generator) -> Tensor:
    """Changes all rows but the very first, so that some row always sees a key."""
    kind = torch.randint(8, (*table.shape[:3], 1), generator=generator)
    kind[0, 0, 0] = -1
    flipped = torch.rand(table.shape, generator=generator) < 0.3
    table = torch.where(kind >= 4, table ^ flipped, table)  # so that the rows' counts differ
    table = (table | (kind == 0)) & (kind != 1)
    if table.shape[3] > 3:
        table[-1, -1, 1:, 1] = False
    return table


def expanded(table: Tensor, size: int, rows: Tensor, keys: Tensor) -> Tensor:
    """Turns a [heads, blocks of rows, blocks of keys] table into [heads, rows, keys]."""
    return table[:, rows // size][:, :, keys // size]


def count_kept(case: Case, table: Tensor, first: Tensor, stop: Tensor) -> tuple[int, int]:
    """Counts one sequence's visible pairs, and the keys that some row of a group sees.

    `first` and `stop` are its `key_ranges`. No matrix of all its pairs is made.
    """
    assert case.block_size
    size, pairs = case.block_size, 0
    edges = torch.arange(table.shape[2] + 1, device="cpu") * size
    by_group = table.unflatten(0, (case.n_heads_kv, -1)).any(1)
    keys = torch.arange(case.seq_len_kv, device="cpu")
    seen = torch.zeros(case.n_heads_kv, len(keys), dtype=torch.bool, device="cpu")
    for block, (low, high) in enumerate(zip(first.split(size), stop.split(size), strict=True)):
        overlaps = high[:, None].minimum(edges[1:]) - low[:, None].maximum(edges[:-1])
        pairs += int((table[:, block].sum(0) * overlaps.clamp(min=0).sum(0)).sum())
        is_in_range = ((keys >= low[:, None]) & (keys < high[:, None])).any(0)
        seen |= by_group[:, block, keys // size] & is_in_range
    return pairs, int(seen.sum())
