"""What a softmax backend declares: the keywords that it claims, and its limits."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

from tritonbench_attn.backends.backend import BaseBackend, is_unset_by_default
from tritonbench_attn.errors import UsageError, at, require_known
from tritonbench_attn.families.softmax.case import FEATURES, Case, features_of
from tritonbench_attn.families.softmax.rules import KV_DTYPES
from tritonbench_attn.problem import DTYPE_BYTES, HALF_DTYPES
from tritonbench_attn.reasons import Reason, Stop

if TYPE_CHECKING:
    from tritonbench_attn.families.softmax.binding import Binding

DESCALES = ("q_descale", "k_descale", "v_descale")  # which together claim fp8

KV_DESCALES = DESCALES[1:]  # which alone claim an fp8 cache

# Every keyword of the calling convention, with the value that means "not used".
KEYWORDS: dict[str, Any] = {
    **{feature.keyword: None for feature in FEATURES.values() if feature.keyword},
    **dict.fromkeys(("relative_bias", "mask")),  # other forms of `bias` and `mask_mod`
    **dict.fromkeys((*DESCALES, "max_seqlen_q", "max_seqlen_k", "block_size")),
    **dict.fromkeys(("causal", "deterministic", "return_lse"), False),
    "dropout_p": 0.0,
}

_COMMON_WORDS = {feature.keyword for feature in FEATURES.values() if feature.is_common_word}
_MASK_KEYWORDS = frozenset(("mask", "mask_mod"))  # either will do
# Either word alone means something else in many kernels, so only both are a claim.
_BLOCK_KEYWORDS = frozenset(("block_mask", "block_size"))
# These only go with another keyword.
_COMPANIONS = ("max_seqlen_q", "max_seqlen_k", "block_size", *DESCALES)


@dataclass(frozen=True, kw_only=True)
class Backend(BaseBackend):
    """A backend of softmax attention. `register_backend` describes the fields."""

    family: ClassVar[str] = "softmax"

    kv_dtypes: Collection[str] | None = None
    unequal_lengths: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        with at(self.name):
            require_known("kv_dtype", self.kv_dtypes or (), KV_DTYPES)
            require_known("keyword", self.needs, (*KEYWORDS, "v_from_k"))
        if self.kv_dtypes and not self.keywords.issuperset(KV_DESCALES):
            raise UsageError(f"{self.name}: with kv_dtypes, it must take k_descale and v_descale")
        self.require_known_keywords((KEYWORDS.keys() - _BLOCK_KEYWORDS) | self.keywords)

    @cached_property
    def keywords(self) -> frozenset[str]:
        named = frozenset(p.name for p in self.parameters if _is_claim(p))
        return named if named >= _BLOCK_KEYWORDS else named - _BLOCK_KEYWORDS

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
        if case.block_size:
            used.append("block_size")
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
        yield from self.unmet_needs(used)

    def _exceeded_limits(self, case: Case) -> Iterator[str]:
        if self.contiguous and case.v_from_k and case.d_head_v < case.d_head:
            yield "it takes only contiguous tensors, and v is a slice of k"
        if not self.unequal_lengths and any(queries != keys for queries, keys in case.lengths):
            yield "query and key lengths must be equal"
        yield from self.exceeded_sizes(case)

    def unclaimed_part(self, case: Case) -> str | None:
        if case.d_head != case.d_head_v and not self.unequal_head_dims:
            return "a v of another head dim"
        return super().unclaimed_part(case)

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
        yield from super().list_limits()
        if not self.unequal_lengths:
            yield "equal lengths"


def _is_claim(parameter: inspect.Parameter) -> bool:
    if parameter.name in _COMMON_WORDS:
        return is_unset_by_default(parameter)
    return parameter.name in KEYWORDS


def make_backend(function: Callable[..., Any], **declared: Any) -> Backend:
    return Backend.declare(function, declared)
