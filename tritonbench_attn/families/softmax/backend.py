"""What a softmax backend declares: the keywords that it claims, and its limits."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, TypedDict, TypeVar, Unpack, overload

from tritonbench_attn.backends.backend import BaseBackend, Reasons, add_backend
from tritonbench_attn.errors import UsageError, at, require_known, unknown
from tritonbench_attn.families.softmax.case import FEATURES, Case, features_of
from tritonbench_attn.families.softmax.rules import KV_DTYPES
from tritonbench_attn.problem import DTYPE_BYTES, HALF_DTYPES
from tritonbench_attn.reasons import Reason, Stop

if TYPE_CHECKING:
    import torch

    from tritonbench_attn.families.softmax.binding import Binding

Function = TypeVar("Function", bound=Callable[..., Any])

DESCALES = ("q_descale", "k_descale", "v_descale")  # which together claim fp8

KV_DESCALES = DESCALES[1:]  # which alone claim an fp8 cache

USUAL_HEAD_DIMS = range(16, 257, 8)  # which a backend claims if it declares none

# Every keyword of the calling convention, with the value that means "not used".
KEYWORDS: dict[str, Any] = {
    **{feature.keyword: None for feature in FEATURES.values() if feature.keyword},
    **dict.fromkeys(("relative_bias", "mask")),  # other forms of `bias` and `mask_mod`
    **dict.fromkeys((*DESCALES, "max_seqlen_q", "max_seqlen_k")),
    **dict.fromkeys(("causal", "deterministic", "return_lse"), False),
    "dropout_p": 0.0,
}

_COMMON_WORDS = {feature.keyword for feature in FEATURES.values() if feature.is_common_word}
_MASK_KEYWORDS = frozenset(("mask", "mask_mod"))  # either will do
_COMPANIONS = ("max_seqlen_q", "max_seqlen_k", *DESCALES)  # these only go with another keyword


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
class Backend(BaseBackend):
    """A backend of softmax attention. `register_backend` describes the fields."""

    family: ClassVar[str] = "softmax"

    kv_dtypes: Collection[str] | None = None
    head_dims: Collection[int] | None = None
    unequal_head_dims: bool | None = None
    seq_multiple: int = 1
    unequal_lengths: bool = True
    gqa: bool = True
    needs: Collection[str] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        with at(self.name):
            require_known("kv_dtype", self.kv_dtypes or (), KV_DTYPES)
            require_known("keyword", self.needs, (*KEYWORDS, "v_from_k"))
            if self.seq_multiple < 1:
                raise UsageError("seq_multiple must be 1 or more")
        if self.kv_dtypes and not self.keywords.issuperset(KV_DESCALES):
            raise UsageError(f"{self.name}: with kv_dtypes, it must take k_descale and v_descale")
        for keyword in self.required_keywords:
            if keyword not in KEYWORDS:
                raise UsageError(
                    f"{self.name}: give {keyword!r} a default, or wrap the function: "
                    f"{unknown('keyword', keyword, KEYWORDS)}"
                )

    @cached_property
    def keywords(self) -> frozenset[str]:
        return frozenset(p.name for p in self.parameters if _is_claim(p))

    @property
    def claimed_dtypes(self) -> tuple[str, ...]:
        if self.dtypes is not None:
            return tuple(self.dtypes)
        if self.keywords.issuperset(DESCALES):
            return (*HALF_DTYPES, "fp8")
        return HALF_DTYPES

    @property
    def claimed_kv_dtypes(self) -> tuple[str, ...]:
        if self.kv_dtypes is not None:
            return tuple(self.kv_dtypes)
        if self.keywords.intersection(DESCALES) == set(KV_DESCALES):
            return ("fp8",)
        return ()

    def bind(self, inputs: Any, differentiate: Collection[str] = (), **overrides: Any) -> Binding:
        from tritonbench_attn.families.softmax.binding import Binding

        return Binding(self, inputs, differentiate, **overrides)

    def keywords_used(self, case: Case) -> list[str]:
        """Returns the keywords that it has to name in order to express a case."""
        takes_dense_mask = "mask" in self.keywords and "mask_mod" not in self.keywords
        instead: dict[str | None, str | None] = {
            "mask_mod": "mask" if takes_dense_mask else "mask_mod",
            "bias": "relative_bias" if case.bias == "relative" else "bias",
            "kv_lens": None if case.packed_kv else "kv_lens",
        }
        declared = [FEATURES[name].keyword for name in features_of(case)]
        used = [instead.get(keyword, keyword) for keyword in declared]
        if case.dtype == "fp8":
            used += DESCALES
        if case.kv_dtype:
            used += KV_DESCALES
        return [keyword for keyword in dict.fromkeys(used) if keyword]

    def declared_obstacles(self, case: Case) -> Iterator[Reason]:
        if case.dtype not in (self.dtypes or (*self.claimed_dtypes, "fp32")):
            yield Reason(Stop.LIMIT, f"no {case.dtype} support")
            return
        yield from self._mismatched_features(case)
        for text in self._exceeded_limits(case):
            yield Reason(Stop.LIMIT, text)

    def _mismatched_features(self, case: Case) -> Iterator[Reason]:
        used = self.keywords_used(case)
        if unclaimed := [name for name in used if name not in self.keywords]:
            yield Reason(Stop.UNCLAIMED, f"does not claim {', '.join(unclaimed)}")
        elif case.kv_dtype and case.kv_dtype not in self.claimed_kv_dtypes:
            text = f"does not claim an {case.kv_dtype} cache (see kv_dtypes in register_backend)"
            yield Reason(Stop.UNCLAIMED, text)
        if case.v_from_k:
            used.append("v_from_k")
        if absent := [name for name in self.needs if name not in used]:
            yield Reason(Stop.NEEDS_FEATURE, f"runs only cases with {', '.join(absent)}")

    def _exceeded_limits(self, case: Case) -> Iterator[str]:
        if self.contiguous and case.v_from_k and case.d_head_v < case.d_head:
            yield "it takes only contiguous tensors, and v is a slice of k"
        if self.head_dims is not None:
            for dim in sorted({case.d_head, case.d_head_v}):
                if dim not in self.head_dims:
                    yield f"no head dim {dim}"
        if self.unequal_head_dims is False and case.d_head != case.d_head_v:
            yield "v's head dim must equal q's"
        if not self.gqa and case.group_size > 1:
            yield "no grouped heads"
        if not self.unequal_lengths and any(queries != keys for queries, keys in case.lengths):
            yield "query and key lengths must be equal"
        lengths = {case.seq_len, case.seq_len_kv, *(case.q_lens or ()), *(case.kv_lens or ())}
        if any(length % self.seq_multiple for length in lengths):
            yield f"lengths must be multiples of {self.seq_multiple}"

    def unclaimed_part(self, case: Case) -> str | None:
        if case.d_head != case.d_head_v and not self.unequal_head_dims:
            return "a v of another head dim"
        if self.head_dims is None and not {case.d_head, case.d_head_v} <= set(USUAL_HEAD_DIMS):
            return "a head dim that is no multiple of 8 from 16 to 256"
        return None if case.dtype in self.claimed_dtypes else case.dtype

    def claims_features(self, case: Case, features: Collection[str]) -> bool:
        needed = {FEATURES[name].keyword for name in features if name in FEATURES}
        # A mask or a bias has two keywords, of which the case decides one.
        if "mask" in features:
            needed |= _MASK_KEYWORDS
        if "bias" in features:
            needed.add("relative_bias")
        if "kv_dtype" in features and not self.claimed_kv_dtypes:
            return False
        return self.keywords.issuperset(needed.intersection(self.keywords_used(case)))

    def list_claims(self) -> list[str]:
        return [keyword for keyword in KEYWORDS if keyword in self.keywords]

    def list_unclaimed(self) -> list[str]:
        claimed = self.keywords
        if claimed & _MASK_KEYWORDS:
            claimed |= _MASK_KEYWORDS
        return [
            *(name for name in KEYWORDS if name not in claimed and name not in _COMPANIONS),
            *(dtype for dtype in DTYPE_BYTES if dtype not in self.claimed_dtypes),
            *(f"{dtype} cache" for dtype in KV_DTYPES if dtype not in self.claimed_kv_dtypes),
        ]

    def list_limits(self) -> Iterator[str]:
        if self.needs:
            yield f"needs {', '.join(self.needs)}"
        if self.head_dims is not None:
            yield f"head dims {_numbers(self.head_dims)}"
        if self.unequal_head_dims is False:
            yield "equal head dims"
        if not self.gqa:
            yield "no grouped heads"
        if not self.unequal_lengths:
            yield "equal lengths"
        if self.seq_multiple > 1:
            yield f"lengths in multiples of {self.seq_multiple}"


def _is_claim(parameter: inspect.Parameter) -> bool:
    if parameter.name in _COMMON_WORDS:
        return parameter.default is None or parameter.default is parameter.empty
    return parameter.name in KEYWORDS


def _numbers(values: Collection[int]) -> str:
    if isinstance(values, range) and values:
        step = f" by {values.step}" if values.step > 1 else ""
        return f"{values[0]} to {values[-1]}{step}"
    return ", ".join(map(str, sorted(values)))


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
    head_dims: those it takes, such as [64, 128] or range(8, 257, 8). Undeclared, it claims
        the multiples of 8 from 16 to 256, and others are tried.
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
