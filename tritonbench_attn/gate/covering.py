"""Covering arrays: a few settings among which the levels of any two or three factors meet.

Kernels branch on the exact values of some factors, such as the head dim. Each such value is a
level, and belongs to a class. Values meet other levels in pairs, and classes meet in triples too.
"""

import itertools
import random
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

Level = tuple[str, str]  # a factor, and one of its levels
Setting = dict[str, str]  # a level for each factor
_PAIR_WORTH = 40  # in triples
_TRIES = 3


@dataclass(frozen=True)
class Space:
    factors: Mapping[str, tuple[str, ...]]  # the first levels conflict with nothing
    conflicts: Collection[frozenset[Level]] = ()  # pairs that no case has
    classes: Mapping[Level, str] = field(default_factory=dict)  # of each exact value
    sizes: Collection[str] = ()  # costly factors, which need meet only the classes
    backward: Level | None = None  # a value and a feature have met only in a setting with this

    def without(self, *names: str) -> Self:
        return replace(self, factors={f: self.factors[f] for f in self.factors if f not in names})


class Gaps:
    """The feasible pairs and triples that no setting has held yet. Sets of levels are bit masks."""

    def __init__(self, space: Space, settings: Iterable[Setting] = ()) -> None:
        self._plain = {factor: levels[0] for factor, levels in space.factors.items()}
        varied = {factor: levels for factor, levels in space.factors.items() if len(levels) > 1}
        self._levels = levels = [(factor, level) for factor in varied for level in varied[factor]]
        self._numbers = {level: number for number, level in enumerate(levels)}
        self._of = {f: [self._numbers[f, level] for level in varied[f]] for f in varied}
        self._fits = [  # for each level, those that it can meet
            _mask(n for n, b in enumerate(levels) if a[0] != b[0] and {a, b} not in space.conflicts)
            for a in levels
        ]
        # A class is numbered as its first level. A level that has no class is one of its own.
        classes = [(level[0], space.classes.get(level, level[1])) for level in levels]
        self._class_of = [classes.index(each) for each in classes]
        self._classes = _ClassGaps(self._fits, self._class_of)
        self._values = _ValueGaps(space, levels, self._fits)
        self._tries = Counter[tuple[int, int]]()
        self.all_pairs, self.all_triples = self.pairs, self.triples
        for setting in settings:
            self.fill(setting)

    @property
    def pairs(self) -> int:
        return sum(map(int.bit_count, (*self._classes.pairs, *self._values.pairs))) // 2

    @property
    def triples(self) -> int:
        return sum(map(int.bit_count, itertools.chain(*self._classes.triples))) // 6

    @property
    def has_untried_pairs(self) -> bool:
        return any(self._untried_pairs())

    def fill(self, setting: Setting) -> None:
        held = self._held_by(setting)
        self._classes.fill([self._class_of[number] for number in held])
        self._values.fill(held)

    def worth_of(self, setting: Setting) -> int:
        """Scores the pairs and triples that a setting would fill."""
        held = self._held_by(setting)
        return sum(self._gains(held, held).values())

    def propose(self, rng: random.Random, cost: Callable[[Setting], float]) -> Setting:
        """Starts from a gap, and moves each other factor to where it fills most for the cost."""
        chosen = {self._levels[number][0]: number for number in self._start(rng)}
        setting = self._plain | dict(self._levels[number] for number in chosen.values())
        free = [factor for factor in self._of if factor not in chosen]
        rng.shuffle(free)
        gain = 0
        for factor in free * 2:  # the second pass revisits each choice, with all the others made
            own = chosen.pop(factor, None)
            others = list(chosen.values())
            mask, first = _mask(others), self._of[factor][0]
            able = [
                n for n in self._of[factor] if self._fits[n] & mask == mask or n in (first, own)
            ]
            gains = self._gains(able, others)
            gain -= 0 if own is None else gains[own]
            scores = {
                n: (gain + gains[n] + rng.random()) / cost(setting | {factor: self._levels[n][1]})
                for n in able
            }
            best = max(scores, key=scores.__getitem__)
            chosen[factor] = best
            setting[factor] = self._levels[best][1]
            gain += gains[best]
        return setting

    def _held_by(self, setting: Setting) -> list[int]:
        return [self._numbers[level] for level in setting.items() if level in self._numbers]

    def _gains(self, numbers: list[int], others: list[int]) -> dict[int, int]:
        """Scores the pairs and triples that each of some levels would fill, beside the others."""
        classes = {self._class_of[number] for number in numbers}
        by_class = self._classes.gains(classes, [self._class_of[other] for other in others])
        by_value = self._values.gains(numbers, others)
        return {n: by_class[self._class_of[n]] + _PAIR_WORTH * by_value[n] for n in numbers}

    def _start(self, rng: random.Random) -> tuple[int, ...]:
        """Picks a missing pair. Each gets only a few tries, as the kernel may turn it down."""
        waiting = [a for a in range(len(self._levels)) if self._missing(a)]
        rng.shuffle(waiting)
        # The levels that have the most left to meet decide how many settings it takes.
        for a in sorted(waiting, key=lambda a: -self._missing(a).bit_count() * rng.random()):
            if partners := [b for b in _members(self._missing(a)) if self._tries[a, b] < _TRIES]:
                b = rng.choice(partners)
                self._tries.update([(a, b), (b, a)])
                return a, b, *self._values.needed_beside(a, b)
        return ()

    def _missing(self, number: int) -> int:
        return self._classes.pairs[number] | self._values.pairs[number]

    def _untried_pairs(self) -> Iterator[tuple[int, int]]:
        for a in range(len(self._levels)):
            yield from ((a, b) for b in _members(self._missing(a)) if self._tries[a, b] < _TRIES)


class _ClassGaps:
    """For each class, those that it has not met; and for each two, the third ones."""

    def __init__(self, fits: list[int], class_of: list[int]) -> None:
        self.pairs = [0] * len(fits)
        for number, others in enumerate(fits):
            self.pairs[class_of[number]] |= _mask({class_of[other] for other in _members(others)})
        self.triples = [
            [own & other if own >> number & 1 else 0 for number, other in enumerate(self.pairs)]
            for own in self.pairs
        ]

    def fill(self, held: list[int]) -> None:
        others = ~_mask(held)
        for a in held:
            self.pairs[a] &= others
            for b in held:
                self.triples[a][b] &= others

    def gains(self, numbers: Iterable[int], others: list[int]) -> dict[int, int]:
        mask, gains = _mask(others), {}
        for number in numbers:
            thirds = self.triples[number]
            triples = sum([(thirds[other] & mask).bit_count() for other in others]) // 2
            gains[number] = triples + _PAIR_WORTH * (self.pairs[number] & mask).bit_count()
        return gains


class _ValueGaps:
    """For each level, those that it has not met, of the pairs in which one is an exact value."""

    def __init__(self, space: Space, levels: list[Level], fits: list[int]) -> None:
        exact = _mask(n for n, level in enumerate(levels) if level in space.classes)
        sizes = _mask(n for n, level in enumerate(levels) if level[0] in space.sizes)
        features = (1 << len(levels)) - 1 & ~exact & ~sizes
        self._backward = levels.index(space.backward) if space.backward in levels else None
        trainable = 0 if self._backward is None else fits[self._backward]
        self.pairs, self._need_backward = [], []
        for number, able in enumerate(fits):
            is_exact, is_feature = exact >> number & 1, features >> number & 1
            across = features if is_exact else exact if is_feature else 0
            self.pairs.append(able & (across | (exact if is_exact else 0)))
            self._need_backward.append(across & trainable if trainable >> number & 1 else 0)

    def needed_beside(self, a: int, b: int) -> list[int]:
        is_needed = (self.pairs[a] & self._need_backward[a]) >> b & 1
        return [self._backward] if self._backward is not None and is_needed else []

    def fill(self, held: list[int]) -> None:
        for number, met in self._met(held, held).items():
            self.pairs[number] &= ~met

    def gains(self, numbers: list[int], others: list[int]) -> dict[int, int]:
        gains = {n: met.bit_count() for n, met in self._met(numbers, others).items()}
        if self._backward in gains:  # it also makes the others' pairs count
            mask = _mask(others)
            waiting = (self.pairs[n] & self._need_backward[n] & mask for n in others)
            gains[self._backward] += sum(map(int.bit_count, waiting)) // 2
        return gains

    def _met(self, numbers: list[int], others: list[int]) -> dict[int, int]:
        """Returns the missing pairs that each of some levels would make with the others."""
        mask = _mask(others)
        if self._backward in others:
            return {n: self.pairs[n] & mask for n in numbers}
        return {n: self.pairs[n] & mask & ~self._need_backward[n] for n in numbers}


def _mask(numbers: Iterable[int]) -> int:
    return sum(1 << number for number in numbers)


def _members(mask: int) -> list[int]:
    return [number for number in range(mask.bit_length()) if mask >> number & 1]
