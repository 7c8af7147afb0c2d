"""Moves a trial's case to the nearest one that a kernel takes.

A case is a choice along each axis. Starting from the plainest case that the kernel takes, each axis
is moved as close to the wanted case as the kernel allows. The result depends on that case and the
kernel alone, so a rerun of one trial meets the same case.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tritonbench_attn.backends.backend import BaseBackend
from tritonbench_attn.errors import UsageError
from tritonbench_attn.family import family_of
from tritonbench_attn.gate.axis import Axis
from tritonbench_attn.problem import BaseCase
from tritonbench_attn.reasons import Reason, Stop

_HUGE_BYTES, _MOST_GROWTH = 2**28, 3
Choices = dict[Axis[Any], Any]
Refusal = Callable[[BaseCase], Reason | None]  # says why the kernel does not take a case


@dataclass(frozen=True)
class Fit:
    case: BaseCase | None  # None: the kernel takes nothing like the wanted case
    reasons: tuple[Reason, ...] = ()  # why it is not the wanted case


class Fitter:
    def __init__(self, backend: BaseBackend, refusal: Refusal) -> None:
        self._backend = backend
        self._family = family_of(backend)
        self._axes = self._family.axes
        self._refusal = functools.cache(refusal)
        self._plainest = functools.cache(self._find_plainest)

    def fit(self, wanted: BaseCase, about: tuple[str, ...], *, jointly: bool) -> Fit:
        """Returns the nearest case that has all that the trial is `about`.

        Without `jointly` the kernel is asked about each axis alone, which is quick, as the answers
        repeat from trial to trial. With it, limits that join several axes are found too.
        """
        plainest = self._plainest(wanted.dtype)
        if plainest is None:
            reason = self._refusal(wanted)
            return Fit(None, (reason,) if reason else ())
        bare = wanted
        for axis in reversed(self._axes.all):
            bare = axis.remove(bare)
        in_order = sorted(self._axes.all, key=lambda axis: axis.name not in about)
        options = {axis: axis.choices(wanted, self._backend) for axis in in_order}
        chosen = dict(plainest)
        reasons: dict[Axis[Any], Reason | None] = {}
        # A joint search goes round twice, as one axis can open another.
        for axis in in_order * (2 if jointly else 1):
            for index, choice in enumerate(options[axis]):
                case = self._build(bare, (chosen if jointly else plainest) | {axis: choice}, wanted)
                reason = (self._excess(case, wanted) or self._refusal(case)) if case else None
                if index == 0:
                    reasons[axis] = reason
                if case and reason is None:
                    chosen[axis] = choice
                    break
        case = self._build(bare, chosen, wanted)
        if case and (excess := self._excess(case, wanted)):
            return Fit(None, (excess,))
        if case and not self._axes.uses(case, about):
            case = None
        return Fit(case, tuple(dict.fromkeys(filter(None, reasons.values()))))

    def _excess(self, case: BaseCase, wanted: BaseCase) -> Reason | None:
        """Refuses a case that has grown huge, as a long, thin one does when its heads widen."""
        size = self._family.input_bytes(case)
        if size > _HUGE_BYTES and size > _MOST_GROWTH * self._family.input_bytes(wanted):
            return Reason(Stop.TOO_SLOW, "within its limits, the case would be too large")
        return None

    def _find_plainest(self, dtype: str) -> Choices | None:
        options = self._plain_options(dtype)
        for axis, index in self._specialities.items():
            options[axis] = options[axis][index : index + 1] or options[axis][:1]
        return self._first_taken(options, dtype)

    @cached_property
    def _specialities(self) -> dict[Axis[Any], int]:
        """Which plain choice of each speciality it takes, so that no other dtype searches them."""
        for dtype in self._backend.claimed_dtypes:
            options = self._plain_options(dtype)
            if found := self._first_taken(options, dtype):
                return {a: options[a].index(found[a]) for a in found if a.is_speciality}
        return {}

    def _plain_options(self, dtype: str) -> dict[Axis[Any], Sequence[Any]]:
        return {axis: axis.plain_choices(self._backend, dtype) for axis in self._axes.all}

    def _first_taken(self, options: dict[Axis[Any], Sequence[Any]], dtype: str) -> Choices | None:
        smallest = self._axes.smallest.in_dtype(dtype)
        for choices in _plainest_first(options):
            case = self._build(smallest, choices, smallest)
            if case and self._refusal(case) is None:
                return choices
        return None

    def _build(self, bare: BaseCase, choices: Choices, wanted: BaseCase) -> BaseCase | None:
        """Applies the choices to a case without features. Returns None if there is no such case."""
        case = bare
        try:
            for axis in self._axes.all:
                case = axis.apply(case, choices[axis], wanted)
        except UsageError:
            return None
        return case


def _plainest_first(options: dict[Axis[Any], Sequence[Any]]) -> Iterator[Choices]:
    """Yields every combination, starting with those in which the fewest axes leave their first."""
    first = {axis: choices[0] for axis, choices in options.items()}
    varied = [axis for axis, choices in options.items() if len(choices) > 1]
    varied.sort(key=lambda axis: axis.is_speciality)
    for count in range(len(varied) + 1):
        for moved in itertools.combinations(varied, count):
            for picks in itertools.product(*(options[axis][1:] for axis in moved)):
                yield first | dict(zip(moved, picks, strict=True))
