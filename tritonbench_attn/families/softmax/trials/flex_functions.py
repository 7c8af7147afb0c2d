"""The mask and score functions that probes pass. Most depend on every index."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from tritonbench_attn.problem import Source
from tritonbench_attn.user_code.loading import function_source

if TYPE_CHECKING:
    from torch import Tensor


def stripes(b: Tensor, h: Tensor, row: Tensor, key: Tensor) -> Tensor:
    """Hides two keys in five, unlike in row and key, and the first 128 keys from odd heads."""
    first = -(2 * row + h + 3 * b)  # of two keys in every five that are hidden
    is_kept = (key % 5 != first % 5) & (key % 5 != (first + 1) % 5)
    return is_kept & ((key >= 128) | (h % 2 == 0) | (b > 0))


def stripes_by_head(b: Tensor, h: Tensor, row: Tensor, key: Tensor) -> Tensor:
    return stripes(b * 0 + 1, h, row, key)


def stripes_by_sequence(b: Tensor, h: Tensor, row: Tensor, key: Tensor) -> Tensor:
    return stripes(b, h * 0, row, key)


def shared_stripes(b: Tensor, h: Tensor, row: Tensor, key: Tensor) -> Tensor:
    return stripes(b * 0, h * 0, row, key)


def holes(b: Tensor, h: Tensor, row: Tensor, key: Tensor) -> Tensor:
    """Leaves some rows with no key: the first, the middle ones, and some of the last."""
    return ((row + h + b) % 13 > 1) & ((row < 16) | (row >= 32)) & ((row + key) % 3 > 0)


def bend(score: Tensor, b: Tensor, h: Tensor, row: Tensor, key: Tensor) -> Tensor:
    """Changes the score by a curve, so that the backward pass has to know its slope."""
    return score + score.sin() / 2 + (row + 2 * key + h + 3 * b) % 4 / 2


@functools.cache
def source(name: str) -> Source:
    return function_source(f"{__name__}:{name}")
