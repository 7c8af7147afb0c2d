"""Finds which quantity of a case a number in the kernel's code stands for."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

from tritonbench_attn.errors import UsageError
from tritonbench_attn.gate.axis import Quantity
from tritonbench_attn.problem import BaseCase
from tritonbench_attn.tracing.trace import IN_TILES, Comparison

LEFT, RIGHT = 0, 2  # the fields of a `Comparison`
_TILES = [2**n for n in range(4, 14)]
_MOST_MISSES = 0.1  # of the trials, as some procedures call the kernel on other shapes
_LARGEST = 2**20

Compared = Sequence[tuple[BaseCase, Comparison]]


@dataclass(frozen=True)
class Lever:
    """One side of a comparison is this quantity, or the number of its tiles."""

    quantity: Quantity
    side: int
    tile: int = 1

    def values_in(self, case: BaseCase) -> list[int]:
        return [-(-value // self.tile) for value in self.quantity.values(case)]

    def value_in(self, case: BaseCase) -> int | None:
        return next(iter(self.values_in(case)), None)

    def moved(self, compared: Comparison, value: int) -> Comparison:
        return (
            compared._replace(left=value) if self.side == LEFT else compared._replace(right=value)
        )

    def pulled(self, case: BaseCase, value: int, *, is_upward: bool) -> BaseCase:
        """Returns the case with that value, or the nearest above or below. May raise UsageError."""
        size = (value - 1) * self.tile + 1 if is_upward else value * self.tile
        if not (self.quantity.values(case) and 0 <= size <= _LARGEST):
            raise UsageError("there is no such case")
        step = self.quantity.step(case)
        found: BaseCase = self.quantity.set_to(
            case, -(-size // step) if is_upward else size // step
        )
        return found


def find_lever(
    compared: Compared, quantities: Sequence[Quantity], rng: random.Random
) -> Lever | None:
    """Returns the lever that explains the most trials. Chance decides between equals."""
    if _moves_as_one(compared):
        return None
    levers = []
    for side in (LEFT, RIGHT):
        levers += [Lever(quantity, side) for quantity in quantities]
        if len({each[side] for _, each in compared}) > 2:  # or some tile would fit by chance
            lengths = [quantity for quantity in quantities if quantity.is_length]
            levers += [Lever(quantity, side, tile) for quantity in lengths for tile in _TILES]
    rng.shuffle(levers)
    scores = {lever: _score(lever, compared) for lever in levers}
    best = max(levers, key=scores.__getitem__)
    return best if any(scores[best]) else None


def _moves_as_one(compared: Compared) -> bool:
    """Whether it only checks that shapes agree, as `heads % kv_heads == 0` does."""
    others = {each.modulus or each.right for _, each in compared}
    is_equality = all(each.operator in ("==", "!=") for _, each in compared)
    outcomes = {bool(each._replace(operator="==")) for _, each in compared}
    return is_equality and len(others) > 1 and outcomes == {True}


def _score(lever: Lever, compared: Compared) -> tuple[int, int]:
    """Returns how many different values, and how many trials, the lever explains. Else zeros."""
    explained, misses = [], 0
    for case, each in compared:
        values, number = lever.values_in(case), each.left if lever.side == LEFT else each.right
        if number in values:
            explained.append(number)
        elif values:
            misses += 1
        if misses > _MOST_MISSES * (len(explained) + min(20, len(compared))):
            return 0, 0
    return len(set(explained)), len(explained)


def edges_of(compared: Comparison, side: int) -> tuple[int, ...]:
    """Returns the values of one side that lie next to where the comparison's outcome changes."""
    other = compared.right if side == LEFT else compared.left
    if compared.modulus and side == LEFT:  # the next number that has this remainder
        other = compared.left + (compared.right - compared.left) % compared.modulus
    if compared.operator == IN_TILES:
        return other - 1, other, other + 1
    if compared.operator in ("==", "!="):
        return other, other + 1
    is_above = compared.operator in (("<=", ">") if side == LEFT else (">=", "<"))
    return (other, other + 1) if is_above else (other - 1, other)
