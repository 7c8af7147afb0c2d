"""Finds a smaller case that fails in the same way."""

from collections.abc import Callable
from typing import Any

from tritonbench_attn.errors import UsageError
from tritonbench_attn.family import family_of
from tritonbench_attn.gate.axis import Size
from tritonbench_attn.problem import BaseCase


def shrink(case: BaseCase, fails: Callable[[Any], bool], *, keep: tuple[str, ...] = ()) -> BaseCase:
    """Simplifies a case greedily, and leaves the features in `keep` on.

    `fails` can end the search early by saying no to everything.
    """
    return _Shrinker(case, fails, keep).run()


class _Shrinker:
    def __init__(self, case: BaseCase, fails: Callable[[Any], bool], keep: tuple[str, ...]) -> None:
        self._case = case  # the smallest so far
        self._fails, self._keep = fails, keep
        self._axes = family_of(case).axes
        self._tried = {case}

    def run(self) -> BaseCase:
        before = None
        while self._case != before:
            before = self._case
            for axis in self._axes.all:
                for simplify in axis.simplifications(self._case):
                    self._try(simplify)
            for axis in self._axes.all:
                for size in axis.sizes():
                    self._bisect(size)
        return self._case

    def _try(self, edit: Callable[..., BaseCase], *arguments: int) -> bool:
        """Keeps the edit if the case still fails with it."""
        try:
            smaller = edit(self._case, *arguments)
        except UsageError:  # there is no such case
            return False
        if smaller in self._tried or not self._axes.uses(smaller, self._keep):
            return False
        self._tried.add(smaller)
        if not self._fails(smaller):
            return False
        self._case = smaller
        return True

    def _bisect(self, size: Size) -> None:
        passing, failing = 0, size.of(self._case)
        # Failure need not be monotonic, so the sizes at which tiles end are tried first.
        for guess in _landmarks(failing):
            if self._try(size.set_to, guess):
                failing = guess
                break
            passing = guess
        while failing - passing > 1:
            guess = (failing + passing) // 2
            if self._try(size.set_to, guess):
                failing = guess
            else:
                passing = guess


def _landmarks(below: int) -> list[int]:
    sizes = [1, 2, 4]
    for exponent in range(4, 31):
        sizes += [2**exponent, 2**exponent + 1]
    return [size for size in sizes if size < below]
