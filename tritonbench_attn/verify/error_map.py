"""Sums up where an answer is wrong, over its heads and positions."""

import math

import torch

from tritonbench_attn.results.records import ErrorMap, MapLine, Mark

_COLUMNS, _LINES = 64, 32
_NEAR = 4  # times the budget


def error_map(
    tensor: str, position_name: str, row_ratios: torch.Tensor, coordinates: torch.Tensor
) -> ErrorMap:
    """Keeps the worst heads, each with a mark for the worst row in each run of positions."""
    sequence, head, position = coordinates.long().unbind(1)
    heads = int(head.max()) + 1
    pairs, line = (sequence * heads + head).unique(return_inverse=True)
    length = int(position.max()) + 1
    step = 1 << (math.ceil(length / _COLUMNS) - 1).bit_length()  # so that cells end with tiles
    columns = math.ceil(length / step)
    cells = torch.full((len(pairs) * columns,), -1.0, dtype=torch.float64, device="cpu")
    ratios = row_ratios.double().nan_to_num(math.inf, math.inf)
    cells.scatter_reduce_(0, line * columns + position // step, ratios, "amax")
    cells = cells.view(len(pairs), columns)

    worst = cells.amax(1)
    kept = worst.argsort(descending=True, stable=True)[:_LINES].sort().values.tolist()
    lines: list[MapLine] = [
        {
            "sequence": int(pairs[index]) // heads,
            "head": int(pairs[index]) % heads,
            "marks": "".join(map(_mark, cells[index].tolist())),
        }
        for index in kept
    ]
    return {
        "tensor": tensor,
        "position_name": position_name,
        "length": length,
        "step": step,
        "lines": lines,
        "heads": len(pairs),
        "heads_over_budget": int((worst > 1).sum()),
    }


def _mark(ratio: float) -> Mark:
    if ratio < 0:
        return Mark.NOT_COMPARED
    if ratio <= 1:
        return Mark.WITHIN
    if ratio <= _NEAR:
        return Mark.NEAR
    return Mark.BEYOND if math.isfinite(ratio) else Mark.NOT_FINITE
