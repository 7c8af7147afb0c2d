"""An axis is one way in which cases differ, such as their head dims or their window.

A family defines each axis once. The gate then uses it for five jobs: generating cases
(generator.py), steering them to a kernel's own conditions (steering.py), moving a case to one that
a kernel takes (fitting.py), shrinking a failure (shrink.py), and saying what failures share
(causes.py).
"""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, NamedTuple

from tritonbench_attn.gate.covering import Setting
from tritonbench_attn.problem import BaseCase, CaseT, edited
from tritonbench_attn.results.row import Row

if TYPE_CHECKING:
    import torch

# Every family has these two factors. --dtype and --mode fix them.
DTYPE, GRADIENTS = "dtype", "gradients"
SWITCH = ("off", "on")
_WORK_OF_A_CALL = 15  # in the units of `Factor.work`
_LONG = 128
_TILES = (16, 32, 64, 64, 128, 128, 256, 512, 1024)


@dataclass(frozen=True)
class Factor:
    """A choice that the generated trials vary. Its first level goes with any level of any other."""

    name: str
    levels: tuple[str, ...]
    level_of: Callable[[Any, Any], str]  # given a case and its handling
    work: Mapping[str, float] = field(default_factory=dict)  # roughly what a level multiplies it by
    # If its levels are exact values on which kernels branch: the class that each belongs to.
    classes: Mapping[str, str] = field(default_factory=dict)
    is_size: bool = False  # it is costly, so its levels meet only the classes of such values
    # Says whether a backend claims a level. Without this, cases with that level are tried.
    is_claimed: Callable[[str, Any, torch.device], bool] | None = None
    # Such tries also start from this level, as some kernels take no case with the first one.
    other_start: str | None = None


@dataclass
class Sketch:
    """A generated trial in the making. Each axis adds its part, and may read the earlier ones."""

    setting: Setting
    rng: random.Random
    backend: Any  # whose declarations say which values there are
    fields: dict[str, Any] = field(default_factory=dict)  # of the case
    handling: dict[str, Any] = field(default_factory=dict)  # how its tensors are passed

    def count(self, low: int, high: int) -> int:
        """Draws a size that multiplies the work, so that a larger one is rarer."""
        share = self.rng.random()
        return min(high, int(1 / ((1 - share) / low + share / (high + 1))))

    def length(self, low: int, high: int) -> int:
        """Draws a length. Half of them end with a tile, or one before or after that."""
        length = self.count(low, high) if low > _LONG else _log_uniform(low, high, self.rng)
        tile = self.rng.choice(_TILES)
        edge = round(length / tile) * tile + self.rng.choice((0, 0, 1, -1))
        return edge if low <= edge <= high and self.rng.random() < 0.6 else length


class Quantity(NamedTuple):
    """A number of a case that a kernel may compare with a constant."""

    values: Callable[[Any], Sequence[int]]  # as a kernel may see it, the usual one first; or none
    set_to: Callable[[Any, int], Any]
    step: Callable[[Any], int] = lambda case: 1  # it is this times what `set_to` is given
    is_length: bool = False  # a kernel may count its tiles


class Size(NamedTuple):
    """A number of a case that the shrinker can bisect."""

    of: Callable[[Any], int]
    set_to: Callable[[Any, int], Any]


class Axis(Generic[CaseT]):
    """An axis overrides the methods of the jobs in which it takes part.

    A choice is one position along the axis. Unless `apply` is overridden, it is a dict of the
    case's fields. A method that builds a case raises UsageError if there is no such case.
    """

    name = ""  # by which a trial says that it is `about` this axis
    # A kernel may take no case without a speciality. That holds in all of its dtypes, or in none.
    is_speciality = False
    is_drawn_first = False  # axes that come before it in a case need its values

    # Generating.

    def factors(self) -> Iterator[Factor]:
        yield from ()

    def draw(self, sketch: Sketch) -> None:
        """Adds to the sketch the values that its levels stand for."""

    # Steering.

    def quantities(self) -> Iterator[Quantity]:
        yield from ()

    # Fitting.

    def plain_choices(self, backend: Any, dtype: str) -> Sequence[Any]:
        """Returns the choices of which nearly every kernel takes one, the likeliest first."""
        return [{}]

    def choices(self, wanted: CaseT, backend: Any) -> Sequence[Any]:
        """Returns the wanted case's own choice, and then ever plainer ones."""
        return []

    def apply(self, case: CaseT, choice: Any, wanted: CaseT) -> CaseT:
        return edited(case, **choice)

    def remove(self, case: CaseT) -> CaseT:
        """Switches the axis off, if it is a feature."""
        return case

    # Shrinking.

    def simplifications(self, case: CaseT) -> Iterator[Callable[[CaseT], CaseT]]:
        yield self.remove

    def sizes(self) -> Iterator[Size]:
        yield from ()

    # Naming a cause, in phrases that follow the word "with".

    def nouns(self, case: CaseT, row: Row) -> Iterator[str]:
        """Yields what a trial has or lacks, such as "grouped heads"."""
        yield from ()

    def measures(self, case: CaseT) -> Iterator[str]:
        """Yields finer phrases, such as "over 256 keys". A noun that says the same is preferred."""
        yield from ()


class Axes:
    """A family's axes, in the order in which they build a case. In fitting, earlier ones win."""

    def __init__(
        self,
        axes: Sequence[Axis[Any]],
        make_case: Callable[..., BaseCase],
        make_handling: Callable[..., Any],
        smallest: BaseCase,
    ) -> None:
        self.all = tuple(axes)
        self.smallest = smallest
        self.factors = {factor.name: factor for axis in axes for factor in axis.factors()}
        self.quantities = [quantity for axis in axes for quantity in axis.quantities()]
        self._drawing_order = sorted(axes, key=lambda axis: not axis.is_drawn_first)
        self._named = {axis.name: axis for axis in axes if axis.name}
        self._costly = [factor for factor in self.factors.values() if factor.work]
        self._make_case, self._make_handling = make_case, make_handling

    def cost(self, setting: Setting) -> float:
        work = [factor.work.get(setting[factor.name], 1) for factor in self._costly]
        return _WORK_OF_A_CALL + math.prod(work)

    def draw(self, setting: Setting, backend: Any, rng: random.Random) -> tuple[BaseCase, Any]:
        """Returns a case and its handling. Raises UsageError if no case has these levels."""
        sketch = Sketch(setting, rng, backend)
        for axis in self._drawing_order:
            axis.draw(sketch)
        return self._make_case(**sketch.fields), self._make_handling(**sketch.handling)

    def setting_of(self, case: BaseCase, handling: Any) -> Setting:
        """Returns the levels that a trial really has, which a kernel's limits may have moved."""
        return {name: factor.level_of(case, handling) for name, factor in self.factors.items()}

    def uses(self, case: BaseCase, names: Iterable[str]) -> bool:
        """Whether the case has all of these, each of which names an axis or one of its fields."""
        for name in names:
            if name in self._named:
                is_used = self._named[name].remove(case) != case
            else:
                is_used = getattr(case, name) is not None
            if not is_used:
                return False
        return True

    def without(self, case: CaseT, names: Iterable[str]) -> CaseT:
        for name in names:
            case = self._named[name].remove(case)
        return case

    def traits(self, row: Row) -> Iterator[str]:
        """Yields all that can be said of a trial. Of two alike, the earlier reads better."""
        features_first = sorted(self.all, key=lambda axis: not axis.name)
        for axis in features_first:
            yield from axis.nouns(row.case, row)
        for axis in self.all:
            yield from axis.measures(row.case)


def _log_uniform(low: int, high: int, rng: random.Random) -> int:
    return min(high, int(low * ((high + 1) / low) ** rng.random()))


def switch_level(is_on: bool) -> str:
    return "on" if is_on else "off"


def whether(has: object, noun: str) -> str:
    return noun if has else f"no {noun.removeprefix('a ')}"


def bounds(size: int, phrase: str, limits: Sequence[int]) -> Iterator[str]:
    """Says on which side of each limit a size lies. `phrase` has {} for that."""
    for limit in limits:
        side = "over" if size > limit else "at most"
        yield phrase.format(f"{side} {limit:,}")
