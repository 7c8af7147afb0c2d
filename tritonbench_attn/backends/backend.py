"""What a backend declares about itself, and the table of registered backends."""

from __future__ import annotations

import contextlib
import inspect
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypedDict, TypeVar, Unpack, overload

from tritonbench_attn.errors import UsageError, unknown
from tritonbench_attn.families.softmax.case import DTYPE_BYTES, FEATURES, KV_DTYPES, Case
from tritonbench_attn.problem import Mode

if TYPE_CHECKING:
    import torch

Function = TypeVar("Function", bound=Callable[..., Any])
Reasons = str | Iterable[str] | None

DESCALES = ("q_descale", "k_descale", "v_descale")  # which together claim fp8
KV_DESCALES = DESCALES[1:]  # which alone claim an fp8 cache
# Every keyword of the calling convention, with the value that means "not used".
KEYWORDS: dict[str, Any] = {
    **{feature.keyword: None for feature in FEATURES.values() if feature.keyword},
    **dict.fromkeys(("relative_bias", "mask")),  # other forms of `bias` and `mask_mod`
    **dict.fromkeys((*DESCALES, "max_seqlen_q", "max_seqlen_k")),
    **dict.fromkeys(("causal", "deterministic", "return_lse"), False),
    "dropout_p": 0.0,
}
_COMMON_WORDS = {feature.keyword for feature in FEATURES.values() if feature.is_common_word}
LAYOUTS = ("bhsd", "bshd")
LOSSY = ("int8", "fp8")


class Declaration(TypedDict, total=False):
    name: str
    fwd_only: bool | Callable[[torch.device], bool]
    layout: str
    dtypes: Collection[str]
    kv_dtypes: Collection[str]
    devices: Collection[str]
    head_dims: Collection[int]
    unequal_head_dims: bool
    seq_multiple: int
    unequal_lengths: bool
    gqa: bool
    contiguous: bool
    needs: Collection[str]
    lossy: str
    batch_invariant: bool
    prepares: bool
    context: Callable[[], contextlib.AbstractContextManager[Any]]
    unavailable: Callable[[torch.device], str | None]
    why_not: Callable[[Case, torch.device], Reasons]


@dataclass(frozen=True, kw_only=True)
class Backend:
    """See `register_backend` for the fields."""

    function: Callable[..., Any]
    name: str
    fwd_only: bool | Callable[[torch.device], bool] = False
    layout: str = "bhsd"
    dtypes: Collection[str] | None = None
    kv_dtypes: Collection[str] | None = None
    devices: Collection[str] | None = None
    head_dims: Collection[int] | None = None
    unequal_head_dims: bool | None = None
    seq_multiple: int = 1
    unequal_lengths: bool = True
    gqa: bool = True
    contiguous: bool = False
    needs: Collection[str] = ()
    lossy: str | None = None
    batch_invariant: bool = False
    prepares: bool = False
    context: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    unavailable: Callable[[torch.device], str | None] | None = None
    why_not: Callable[[Case, torch.device], Reasons] | None = None

    def __post_init__(self) -> None:
        if not re.fullmatch(r"\w[\w.+-]*", self.name):
            raise UsageError(f"a backend's name is letters, digits and _.+-, not {self.name!r}")
        for kind, given, known in (
            ("layout", [self.layout], LAYOUTS),
            ("dtype", self.dtypes or (), DTYPE_BYTES),
            ("kv_dtype", self.kv_dtypes or (), KV_DTYPES),
            ("keyword", self.needs, (*KEYWORDS, "v_from_k")),
            ("lossy format", [] if self.lossy is None else [self.lossy], LOSSY),
        ):
            for value in given:
                if value not in known:
                    raise UsageError(f"{self.name}: {unknown(kind, str(value), known)}")
        if self.seq_multiple < 1:
            raise UsageError(f"{self.name}: seq_multiple must be 1 or more")
        if self.kv_dtypes and not self.features.issuperset(KV_DESCALES):
            raise UsageError(f"{self.name}: with kv_dtypes, it must take k_descale and v_descale")
        if unknown_keywords := [name for name in self.required_keywords if name not in KEYWORDS]:
            raise UsageError(
                f"{self.name}: give {unknown_keywords[0]!r} a default, or wrap the function: "
                f"{unknown('keyword', unknown_keywords[0], KEYWORDS)}"
            )

    @cached_property
    def _parameters(self) -> list[inspect.Parameter]:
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
    def features(self) -> frozenset[str]:
        """The keywords it names. `**kwargs` claims nothing: it could swallow a feature unseen."""
        return frozenset(
            p.name
            for p in self._parameters
            if p.name in KEYWORDS
            and (p.name not in _COMMON_WORDS or p.default is None or p.default is p.empty)
        )

    @cached_property
    def required_keywords(self) -> tuple[str, ...]:
        return tuple(p.name for p in self._parameters if p.default is p.empty)

    @cached_property
    def defaults(self) -> dict[str, Any]:
        return {p.name: p.default for p in self._parameters if p.default is not p.empty}

    @property
    def claimed_dtypes(self) -> tuple[str, ...]:
        if self.dtypes is not None:
            return tuple(self.dtypes)
        return ("bf16", "fp16", *["fp8"] * self.features.issuperset(DESCALES))

    @property
    def claimed_kv_dtypes(self) -> tuple[str, ...]:
        if self.kv_dtypes is not None:
            return tuple(self.kv_dtypes)
        return ("fp8",) * (self.features.intersection(DESCALES) == set(KV_DESCALES))

    def needs_grad(self, mode: Mode, device: torch.device) -> bool:
        """Whether its inputs require grad. In `fwd` they do, as in training, if it can train."""
        return mode.has_backward or (mode is Mode.FWD and not self.is_fwd_only(device))

    def is_fwd_only(self, device: torch.device) -> bool:
        return self.fwd_only(device) if callable(self.fwd_only) else self.fwd_only


BACKENDS: dict[str, Backend] = {}


@overload
def register_backend(function: Function, /, **declared: Unpack[Declaration]) -> Function: ...
@overload
def register_backend(**declared: Unpack[Declaration]) -> Callable[[Function], Function]: ...
def register_backend(
    function: Function | None = None, /, **declared: Unpack[Declaration]
) -> Function | Callable[[Function], Function]:
    """Register `function(q, k, v, **keywords)`. The keywords it names are the features it claims.

    name: by default the function's.
    fwd_only: it has no backward; or a function of the device that says so.
    layout: "bhsd" or "bshd", for q, k, v and the output.
    dtypes: among bf16, fp16, fp32 and fp8. Undeclared, it claims the first two, and fp8 if it
        names the three descales; fp32 is tried.
    kv_dtypes: "fp8" or "int8", for K and V under 16-bit queries. Undeclared, it claims fp8 if it
        names k_descale and v_descale but not q_descale.
    devices: device types, such as ["cuda"].
    head_dims: those it takes, such as [64, 128] or range(8, 257, 8).
    unequal_head_dims: v's head dim may differ from q's. Undeclared, it is tried but not claimed.
    seq_multiple, unequal_lengths, gqa: its limits on lengths and on grouped heads.
    contiguous: it takes only tensors that are contiguous in its layout.
    needs: keywords without which it cannot run, such as ["kv_lens"]; or "v_from_k".
    lossy: "int8" or "fp8", if it rounds its operands to that inside. It is `imprecise` at best.
    batch_invariant: a sequence's output has the same bits however it is batched, chunked or
        decoded. `check` then verifies that.
    prepares: the function does the untimed set-up (masks, plans) and returns `call(q, k, v)`,
        which is timed. `call` must read q, k, v, biases, sinks and descales afresh each time.
    context(): a context manager, such as `sdpa_kernel`, for every call to be made in. Entering it
        is not timed, and it may be entered again from inside.
    unavailable(device): why it cannot run at all, with an install hint; or None.
    why_not(case, device): why it cannot run this case, as one reason or several; or None.
    """

    def register(function: Function) -> Function:
        add_backend(make_backend(function, **declared))
        return function

    return register if function is None else register(function)


def make_backend(function: Callable[..., Any], **declared: Unpack[Declaration]) -> Backend:
    for option, value in declared.items():
        if option not in Declaration.__annotations__:
            raise unknown("register_backend option", option, Declaration.__annotations__)
        if option in ("dtypes", "kv_dtypes", "devices", "needs") and isinstance(value, str):
            raise UsageError(f"{option} takes a list, such as [{value!r}]")
    declared.setdefault("name", getattr(function, "__name__", "kernel").strip("<>"))
    return Backend(function=function, **declared)


def add_backend(backend: Backend) -> None:
    if backend.name in BACKENDS:
        raise UsageError(f"there is already a backend named {backend.name!r}")
    BACKENDS[backend.name] = backend


_collectors: list[dict[str, Any]] = []


def annotate(**details: Any) -> None:
    """From inside a backend: put details on its row, such as the kernel or tiles it chose.

    A callable value is called after the backend's first run, outside the timer.
    """
    if _collectors:
        _collectors[-1].update(details)


@contextlib.contextmanager
def collect_details() -> Iterator[dict[str, Any]]:
    """What backends `annotate` inside the block, as plain values once it has ended."""
    details: dict[str, Any] = {}
    _collectors.append(details)
    try:
        yield details
    finally:
        _collectors.pop()
    for name, detail in details.items():
        value = detail() if callable(detail) else detail
        details[name] = value if type(value) in (bool, int, float, type(None)) else str(value)
