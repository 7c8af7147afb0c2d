"""The protocol through which the engine meets each kind of attention.

A family is a folder of `families/` whose `family.py` holds a `FAMILY`. What the engine gets from it
are subclasses of `BaseCase`, `BaseBackend`, `BaseInputs`, `BaseAttempt` and `BaseTrial`.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from tritonbench_attn.problem import BaseCase, Mode

if TYPE_CHECKING:
    import torch

    from tritonbench_attn.backends.backend import BaseBackend
    from tritonbench_attn.backends.inputs import BaseInputs
    from tritonbench_attn.gate.axis import Axes
    from tritonbench_attn.gate.catalog import Probe
    from tritonbench_attn.gate.trial import BaseTrial, Slip
    from tritonbench_attn.verify.attempt import BaseAttempt
    from tritonbench_attn.verify.verifier import BaseExaminer

DEFAULT_FAMILY = "softmax"
FAMILIES = (DEFAULT_FAMILY, "linear")  # if two recognise a case or a function, the later has it


class Work(Protocol):
    """What a case asks of every backend alike."""

    def flops(self, mode: Mode) -> int: ...

    def bytes(self, mode: Mode) -> int: ...


class Family(Protocol):
    """Importing a family imports no torch. Each method is given only the family's own objects."""

    columns: Sequence[str]  # of its cases, in the CSV export
    probes: Sequence[Probe]
    axes: Axes
    baseline: str  # the backend that speedups are against, by default
    results: Sequence[str]  # the names of what a backend returns, in order

    def recognises_case(self, stored: Mapping[str, Any]) -> bool:
        """Whether a stored case could be one of its own."""

    def read_case(self, stored: Mapping[str, Any]) -> BaseCase:
        """Returns the case that `to_dict` stored, or raises UsageError."""

    # Only workers call the rest.

    def recognises_function(self, function: Callable[..., Any]) -> bool:
        """Whether a function that was never registered could be one of its kernels."""

    def backend_for(self, function: Callable[..., Any], name: str) -> BaseBackend:
        """Declares a function that was never registered, by its signature."""

    def count_work(self, case: Any, device: torch.device) -> Work:
        """Counts the FLOPs and bytes of a case."""

    def input_bytes(self, case: Any) -> int:
        """Returns the size of a case's tensors, without making them."""

    def blank_inputs(self, case: Any, device: torch.device) -> BaseInputs:
        """Makes inputs quickly, for a call whose answer nobody reads."""

    def timed_inputs(
        self, case: Any, device: torch.device, seed: int, *, is_second: bool = False
    ) -> BaseInputs:
        """Draws what `run` calls a backend on. A second draw must give a very different answer."""

    def confined(self, inputs: Any) -> BaseInputs:
        """Zeroes as much of `grad_out` as it takes for the reference to afford the backward."""

    def attempt(
        self, backend: Any, case: Any, mode: Mode, device: torch.device, seed: int
    ) -> BaseAttempt:
        """Prepares to call a backend on a case."""

    def examiner(
        self, inputs: Any, *, backward: bool, tolerance: tuple[float, float] | None, is_quick: bool
    ) -> BaseExaminer:
        """Returns the judge of answers to these inputs."""

    def trials(self, probe: str, scope: Any, case: Any = None) -> Iterator[BaseTrial]:
        """Yields a probe's trials: on cases of its own, or on one of the user's."""

    def generated_trial(self, case: Any, handling: Any, scope: Any) -> BaseTrial:
        """Makes a trial of what the axes drew."""

    def slips(self, backend: Any) -> Iterator[Slip]:
        """Yields the usual mistakes that a wrapper of this kernel could have."""


@functools.cache
def family_named(name: str) -> Family:
    family: Family = importlib.import_module(f"tritonbench_attn.families.{name}.family").FAMILY
    return family


def family_of(member: BaseCase | BaseBackend) -> Family:
    return family_named(member.family)


def all_families() -> list[Family]:
    return [family_named(name) for name in FAMILIES]


def family_of_function(function: Callable[..., Any]) -> Family:
    return [each for each in all_families() if each.recognises_function(function)][-1]


def read_case(stored: Mapping[str, Any]) -> BaseCase:
    """Returns a stored case of any family, or raises UsageError."""
    return [each for each in all_families() if each.recognises_case(stored)][-1].read_case(stored)
