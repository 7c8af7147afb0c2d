"""The causal, window and chunk fields that equal one of transformers' mask functions."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from tritonbench_attn.families.softmax.case import Case
from tritonbench_attn.families.softmax.mask_fit import Inexpressible, runs_of
from tritonbench_attn.families.softmax.masks import key_ranges
from tritonbench_attn.models.trace.weightless import has_values

_FAR = 2**21  # keys: twice the widest window or chunk that can be told from none

MaskRow = Callable[[int, int], Tensor]  # from a position and a number of keys, to [1, 1, 1, keys]


def mask_fields(row: MaskRow, tokens: int, local_size: int | None) -> dict[str, Any]:
    """Finds the fields that equal a mask function, if possible on a far longer sequence."""
    try:
        fields = _fit(row, _FAR)
    except (IndexError, RuntimeError):  # it looks up each token, to see if it is an image's
        fields = _fit(row, tokens)
    if local_size and fields.keys() == {"causal"}:
        raise Inexpressible(f"its window or chunk of {local_size} does not show in its mask")
    return fields


def _fit(row: MaskRow, keys: int) -> dict[str, Any]:
    def keys_of(position: int) -> tuple[int, int]:
        if not has_values(keep := row(position, keys)):
            raise Inexpressible("its mask depends on its weights")
        first, stop = runs_of(keep)
        return int(first), int(stop)

    middle = keys // 2 + keys // 101  # at no round number
    first, stop = keys_of(middle)
    window = (middle - first if first else -1, stop - 1 - middle if stop < keys else -1)
    candidates: list[dict[str, Any]] = [{}, {"window": window}]
    if first:
        candidates.append({"chunk_size": max(1, first - keys_of(first - 1)[0])})
    edges = {0, 1, keys // 7, max(first - 1, 0), first, middle, keys - 1}
    seen = {position: keys_of(position) for position in edges}
    if first <= middle < stop:
        for candidate in candidates:
            fields = {"causal": stop == middle + 1, **candidate}
            if _ranges(fields, keys, seen) == list(seen.values()):
                return fields
    raise Inexpressible("its mask is none of causal, window or chunks")


def _ranges(fields: dict[str, Any], keys: int, positions: Iterable[int]) -> list[tuple[int, int]]:
    case = Case.of(batch=1, n_heads=1, seq_len=keys, d_head=1, **fields)
    ranges = torch.stack(key_ranges(case, keys, keys, "cpu"), dim=1)
    return [(first, stop) for first, stop in ranges[list(positions)].tolist()]
