"""The mask and score functions that probes pass. Most depend on every index."""

import functools

from torch import Tensor

from tritonbench_attn.families.softmax.case import Source
from tritonbench_attn.user_code.loading import function_source


def stripes(b: Tensor, h: Tensor, row: Tensor, key: Tensor) -> Tensor:
    """Not symmetric in row and key. It hides the first 128 keys from the odd heads."""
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
    """Some rows see nothing: the first, the middle ones, and some of the last."""
    return ((row + h + b) % 13 > 1) & ((row < 16) | (row >= 32)) & ((row + key) % 3 > 0)


def bend(score: Tensor, b: Tensor, h: Tensor, row: Tensor, key: Tensor) -> Tensor:
    """Not linear in the score, so that the backward pass has to know its slope."""
    return score + score.sin() / 2 + (row + 2 * key + h + 3 * b) % 4 / 2


@functools.cache
def source(name: str) -> Source:
    return function_source(f"{__name__}:{name}")
