"""Chooses cases for one kernel, so that the levels of any two or three factors meet in some."""

import itertools
import random
from collections.abc import Iterator
from functools import cached_property

from tritonbench_attn.backends.selection import keywords_used
from tritonbench_attn.errors import UsageError
from tritonbench_attn.families.softmax.case import HALF_DTYPES, Case
from tritonbench_attn.families.softmax.trials.factors import (
    FACTORS,
    Handling,
    case_of,
    cost,
    handling_of,
    setting_of,
)
from tritonbench_attn.gate.covering import Gaps, Level, Setting, Space
from tritonbench_attn.gate.kernel import Kernel

Generated = tuple[Case, Handling]

_SHARE_OF_TRIPLES = 0.952
_LEAST, _MOST = 160, 600  # trials in a round
_DRAWS = 4  # of a level's values, before it is taken to be beyond the kernel's limits
_PLAIN = {factor: levels[0] for factor, levels in FACTORS.items()}


class Generator:
    """What it gives depends on the seed and on what the kernel declares, and on nothing else."""

    def __init__(self, kernel: Kernel, seed: int) -> None:
        self._kernel, self._seed = kernel, seed

    @cached_property
    def space(self) -> Space:
        """The levels that the kernel claims, and the pairs of them that no case has."""
        factors = {
            factor: tuple(level for level in levels if self._claims(factor, level)) or levels[:1]
            for factor, levels in FACTORS.items()
        }
        plain = {factor: levels[0] for factor, levels in factors.items()}
        levels = [(factor, level) for factor in factors for level in factors[factor]]
        rng = random.Random(0)
        conflicts = {
            frozenset((a, b))
            for a, b in itertools.combinations(levels, 2)
            if a[0] != b[0] and not _meet(plain, (a, b), rng)
        }
        return Space(factors, conflicts)

    def round(self, number: int) -> Iterator[Generated]:
        """Each round covers the space anew."""
        gaps, rng = Gaps(self.space), random.Random(f"{self._seed} {number}")
        count = 0
        for tries in range(_MOST):
            is_covered = (
                tries % 8 == 0 and gaps.triples <= (1 - _SHARE_OF_TRIPLES) * gaps.all_triples
            )
            if is_covered and count >= _LEAST and not gaps.has_untried_pairs:
                return
            setting = gaps.propose(rng, cost)
            if case := self._taken(setting, rng):
                handling = handling_of(setting, rng)
                gaps.fill(setting_of(case, handling))
                count += 1
                yield case, handling

    def _taken(self, setting: Setting, rng: random.Random) -> Case | None:
        try:
            return self._kernel.nearest_declared(case_of(setting, rng), ()).case
        except UsageError:
            return None

    def _claims(self, factor: str, level: str) -> bool:
        backend, rng = self._kernel.backend, random.Random(0)
        declared = {
            ("gradients", "on"): not backend.is_fwd_only(self._kernel.device),
            ("lse", "on"): "return_lse" in backend.features,
            ("deterministic", "on"): "deterministic" in backend.features,
        }
        if factor == "dtype" or (factor, level) in declared:
            return declared.get((factor, level), level in backend.claimed_dtypes)
        if factor == "memory":
            return level == "contiguous" or not backend.contiguous
        if factor == "kv_dtype" and level not in ("none", *backend.claimed_kv_dtypes):
            return False
        dtypes = [d for d in backend.claimed_dtypes if d in HALF_DTYPES] or backend.claimed_dtypes
        setting = _PLAIN | {"dtype": dtypes[0], factor: level}
        if factor == "kv_dtype" and dtypes[0] not in HALF_DTYPES:
            return False
        if not backend.features.issuperset(keywords_used(backend, case_of(setting, rng))):
            return False
        # Few queries over many keys are a case of their own, which a decode kernel takes.
        cases = (
            self._taken(setting | {"keys": keys, factor: level}, rng)
            for keys in ["as many", "short"] * _DRAWS
        )
        return any(c and setting_of(c, handling_of(setting, rng))[factor] == level for c in cases)


def _meet(plain: Setting, levels: tuple[Level, Level], rng: random.Random) -> bool:
    setting = plain | dict(levels)
    try:
        found = setting_of(case_of(setting, rng), handling_of(setting, rng))
    except UsageError:
        return False
    return all(found[factor] == level for factor, level in levels)
