"""Covering arrays: a few settings among which the levels of any two or three factors meet."""

import itertools
import random
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Self

Level = tuple[str, str]  # a factor, and one of its levels
Setting = dict[str, str]  # a level for each factor
_PAIR_WORTH = 40  # in triples


@dataclass(frozen=True)
class Space:
    factors: Mapping[str, tuple[str, ...]]  # the first levels conflict with nothing
    conflicts: Collection[frozenset[Level]] = ()  # pairs that no case has

    def without(self, *names: str) -> Self:
        return type(self)(
            {f: self.factors[f] for f in self.factors if f not in names}, self.conflicts
        )


class Gaps:
    """The feasible pairs and triples that no setting has held yet. Sets of levels are bit masks."""

    def __init__(self, space: Space, settings: Iterable[Setting] = ()) -> None:
        self._plain = {factor: levels[0] for factor, levels in space.factors.items()}
        varied = {factor: levels for factor, levels in space.factors.items() if len(levels) > 1}
        self._levels = levels = [(factor, level) for factor in varied for level in varied[factor]]
        self._numbers = {level: number for number, level in enumerate(levels)}
        self._of = {f: [self._numbers[f, level] for level in varied[f]] for f in varied}
        # For each level: the levels that it can meet, those that it has not met yet, and for each
        # second level, the third ones that the two have not met yet.
        self._fits = [
            _mask(n for n, b in enumerate(levels) if a[0] != b[0] and {a, b} not in space.conflicts)
            for a in levels
        ]
        self._pairs = list(self._fits)
        self._triples = [
            [own & other if own >> number & 1 else 0 for number, other in enumerate(self._fits)]
            for own in self._fits
        ]
        self._tried: set[tuple[int, int]] = set()
        self.all_pairs, self.all_triples = self.pairs, self.triples
        for setting in settings:
            self.fill(setting)

    @property
    def pairs(self) -> int:
        return sum(map(int.bit_count, self._pairs)) // 2

    @property
    def triples(self) -> int:
        return sum(map(int.bit_count, itertools.chain(*self._triples))) // 6

    @property
    def has_untried_pairs(self) -> bool:
        return any(self._untried_pairs())

    def fill(self, setting: Setting) -> None:
        held = [self._numbers[level] for level in setting.items() if level in self._numbers]
        others = ~_mask(held)
        for a in held:
            self._pairs[a] &= others
            for b in held:
                self._triples[a][b] &= others

    def worth_of(self, setting: Setting) -> int:
        """Scores the pairs and triples that a setting would fill."""
        held = [self._numbers[level] for level in setting.items() if level in self._numbers]
        mask = _mask(held)
        return sum(self._gain(number, held, mask) for number in held)

    def propose(self, rng: random.Random, cost: Callable[[Setting], float]) -> Setting:
        """Starts from a gap, and moves each other factor to where it fills most for the cost."""
        chosen = {factor: numbers[0] for factor, numbers in self._of.items()}
        start = self._start(rng)
        fixed = {self._levels[number][0]: number for number in start}
        chosen |= fixed
        free = [factor for factor in chosen if factor not in fixed]
        setting = self._plain | dict(self._levels[number] for number in chosen.values())
        rng.shuffle(free)
        for factor in free:  # the plain levels are used up first, so they are a poor start
            del chosen[factor]
        gain = 0
        for factor in free * 2:  # the second pass revisits each choice, with all the others made
            own = chosen.pop(factor, None)
            others = list(chosen.values())
            mask = _mask(others)
            gain -= 0 if own is None else self._gain(own, others, mask)
            gains = {
                number: gain + self._gain(number, others, mask)
                for number in self._of[factor]
                if self._fits[number] & mask == mask or number == self._of[factor][0]
            }
            scores = {
                n: (gains[n] + rng.random()) / cost(setting | {factor: self._levels[n][1]})
                for n in gains
            }
            best = max(scores, key=scores.__getitem__)
            chosen[factor] = best
            setting[factor] = self._levels[best][1]
            gain = gains[best]
        return setting

    def _start(self, rng: random.Random) -> tuple[int, ...]:
        """Picks a missing pair. Each is picked only once, as the kernel may turn it down."""
        if pairs := list(self._untried_pairs()):
            pair = rng.choice(pairs)
            self._tried.add(pair)
            return pair
        return ()

    def _gain(self, number: int, others: list[int], mask: int) -> int:
        """Scores the pairs and triples that a level would fill, beside the other levels."""
        thirds = self._triples[number]
        triples = sum([(thirds[other] & mask).bit_count() for other in others]) // 2
        return triples + _PAIR_WORTH * (self._pairs[number] & mask).bit_count()

    def _untried_pairs(self) -> Iterator[tuple[int, int]]:
        for a, missing in enumerate(self._pairs):
            if not missing:
                continue
            for b in range(a):
                if missing >> b & 1 and (a, b) not in self._tried:
                    yield a, b


def _mask(numbers: Iterable[int]) -> int:
    return sum(1 << number for number in numbers)
