"""The axes of the dtype and of gradients, and helpers for a family's own axes."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tritonbench_attn.backends.backend import BaseBackend
from tritonbench_attn.gate.axis import (
    DTYPE,
    GRADIENTS,
    SWITCH,
    Axis,
    Factor,
    Quantity,
    Sketch,
    switch_level,
    whether,
)
from tritonbench_attn.problem import DTYPE_BYTES, BaseCase, Mode
from tritonbench_attn.results.row import Row

TILES = (16, 32, 64, 128, 256)
POWERS_OF_2 = [2**n for n in range(4, 17)]


class Dtype(Axis[BaseCase]):
    """The dtype, which a trial keeps when it is fitted or shrunk."""

    def factors(self) -> Iterator[Factor]:
        yield Factor(
            DTYPE,
            tuple(DTYPE_BYTES),
            lambda case, _: case.dtype,
            is_claimed=lambda level, backend, _: level in backend.claimed_dtypes,
        )

    def draw(self, sketch: Sketch) -> None:
        sketch.fields["dtype"] = sketch.setting[DTYPE]

    def nouns(self, case: BaseCase, row: Row) -> Iterator[str]:
        yield case.dtype


def if_it_names(keyword: str) -> Callable[[str, BaseBackend, object], bool]:
    """Returns an `is_claimed` for a switch that a backend claims by this keyword."""
    return lambda level, backend, _: level == "off" or keyword in backend.keywords


class Gradients(Axis[BaseCase]):
    def factors(self) -> Iterator[Factor]:
        yield Factor(
            GRADIENTS,
            SWITCH,
            lambda case, handling: switch_level(handling.gradients and case.has_backward),
            {"on": 2},
            is_claimed=lambda level, backend, device: (
                level == "off" or not backend.is_fwd_only(device)
            ),
        )

    def draw(self, sketch: Sketch) -> None:
        sketch.handling["gradients"] = sketch.setting[GRADIENTS] == "on"

    def nouns(self, case: BaseCase, row: Row) -> Iterator[str]:
        yield whether(Mode(row.mode).has_backward, "a backward")


def by_size(levels: Mapping[str, tuple[int, int]], size: int) -> str:
    """Returns the first level whose range reaches this size, or else the last."""
    ordered = sorted(levels, key=levels.__getitem__)
    return next((level for level in ordered if size <= levels[level][1]), ordered[-1])


def one_or_several(name: str, count: Callable[[Any], int]) -> Factor:
    def level_of(case: BaseCase, _: object) -> str:
        return "several" if count(case) > 1 else "one"

    return Factor(name, ("several", "one"), level_of, {"several": 2}, is_size=True)


def product(
    values: Callable[[Any], list[int]],
    set_to: Callable[[Any, int], Any],
    times: Callable[[Any], int],
) -> Quantity:
    """Returns the quantity that is a product, and is set through its first number."""
    return Quantity(lambda case: [times(case) * each for each in values(case)], set_to, times)
