"""Chooses cases for one kernel, so that the levels of any two or three factors meet in some."""

import contextlib
import itertools
import random
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from tritonbench_attn.errors import UsageError
from tritonbench_attn.family import family_of
from tritonbench_attn.gate.axis import DTYPE, GRADIENTS, Factor
from tritonbench_attn.gate.covering import Gaps, Level, Setting, Space
from tritonbench_attn.gate.kernel import Kernel
from tritonbench_attn.problem import HALF_DTYPES, BaseCase
from tritonbench_attn.reasons import Stop

_SHARE_OF_TRIPLES = 0.952
_LEAST, _MOST = 160, 600  # trials in a round
_DRAWS = 4  # of a level's values, before it is taken to be beyond the kernel's limits
_REDRAWS, _USUAL_TILES, _MOST_TILES = 8, 30, 600


class Generator:
    """Generates cases from the seed and from what the kernel declares, and from nothing else."""

    def __init__(self, kernel: Kernel, seed: int) -> None:
        self._kernel, self.seed = kernel, seed
        self._axes = family_of(kernel.backend).axes

    @cached_property
    def space(self) -> Space:
        """The levels that the kernel claims, and the pairs of them that no case has."""
        factors = {}
        for name, factor in self._axes.factors.items():
            claimed = tuple(level for level in factor.levels if self._claims(factor, level))
            factors[name] = claimed or factor.levels[:1]
        plain = {name: levels[0] for name, levels in factors.items()}
        levels = [(name, level) for name in factors for level in factors[name]]
        rng = random.Random(0)
        conflicts = {
            frozenset((a, b))
            for a, b in itertools.combinations(levels, 2)
            if a[0] != b[0] and not self._can_meet(plain, (a, b), rng)
        }
        declared = self._axes.factors.values()
        classes = {(f.name, level): f.classes[level] for f in declared for level in f.classes}
        sizes = [factor.name for factor in declared if factor.is_size]
        return Space(factors, conflicts, classes, sizes, backward=(GRADIENTS, "on"))

    def round(self, number: int) -> Iterator[tuple[Any, Any]]:
        """Yields cases, each with its handling, until they cover the space. Rounds all differ."""
        gaps, rng = Gaps(self.space), random.Random(f"{self.seed} {number}")
        count = 0
        for tries in range(_MOST):
            # Counting the triples is slow, so it is done only now and then.
            if count >= _LEAST and tries % 8 == 0 and _is_covered(gaps):
                return
            if taken := self._draw_taken(gaps.propose(rng, self._axes.cost), rng):
                gaps.fill(self._axes.setting_of(*taken))
                count += 1
                yield taken

    def _draw_taken(self, setting: Setting, rng: random.Random) -> tuple[BaseCase, Any] | None:
        """Draws a case with these levels, and moves it inside the kernel's declared limits."""
        try:
            wanted, handling = self._draw_affordable(setting, rng)
        except UsageError:
            return None
        case = self._kernel.nearest_declared(wanted, ()).case
        return (case, handling) if case else None

    def _draw_affordable(self, setting: Setting, rng: random.Random) -> tuple[BaseCase, Any]:
        """Draws again while the sizes multiply up to too much. Now and then that is far more."""
        allowance, drawn = _USUAL_TILES * rng.paretovariate(1.5), []
        if setting[GRADIENTS] == "on":
            allowance /= 2
        for _ in range(_REDRAWS):
            drawn.append(self._axes.draw(setting, self._kernel.backend, rng))
            if drawn[-1][0].tiles <= min(allowance, _MOST_TILES):
                break
        return min(drawn, key=lambda each: each[0].tiles)

    def _claims(self, factor: Factor, level: str) -> bool:
        backend, rng = self._kernel.backend, random.Random(0)
        if factor.is_claimed:
            return factor.is_claimed(level, backend, self._kernel.device)
        settings = [start | {factor.name: level} for start in self._starts()]
        try:
            case, _ = self._axes.draw(settings[0], backend, rng)
        except UsageError:
            return False
        if any(reason.stop is Stop.UNCLAIMED for reason in backend.declared_obstacles(case)):
            return False
        drawn = (self._draw_taken(setting, rng) for _ in range(_DRAWS) for setting in settings)
        return any(taken and factor.level_of(*taken) == level for taken in drawn)

    def _starts(self) -> list[Setting]:
        """Returns the plain settings to which one level is added, to see if the kernel takes it."""
        factors = self._axes.factors.values()
        plain = {factor.name: self._first_level(factor) for factor in factors}
        plain[DTYPE] = main_dtypes(self._kernel.backend.claimed_dtypes)[0]
        return [plain, *(plain | {f.name: f.other_start} for f in factors if f.other_start)]

    def _first_level(self, factor: Factor) -> str:
        """Returns a factor's first level, of those that the kernel's declarations allow."""
        if factor.is_claimed is None:
            return factor.levels[0]
        claimed = (level for level in factor.levels if self._claims(factor, level))
        return next(claimed, factor.levels[0])

    def _can_meet(self, plain: Setting, levels: tuple[Level, Level], rng: random.Random) -> bool:
        """Whether some case has both levels. One draw may miss it, or need a third level."""
        factors = self._axes.factors
        others = [{f.name: f.other_start} for f in factors.values() if f.other_start]
        for other in [{}, *others] * _DRAWS:
            with contextlib.suppress(UsageError):
                drawn = self._axes.draw(plain | other | dict(levels), self._kernel.backend, rng)
                if all(factors[name].level_of(*drawn) == level for name, level in levels):
                    return True
        return False


def main_dtypes(dtypes: Sequence[str]) -> list[str]:
    """Returns the 16-bit ones, if there are any. fp32 and fp8 have probes of their own."""
    return [dtype for dtype in dtypes if dtype in HALF_DTYPES] or list(dtypes)


def _is_covered(gaps: Gaps) -> bool:
    has_enough_triples = gaps.triples <= (1 - _SHARE_OF_TRIPLES) * gaps.all_triples
    return has_enough_triples and not gaps.has_untried_pairs
