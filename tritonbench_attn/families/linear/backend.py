"""What a linear backend declares: its variants, the keywords that it claims, and its limits."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self

from tritonbench_attn.backends.backend import BaseBackend, is_unset_by_default
from tritonbench_attn.errors import UsageError, at, require_known
from tritonbench_attn.families.linear.case import GATES, VARIANTS, LinearCase
from tritonbench_attn.problem import HALF_DTYPES
from tritonbench_attn.reasons import Reason, Stop
from tritonbench_attn.user_code.loading import with_keywords

if TYPE_CHECKING:
    from tritonbench_attn.families.linear.binding import LinearBinding

# The keyword by which a backend claims each field of a case.
FEATURES = {
    "scale": "scale",
    "q_lens": "cu_seqlens",
    "initial_state": "initial_state",
    "pool_size": "state_indices",
}
KEYWORDS = (*GATES, *FEATURES.values(), "deterministic")
_DTYPES = (*HALF_DTYPES, "fp32")


@dataclass(frozen=True, kw_only=True)
class LinearBackend(BaseBackend):
    """A backend of linear attention. `register_backend` describes the fields."""

    family: ClassVar[str] = "linear"

    variants: Collection[str] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        with at(self.name):
            require_known("variant", self.variants or (), VARIANTS)
            require_known("dtype", self.dtypes or (), _DTYPES)
            require_known("keyword", self.needs, FEATURES.values())
            for variant in self.variants or ():
                if absent := [gate for gate in VARIANTS[variant] if gate not in self.keywords]:
                    raise UsageError(f"{variant} has the gate {absent[0]}, which it does not name")
            if "state_indices" in self.keywords and "initial_state" not in self.keywords:
                raise UsageError("with state_indices, it must take the pool as initial_state")
            if self.lossy or self.batch_invariant:
                raise UsageError("`lossy` and `batch_invariant` are for softmax attention only")
        self.require_known_keywords(KEYWORDS)

    @cached_property
    def keywords(self) -> frozenset[str]:
        return frozenset(each.name for each in self.parameters if each.name in KEYWORDS)

    @property
    def claimed_dtypes(self) -> tuple[str, ...]:
        return HALF_DTYPES if self.dtypes is None else tuple(self.dtypes)

    @cached_property
    def possible_variants(self) -> tuple[str, ...]:
        """Those that it declares, or else all whose gates it names."""
        if self.variants is not None:
            return tuple(name for name in VARIANTS if name in self.variants)
        return tuple(name for name, gates in VARIANTS.items() if self.keywords.issuperset(gates))

    @property
    def is_clear(self) -> bool:
        """Whether it is known which variants it computes."""
        return self.variants is not None or len(self.possible_variants) == 1

    @property
    def claimed_variants(self) -> tuple[str, ...]:
        """The variants that it is tried in. Raises UsageError if those are not known."""
        if not self.is_clear:
            named = self.keywords.intersection(GATES)
            likely = [name for name, gates in VARIANTS.items() if set(gates) == named]
            raise UsageError(
                f"{self.name} names {' and '.join(VARIANTS[likely[0]])}, so it may compute "
                f"{' or '.join(likely)}: give --variant, or declare its variants in "
                "register_backend"
            )
        return self.possible_variants

    def narrowed(self, variants: Sequence[str]) -> Self:
        """Returns it with only these variants. If it declared none, it must name their gates."""
        if self.variants is not None:
            variants = [name for name in variants if name in self.variants]
        return dataclasses.replace(self, variants=variants)

    def bind(
        self, inputs: Any, differentiate: Collection[str] = (), **overrides: Any
    ) -> LinearBinding:
        from tritonbench_attn.families.linear.binding import LinearBinding

        return LinearBinding(self, inputs, differentiate, **overrides)

    def declared_obstacles(self, case: LinearCase) -> Iterator[Reason]:
        if case.dtype not in (self.dtypes or _DTYPES):
            yield Reason(Stop.LIMIT, f"no {case.dtype} support")
            return
        if case.variant not in self.possible_variants:
            yield Reason(Stop.UNCLAIMED, f"does not compute {case.variant}")
            return
        used = keywords_used(case)
        if unclaimed := [name for name in used if name not in self.keywords]:
            yield Reason(Stop.UNCLAIMED, f"does not claim {', '.join(unclaimed)}")
        yield from self.unmet_needs(used)
        for text in self.exceeded_sizes(case):
            yield Reason(Stop.LIMIT, text)

    def claims_features(self, case: LinearCase, features: Collection[str]) -> bool:
        needed = [FEATURES[name] for name in features if name in FEATURES]
        return case.variant in self.possible_variants and self.keywords.issuperset(needed)

    def list_claims(self) -> list[str]:
        return [*self.possible_variants, *(k for k in FEATURES.values() if k in self.keywords)]

    def list_unclaimed(self) -> list[str]:
        claimed = {*self.keywords, *self.claimed_dtypes}
        return [name for name in (*FEATURES.values(), *_DTYPES) if name not in claimed]


def keywords_used(case: LinearCase) -> list[str]:
    """Returns the keywords that express a case."""
    stored = case.to_dict()
    features = (keyword for name, keyword in FEATURES.items() if stored.get(name) is not None)
    return [*case.gates, *features]


def names_a_gate(function: Callable[..., Any]) -> bool:
    """Whether a function takes a gate. A `beta` with a number for its default is something else."""
    try:
        parameters = inspect.signature(with_keywords(function)).parameters
    except (TypeError, ValueError):  # it is a builtin
        return False
    takes_beta = "beta" in parameters and is_unset_by_default(parameters["beta"])
    return takes_beta or "log_decay" in parameters
