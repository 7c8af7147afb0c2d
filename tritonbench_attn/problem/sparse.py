"""The masks that are given as tensors: top-k's key indices, and a tree of draft tokens."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from tritonbench_attn.problem.case import Case
from tritonbench_attn.problem.masks import key_ranges

_INDICES_AT_ONCE = 1 << 22


def sparse_tensors(case: Case) -> dict[str, Tensor]:
    """On the CPU. They follow from the case alone, so that its FLOPs and bytes do too."""
    tensors, generator = {}, torch.Generator().manual_seed(0)
    with torch.device("cpu"):
        if case.top_k:
            ranges = (key_ranges(case, *lengths, "cpu") for lengths in case.lengths)
            rows = [shuffled(spread(*each, case.top_k, generator), generator) for each in ranges]
            tensors["key_indices"] = by_sequence(case, rows)
        if case.tree:
            tensors["tree_mask"] = _tree_masks(case.tree, case.batch, generator)
    return tensors


def spread(first: Tensor, stop: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """int32 [rows, count]: a random key from each of `count` equal parts of a row's range.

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
    """Each sequence's [queries, N] as one tensor, which is packed if q is."""
    return torch.cat(rows)[None] if case.q_lens else torch.stack(rows)


def indices_of(case: Case, key_indices: Tensor, b: int) -> Tensor:
    """The inverse of `by_sequence`."""
    if case.q_lens is None:
        return key_indices[b]
    return key_indices[0].narrow(0, sum(case.q_lens[:b]), case.q_lens[b])


def sparse_mask(
    case: Case, tensors: Mapping[str, Tensor], b: int, rows: slice, keys: slice
) -> Tensor | bool:
    """[rows, keys] of sequence b: true where the indices and the tree both keep a key."""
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
    """Each node marks itself and its ancestors.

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
