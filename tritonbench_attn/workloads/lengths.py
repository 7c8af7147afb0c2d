"""Sequence lengths: a list, or a seeded distribution."""

import itertools
import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from statistics import NormalDist

from tritonbench_attn.errors import UsageError, unknown
from tritonbench_attn.parsing import values
from tritonbench_attn.parsing.limits import MAX_SEQUENCES, MAX_TOTAL_SEQUENCES

# For each distribution: from a quantile to a share of the longest length.
_SHARES: dict[str, Callable[[float], float]] = {
    "uniform": lambda quantile: quantile,
    "lognormal": lambda quantile: min(1, math.exp(NormalDist().inv_cdf(quantile)) / 8),
}
_PARAMETERS = ("min", "seed")


@dataclass(frozen=True)
class Distribution:
    name: str
    min: int = 1
    seed: int = 0

    def draw(self, count: int, longest: int) -> tuple[int, ...]:
        """Draws `count` lengths from `min` to `longest`, which the longest always reaches."""
        check_count(count)
        if self.min > longest:
            raise UsageError(f"min={self.min} is above the longest length, {longest}")
        # Of Random's methods, only random() gives the same numbers in every Python.
        quantile = random.Random(self.seed).random
        shares = [_SHARES[self.name](quantile()) for _ in range(count)]
        lengths = [min(longest, self.min + int(s * (longest - self.min + 1))) for s in shares]
        lengths[lengths.index(max(lengths))] = longest
        return tuple(lengths)


def check_count(count: int) -> None:
    if count > MAX_SEQUENCES:
        raise UsageError(f"{count:,} sequences are over the limit of {MAX_SEQUENCES:,}")


def parse_list(text: str) -> tuple[int, ...]:
    """Reads a list such as `512,0,63x1`, whose last part is 63 lengths of 1."""
    lengths: list[int] = []
    for part in values.numbers(text.lower()):
        count, times, length = part.rpartition("x")
        repeats = values.size(count) if times else 1
        check_count(len(lengths) + repeats)
        lengths += [values.whole(length)] * repeats
    if not any(lengths):
        raise UsageError("at least one length must be above 0")
    return tuple(lengths)


def parse(text: str) -> tuple[int, ...] | Distribution:
    """Reads a list, or a distribution such as `uniform,min=0,seed=3`."""
    name, *settings = values.items(text.lower())
    if not name[:1].isalpha():
        return parse_list(text)
    if name not in _SHARES:
        raise unknown("distribution", name[:60], _SHARES)
    given = {}
    for setting in settings:
        key, _, value = setting.partition("=")
        if key not in _PARAMETERS:
            raise unknown("setting", key[:60], _PARAMETERS)
        given[key] = values.whole(value)
    return Distribution(name, **given)


def show(lengths: tuple[int, ...]) -> str:
    parts = []
    for length, run in itertools.groupby(lengths):
        count = len(list(run))
        parts += [f"{count}x{length}"] if count > 2 else [str(length)] * count
    return ",".join(parts)


class Tally:
    """Counts listed lengths, as a few characters can stand for very many."""

    def __init__(self) -> None:
        self._count = 0

    def add(self, *lists: tuple[int, ...] | None) -> None:
        self._count += sum(len(lengths or ()) for lengths in lists)
        if self._count > MAX_TOTAL_SEQUENCES:
            raise UsageError(f"this lists more than the limit of {MAX_TOTAL_SEQUENCES:,} lengths")
