"""What was seen of a kernel's code in one trial, as plain data."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

OPERATORS = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}
IN_TILES = "in tiles of"  # the operator of `n // tile`, which is true if n needs over one tile


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"


class Block(NamedTuple):
    """A run of statements, from one that was passed over to the end of its block."""

    start: Line
    last: int


class Comparison(NamedTuple):
    """Two whole numbers as the kernel compared them, such as `keys % 64 != 0`."""

    left: int
    operator: str
    right: int
    modulus: int | None = None  # if the left number was reduced by one

    def __bool__(self) -> bool:
        left = self.left % self.modulus if self.modulus else self.left
        return bool(OPERATORS.get(self.operator, operator.gt)(left, self.right))


class Formula(NamedTuple):
    """Joins a condition's terms. A part that is a number stands for the term with that index."""

    joiner: Literal["and", "or", "not"]
    parts: tuple["Formula | int", ...]

    def holds(self, terms: Sequence[bool]) -> bool:
        values = [
            terms[part] if isinstance(part, int) else part.holds(terms) for part in self.parts
        ]
        if self.joiner == "not":
            return not values[0]
        return all(values) if self.joiner == "and" else any(values)


class Condition(NamedTuple):
    """An expression in the kernel's source that compares numbers."""

    line: Line
    text: str
    formula: Formula


Term = Comparison | bool | None  # None: it could not be read without running the kernel's code
Reading = tuple[Term, ...]


@dataclass(frozen=True)
class Trace:
    # These two also cover the worker's earlier trials.
    reached: set[Line]  # the first line of each statement
    passed_over: set[Block]
    readings: dict[Condition, Reading]  # when this trial first met each
    is_partial: bool  # it entered torch.compile, which runs other code than the source


def never_ran(traces: Iterable[Trace]) -> list[Block]:
    """Returns the blocks that no trial reached, of the functions that some trial entered."""
    reached: set[Line] = set()
    passed_over: set[Block] = set()
    for trace in traces:
        reached |= trace.reached
        passed_over |= trace.passed_over
    return sorted(block for block in passed_over if block.start not in reached)
