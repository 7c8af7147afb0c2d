"""Which keys a query sees."""

import itertools
import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from tritonbench_attn.families.softmax.blocks import block_table
from tritonbench_attn.families.softmax.case import Case
from tritonbench_attn.user_code.loading import load_function

MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

_INDICES_AT_ONCE = 1 << 22


def key_ranges(
    case: Case, queries: int, keys: int, device: torch.device | str
) -> tuple[Tensor, Tensor]:
    """Returns the keys `first <= j < stop` that the built-in masks keep in each row.

    Each of those masks keeps one run of keys in a row, so none needs a dense matrix.
    """
    position = torch.arange(keys - queries, keys, device=device)
    first = torch.zeros_like(position)
    stop = torch.full_like(position, keys)
    if case.causal:
        stop = stop.minimum(position + 1)
    if case.prefix_len is not None:
        stop = stop.minimum((position + 1).clamp(min=min(case.prefix_len, keys)))
    if case.window:
        left, right = (min(side, queries + keys) for side in case.window)
        if left >= 0:
            first = first.maximum(position - left)
        if right >= 0:
            stop = stop.minimum(position + right + 1)
    if case.chunk_size:
        start = position - position % case.chunk_size
        first, stop = first.maximum(start), stop.minimum(start + case.chunk_size)
    if case.doc_lens:
        edges = torch.tensor([0, *itertools.accumulate(case.doc_lens)], device=device)
        document = torch.searchsorted(edges, position, right=True) - 1
        first, stop = first.maximum(edges[document]), stop.minimum(edges[document + 1])
    return first, stop.maximum(first)


def general_mask_mod(case: Case, device: torch.device) -> MaskMod:
    """Combines the prefix, document and user's masks into one flex_attention `mask_mod`."""
    parts: list[MaskMod] = []
    if (prefix := case.prefix_len) is not None:
        offset = case.seq_len_kv - case.seq_len
        parts.append(lambda b, h, row, key: (key < prefix) | (key <= row + offset))
    if case.doc_lens:
        document = torch.repeat_interleave(torch.tensor(case.doc_lens, device=device))
        parts.append(lambda b, h, row, key: document[row] == document[key])
    if case.mask_mod:
        parts.append(load_function(case.mask_mod.location))

    def keeps(b: Tensor, h: Tensor, row: Tensor, key: Tensor) -> Tensor:
        kept = parts[0](b, h, row, key)
        for part in parts[1:]:
            kept = kept & part(b, h, row, key)
        return kept

    return keeps


def over_grid(function: Callable[..., Tensor], *, takes_score: bool) -> Callable[..., Tensor]:
    """Lifts a flex function of scalars to index vectors: `([score,] b, heads, rows, keys)`.

    The result is [heads, rows, keys]. vmap, not broadcasting, is what flex_attention promises.
    """
    for axis in (3, 2, 1):
        dims = tuple(0 if index == axis else None for index in range(4))
        function = torch.vmap(function, in_dims=(0, *dims) if takes_score else dims)
    return function


def general_mask(case: Case, device: torch.device) -> Tensor:
    """Evaluates `general_mask_mod` as a dense [B or 1, Hq or 1, Sq, Sk] tensor."""
    batch, heads = (case.batch, case.n_heads) if case.mask_mod else (1, 1)
    keeps = over_grid(general_mask_mod(case, device), takes_score=False)
    grid = [torch.arange(n, device=device) for n in (heads, case.seq_len, case.seq_len_kv)]
    return torch.stack([keeps(b, *grid) for b in torch.arange(batch, device=device)])


def sparse_tensors(case: Case) -> dict[str, Tensor]:
    """Makes the key indices, tree masks and block mask, on the CPU and from the case alone."""
    tensors, generator = {}, torch.Generator().manual_seed(0)
    with torch.device("cpu"):
        if case.top_k:
            ranges = (key_ranges(case, *lengths, "cpu") for lengths in case.lengths)
            rows = [shuffled(spread(*each, case.top_k, generator), generator) for each in ranges]
            tensors["key_indices"] = by_sequence(case, rows)
        if case.tree:
            tensors["tree_mask"] = _tree_masks(case.tree, case.batch, generator)
        if case.block_size:
            tensors["block_mask"] = block_table(case, generator)
    return tensors


def spread(first: Tensor, stop: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Picks a random key from each of `count` equal parts of each row's range, as int32.

    A part that is empty gives -1, so a row with too few keys lists them all.
    """
    parts, step = [], max(1, _INDICES_AT_ONCE // count)
    for low, high in zip(first.split(step), stop.split(step), strict=True):
        edges = low[:, None] + (high - low).clamp(min=0)[:, None] * torch.arange(count + 1) // count
        widths = edges.diff()
        within = torch.randint(2**31, widths.shape, generator=generator) % widths.clamp(min=1)
        parts.append(torch.where(widths > 0, edges[:, :-1] + within, -1).int())
    return torch.cat(parts)


def shuffled(indices: Tensor, generator: torch.Generator) -> Tensor:
    return indices[:, torch.randperm(indices.shape[1], generator=generator)]


def by_sequence(case: Case, rows: list[Tensor]) -> Tensor:
    """Joins each sequence's [queries, N] into one tensor, which is packed if q is."""
    return torch.cat(rows)[None] if case.q_lens else torch.stack(rows)


def indices_of(case: Case, key_indices: Tensor, b: int) -> Tensor:
    """Takes sequence b's part out of what `by_sequence` made."""
    if case.q_lens is None:
        return key_indices[b]
    return key_indices[0].narrow(0, sum(case.q_lens[:b]), case.q_lens[b])


def sparse_mask(
    case: Case, tensors: Mapping[str, Tensor], b: int, rows: slice, keys: slice
) -> Tensor | bool:
    """Marks the [rows, keys] of sequence b that the indices and the tree both keep."""
    kept: Tensor | bool = True
    width = keys.stop - keys.start
    if case.top_k:
        columns = indices_of(case, tensors["key_indices"], b)[rows].long() - keys.start
        columns = torch.where((columns >= 0) & (columns < width), columns, width)
        listed = torch.zeros(len(columns), width + 1, dtype=torch.bool, device=columns.device)
        kept = listed.scatter_(1, columns, True)[:, :width]
    if case.tree:
        marks = tensors["tree_mask"][b, rows]
        queries, n_keys = case.lengths[b]
        node = torch.arange(keys.start, keys.stop, device=marks.device) - (n_keys - queries)
        kept = ((node < 0) | marks[:, node.clamp(min=0)]) & kept
    return kept


def _tree_masks(branching: tuple[int, ...], batch: int, generator: torch.Generator) -> Tensor:
    """Makes each sequence's tree mask, in which a node marks itself and its ancestors.

    The first sequence lists its nodes level by level. The others have orders of their own, as
    drafts do, in which a parent still comes before its children.
    """
    sizes = [math.prod(branching[:depth]) for depth in range(len(branching) + 1)]
    marks = torch.eye(sum(sizes), dtype=torch.bool)
    levels = marks.split(sizes)
    for parents, children, count in zip(levels, levels[1:], branching, strict=False):
        children |= parents.repeat_interleave(count, 0)
    delays = 1 + torch.randint(1000, (batch - 1, len(marks)), generator=generator)
    orders = (delays.double() @ marks.double().T).argsort(stable=True)
    return torch.stack([marks, *(marks[order][:, order] for order in orders)])
