"""What a backend declares about itself, and the table of registered backends."""

from __future__ import annotations

import contextlib
import inspect
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

from tritonbench_attn.errors import UsageError, at, require_known
from tritonbench_attn.problem import DTYPE_BYTES, Mode
from tritonbench_attn.reasons import Reason

if TYPE_CHECKING:
    import torch

    from tritonbench_attn.backends.binding import BaseBinding

Reasons = str | Iterable[str] | None

LAYOUTS = ("bhsd", "bshd")
LOSSY = ("int8", "fp8")


@dataclass(frozen=True, kw_only=True)
class BaseBackend(ABC):
    """One implementation of attention, with what a backend of any family can declare."""

    family: ClassVar[str]

    function: Callable[..., Any]
    name: str
    fwd_only: bool | Callable[[torch.device], bool] = False
    layout: str = "bhsd"
    dtypes: Collection[str] | None = None
    devices: Collection[str] | None = None
    contiguous: bool = False
    lossy: str | None = None
    batch_invariant: bool = False
    prepares: bool = False
    context: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    unavailable: Callable[[torch.device], str | None] | None = None
    why_not: Callable[[Any, torch.device], Reasons] | None = None

    def __post_init__(self) -> None:
        if not re.fullmatch(r"\w[\w.+-]*", self.name):
            raise UsageError(f"a backend's name is letters, digits and _.+-, not {self.name!r}")
        with at(self.name):
            require_known("layout", [self.layout], LAYOUTS)
            require_known("dtype", self.dtypes or (), DTYPE_BYTES)
            if self.lossy is not None:
                require_known("lossy format", [self.lossy], LOSSY)

    @cached_property
    def parameters(self) -> list[inspect.Parameter]:
        """The named parameters after q, k and v."""
        try:
            signature = inspect.signature(self.function)
            first = signature.bind_partial(None, None, None).arguments
        except (TypeError, ValueError) as error:
            raise UsageError(f"{self.name} must be a Python function of q, k and v") from error
        return [
            parameter
            for parameter in signature.parameters.values()
            if parameter.name not in first
            and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        ]

    @cached_property
    def required_keywords(self) -> tuple[str, ...]:
        return tuple(p.name for p in self.parameters if p.default is p.empty)

    @cached_property
    def defaults(self) -> dict[str, Any]:
        return {p.name: p.default for p in self.parameters if p.default is not p.empty}

    def needs_grad(self, mode: Mode, device: torch.device) -> bool:
        """Whether its inputs require grad. In `fwd` they do, as in training, if it can train."""
        return mode.has_backward or (mode is Mode.FWD and not self.is_fwd_only(device))

    def is_fwd_only(self, device: torch.device) -> bool:
        return self.fwd_only(device) if callable(self.fwd_only) else self.fwd_only

    @property
    @abstractmethod
    def keywords(self) -> frozenset[str]:
        """The keywords that it claims. `**kwargs` claims none, as it could swallow one unseen."""

    @property
    @abstractmethod
    def claimed_dtypes(self) -> tuple[str, ...]:
        """The dtypes in which the gate tries it."""

    @abstractmethod
    def bind(
        self, inputs: Any, differentiate: Collection[str] = (), **overrides: Any
    ) -> BaseBinding:
        """Joins it to its inputs, ready to be called."""

    @abstractmethod
    def declared_obstacles(self, case: Any) -> Iterator[Reason]:
        """Yields each way in which a case lies outside its claims and limits."""

    @abstractmethod
    def unclaimed_part(self, case: Any) -> str | None:
        """Names what is tried in a case though not claimed. It may turn that down in any way."""

    @abstractmethod
    def claims_features(self, case: Any, features: Collection[str]) -> bool:
        """Whether it claims these features, as the case has them."""

    @abstractmethod
    def list_claims(self) -> list[str]:
        """Returns its features in the order in which `list` shows them."""

    @abstractmethod
    def list_unclaimed(self) -> list[str]:
        """Returns the keywords and dtypes that it does not claim."""

    @abstractmethod
    def list_limits(self) -> Iterator[str]:
        """Yields a phrase for each limit that it declares."""


BACKENDS: dict[str, BaseBackend] = {}


def add_backend(backend: BaseBackend) -> None:
    if backend.name in BACKENDS:
        raise UsageError(f"there is already a backend named {backend.name!r}")
    BACKENDS[backend.name] = backend


_collectors: list[dict[str, Any]] = []


def annotate(**details: Any) -> None:
    """Puts details on the calling backend's row, such as the kernel or the tiles that it chose.

    A callable value is called after the backend's first run, outside the timer.
    """
    if _collectors:
        _collectors[-1].update(details)


@contextlib.contextmanager
def collect_details() -> Iterator[dict[str, Any]]:
    """Collects what backends `annotate` in the block. They are plain values once it ends."""
    details: dict[str, Any] = {}
    _collectors.append(details)
    try:
        yield details
    finally:
        _collectors.pop()
    for name, detail in details.items():
        value = detail() if callable(detail) else detail
        details[name] = value if type(value) in (bool, int, float, type(None)) else str(value)
