"""The work in a case, the same for every backend: FLOPs, and bytes that must be touched."""

from collections import Counter
from dataclasses import dataclass

import torch

from tritonbench_attn.families.softmax.blocks import count_kept, expanded
from tritonbench_attn.families.softmax.case import Case
from tritonbench_attn.families.softmax.masks import (
    general_mask_mod,
    indices_of,
    key_ranges,
    over_grid,
    sparse_mask,
    sparse_tensors,
)
from tritonbench_attn.problem import DTYPE_BYTES, Mode

_MASK_CHUNK = 1 << 22


@dataclass(frozen=True)
class Work:
    case: Case
    pairs: int  # visible query-key pairs, over all heads
    keys: int  # key rows that some query sees, over all KV heads

    def flops(self, mode: Mode) -> int:
        dim, value_dim = self.case.d_head, self.case.d_head_v
        forward = 2 * self.pairs * (dim + value_dim)  # S and O
        backward = 2 * self.pairs * (3 * dim + 2 * value_dim)  # S again, dQ and dK; dP and dV
        return mode.total(forward, backward)

    def bytes(self, mode: Mode) -> int:
        case = self.case
        size = DTYPE_BYTES[case.dtype]
        key_size = 1 if case.kv_dtype else size
        rows = case.n_heads * sum(queries for queries, _ in case.lengths)
        width = case.d_head if case.v_from_k else case.d_head + case.d_head_v
        inputs = size * rows * case.d_head + key_size * self.keys * width
        inputs += self._bias_bytes()
        output = DTYPE_BYTES[case.out_dtype] * rows * case.d_head_v
        forward = inputs + output
        backward = 2 * forward  # reads the inputs, the output and its gradient; writes gradients
        return mode.total(forward, backward)

    def _bias_bytes(self) -> int:
        case = self.case
        size = DTYPE_BYTES[case.out_dtype]
        return {
            None: 0,
            "full": size * self.pairs,
            "head": size * case.n_heads * case.seq_len_kv,
            "relative": 4 * case.n_heads * (case.seq_len + case.seq_len_kv - 1),
        }[case.bias]


def count_work(case: Case, device: torch.device | str = "cpu") -> Work:
    """Counts the visible pairs and keys. A user's mask_mod is evaluated on `device`."""
    sparse = sparse_tensors(case)
    if sparse.keys() == {"block_mask"} and not case.mask_mod:
        return _count_blocks(case, sparse["block_mask"])
    if case.mask_mod or sparse.keys() - {"key_indices"}:
        return _count_by_evaluating(case, sparse, torch.device(device if case.mask_mod else "cpu"))
    if sparse:
        return _count_listed(case, sparse["key_indices"])
    pairs = keys = 0
    for lengths, times in Counter(case.lengths).items():
        first, stop = key_ranges(case, *lengths, "cpu")
        pairs += times * int((stop - first).sum())
        first, stop = first[stop > first], stop[stop > first]
        # Both ends rise with the row, so each row adds the keys past the previous row's stop.
        first[1:] = first[1:].maximum(stop[:-1])
        keys += times * int((stop - first).sum())
    return Work(case, pairs * case.n_heads, keys * case.n_heads_kv)


def _count_blocks(case: Case, table: torch.Tensor) -> Work:
    counts = [
        count_kept(case, table[b], *key_ranges(case, *lengths, "cpu"))
        for b, lengths in enumerate(case.lengths)
    ]
    return Work(case, sum(pairs for pairs, _ in counts), sum(keys for _, keys in counts))


def _count_listed(case: Case, indices: torch.Tensor) -> Work:
    """Counts a top-k case, whose indices list only keys that its other masks keep."""
    listed = (indices_of(case, indices, b).flatten() for b in range(case.batch))
    keys = sum(int((each + 1).bincount()[1:].count_nonzero()) for each in listed)
    return Work(case, int((indices >= 0).count_nonzero()) * case.n_heads, keys * case.n_heads_kv)


def _count_by_evaluating(case: Case, sparse: dict[str, torch.Tensor], device: torch.device) -> Work:
    keeps = over_grid(general_mask_mod(case, device), takes_score=False) if case.mask_mod else None
    sparse = {name: tensor.to(device) for name, tensor in sparse.items()}
    differs_by_head = keeps or case.block_size
    n_heads, n_heads_kv = (case.n_heads, case.n_heads_kv) if differs_by_head else (1, 1)
    heads = torch.arange(n_heads, device=device)
    pairs = keys = 0
    for b, (n_queries, n_keys) in enumerate(case.lengths):
        if not n_keys:
            continue
        first, stop = key_ranges(case, n_queries, n_keys, device)
        row, key = (torch.arange(n, device=device) for n in (n_queries, n_keys))
        seen = torch.zeros(n_heads, n_keys, dtype=torch.bool, device=device)
        step = max(1, _MASK_CHUNK // seen.numel())
        for rows in (slice(start, start + step) for start in range(0, n_queries, step)):
            visible = ((key >= first[rows, None]) & (key < stop[rows, None]))[None]
            visible = visible & sparse_mask(case, sparse, b, rows, slice(0, n_keys))
            if case.block_size:
                table = sparse["block_mask"][b]
                visible = visible & expanded(table, case.block_size, row[rows], key)
            if keeps:
                visible = visible & keeps(torch.tensor(b, device=device), heads, row[rows], key)
            pairs += int(visible.sum())
            seen |= visible.any(1)
        keys += int(seen.unflatten(0, (n_heads_kv, -1)).any(1).sum())
    return Work(case, pairs * (case.n_heads // n_heads), keys * (case.n_heads_kv // n_heads_kv))
