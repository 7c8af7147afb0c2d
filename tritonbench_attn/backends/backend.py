"""What a backend declares about itself, and the table of registered backends."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self

from tritonbench_attn.errors import UsageError, at, require_known, unknown
from tritonbench_attn.problem import DTYPE_BYTES, BaseCase, Mode
from tritonbench_attn.reasons import Reason, Stop

if TYPE_CHECKING:
    import torch

    from tritonbench_attn.backends.binding import BaseBinding

Reasons = str | Iterable[str] | None

LAYOUTS = ("bhsd", "bshd")
LOSSY = ("int8", "fp8")
USUAL_HEAD_DIMS = range(16, 257, 8)  # which a backend claims if it declares none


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
    head_dims: Collection[int] | None = None
    unequal_head_dims: bool | None = None
    seq_multiple: int = 1
    gqa: bool = True
    needs: Collection[str] = ()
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
            if self.seq_multiple < 1:
                raise UsageError("seq_multiple must be 1 or more")

    @classmethod
    def declare(cls, function: Callable[..., Any], declared: Mapping[str, Any]) -> Self:
        """Makes a backend from the keywords of `register_backend`."""
        fields = {field.name: field.type for field in dataclasses.fields(cls)}
        del fields["function"]
        for option, value in declared.items():
            if option not in fields:
                raise unknown(f"register_backend option of {cls.family} attention", option, fields)
            if isinstance(value, str) and str(fields[option]).startswith("Collection"):
                raise UsageError(f"{option} takes a list, such as [{value!r}]")
        name = getattr(function, "__name__", "kernel").strip("<>")
        return cls(function=function, **{"name": name, **declared})

    def require_known_keywords(self, known: Collection[str]) -> None:
        """Raises UsageError if its function requires an argument that no call would pass."""
        for keyword in self.required_keywords:
            if keyword not in known:
                raise UsageError(
                    f"{self.name}: give {keyword!r} a default, or wrap the function: "
                    f"{unknown('keyword', keyword, known)}"
                )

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

    def unmet_needs(self, used: Collection[str]) -> Iterator[Reason]:
        """Yields a reason if it needs a keyword that is not among those which a case uses."""
        if absent := [name for name in self.needs if name not in used]:
            yield Reason(Stop.NEEDS_FEATURE, f"runs only cases with {', '.join(absent)}")

    def exceeded_sizes(self, case: BaseCase) -> Iterator[str]:
        """Yields a phrase for each of its limits on sizes that a case lies outside."""
        if self.head_dims is not None:
            for dim in sorted({case.d_head, case.d_head_v}):
                if dim not in self.head_dims:
                    yield f"no head dim {dim}"
        if self.unequal_head_dims is False and case.d_head != case.d_head_v:
            yield "v's head dim must equal q's"
        if not self.gqa and case.group_size > 1:
            yield "no grouped heads"
        if self.seq_multiple > 1:
            lengths = {case.seq_len, case.seq_len_kv}.union(*case.lengths)
            if any(length % self.seq_multiple for length in lengths):
                yield f"lengths must be multiples of {self.seq_multiple}"

    def unclaimed_part(self, case: Any) -> str | None:
        """Names what is tried in a case though not claimed. It may turn that down in any way."""
        if self.head_dims is None and not {case.d_head, case.d_head_v} <= set(USUAL_HEAD_DIMS):
            return "a head dim that is no multiple of 8 from 16 to 256"
        return None if case.dtype in self.claimed_dtypes else str(case.dtype)

    @abstractmethod
    def claims_features(self, case: Any, features: Collection[str]) -> bool:
        """Whether it claims these features, as the case has them."""

    @abstractmethod
    def list_claims(self) -> list[str]:
        """Returns its features in the order in which `list` shows them."""

    @abstractmethod
    def list_unclaimed(self) -> list[str]:
        """Returns the keywords and dtypes that it does not claim."""

    def list_limits(self) -> Iterator[str]:
        """Yields a phrase for each limit that it declares."""
        if self.needs:
            yield f"needs {', '.join(self.needs)}"
        if self.head_dims is not None:
            yield f"head dims {_numbers(self.head_dims)}"
        if self.unequal_head_dims is False:
            yield "equal head dims"
        if not self.gqa:
            yield "no grouped heads"
        if self.seq_multiple > 1:
            yield f"lengths in multiples of {self.seq_multiple}"


def is_unset_by_default(parameter: inspect.Parameter) -> bool:
    """Whether a keyword that is also a common word is a claim, and not a kernel's own setting."""
    return parameter.default is None or parameter.default is parameter.empty


def _numbers(values: Collection[int]) -> str:
    if isinstance(values, range) and values:
        step = f" by {values.step}" if values.step > 1 else ""
        return f"{values[0]} to {values[-1]}{step}"
    return ", ".join(map(str, sorted(values)))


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
