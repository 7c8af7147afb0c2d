"""The causal, window and chunk fields that equal one of transformers' mask functions."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from tritonbench_attn.problem.case import Case
from tritonbench_attn.problem.masks import key_ranges
from tritonbench_attn.workloads.mask_fit import Inexpressible, runs_of
from tritonbench_attn.workloads.model_trace.weightless import has_values

# The model runs on a few tokens, but its mask function is asked about rows of a sequence this
# long. A window or a chunk that reaches past the middle row reads as none.
_KEYS = 2**21
_MIDDLE = _KEYS // 2 + 12_345

Row = Callable[[int, int], Tensor]  # from a position and a number of keys, to [1, 1, 1, keys]


def mask_fields(row: Row) -> dict[str, Any]:
    def keys_of(position: int) -> tuple[int, int]:
        try:
            keep = row(position, _KEYS)
        except (IndexError, RuntimeError):
            keep = None
        if keep is None or not has_values(keep):
            raise Inexpressible("its mask depends on its input")
        first, stop = runs_of(keep)
        return int(first), int(stop)

    first, stop = keys_of(_MIDDLE)
    causal = stop == _MIDDLE + 1
    window = (_MIDDLE - first if first else -1, stop - 1 - _MIDDLE if stop < _KEYS else -1)
    candidates: list[dict[str, Any]] = [{}, {"window": window}]
    if first:
        candidates.append({"chunk_size": max(1, first - keys_of(first - 1)[0])})
    edges = {0, 1, 2, 100, max(first - 1, 0), first, _MIDDLE, _MIDDLE + 1, _KEYS - 1}
    seen = {position: keys_of(position) for position in edges}
    if min(window) >= -1:
        for candidate in candidates:
            fields = {"causal": causal, **candidate}
            if _ranges(fields, seen) == list(seen.values()):
                return fields
    raise Inexpressible("its mask is none of causal, window or chunks")


def _ranges(fields: dict[str, Any], positions: Iterable[int]) -> list[tuple[int, int]]:
    case = Case.of(batch=1, n_heads=1, seq_len=_KEYS, d_head=1, **fields)
    ranges = torch.stack(key_ranges(case, _KEYS, _KEYS, "cpu"), dim=1)
    return [(first, stop) for first, stop in ranges[list(positions)].tolist()]
