"""What the engine knows of a problem, whichever kind of attention it is."""

import dataclasses
import hashlib
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, ClassVar, Self, TypeVar, cast

DTYPE_BYTES = {"bf16": 2, "fp16": 2, "fp32": 4, "fp8": 1}

HALF_DTYPES = ("bf16", "fp16")

MAX_SIZE = 2**31 - 1
DEFAULT_OP = "flash_attention"


class Mode(StrEnum):
    """Which passes are checked and timed."""

    FWD = "fwd"
    BWD = "bwd"
    FWD_BWD = "fwd_bwd"
    FWD_NO_GRAD = "fwd_no_grad"

    @property
    def has_backward(self) -> bool:
        return self in (Mode.BWD, Mode.FWD_BWD)

    def total(self, forward: int, backward: int) -> int:
        """Returns the amount, such as FLOPs, of the passes that are timed."""
        return {Mode.BWD: backward, Mode.FWD_BWD: forward + backward}.get(self, forward)


@dataclass(frozen=True)
class Source:
    """Something outside the case that is part of the problem. Its content identifies it."""

    location: str = field(compare=False)  # "file:name"
    digest: str


class BaseCase(ABC):
    """One attention problem as plain data. Each family's `Case` is a frozen dataclass of this."""

    family: ClassVar[str]
    length_fields: ClassVar[frozenset[str]]  # the fields that vary along a line of a chart
    further_metrics: ClassVar[tuple[str, ...]] = ()  # which its tables show by default
    batch: int
    n_heads: int
    n_heads_kv: int
    seq_len: int
    seq_len_kv: int
    d_head: int
    d_head_v: int
    dtype: str
    deterministic: bool  # reruns must agree bit for bit
    label: str | None

    @property
    def group_size(self) -> int:
        return self.n_heads // self.n_heads_kv

    @property
    def tokens(self) -> int:
        """How many queries it asks an answer for."""
        return sum(queries for queries, _ in self.lengths)

    @property
    def least_flops_share(self) -> float:
        """The share of its counted FLOPs that no way of solving it can avoid."""
        return 1.0

    @property
    @abstractmethod
    def id(self) -> str:
        """A readable name that differs whenever the problem does."""

    @property
    @abstractmethod
    def has_backward(self) -> bool:
        """Whether gradients are defined for it."""

    @property
    @abstractmethod
    def is_random(self) -> bool:
        """Whether two right answers can differ by more than their rounding."""

    @property
    @abstractmethod
    def is_captured(self) -> bool:
        """Whether its tensors were recorded from a model, and so fix its shape."""

    @property
    @abstractmethod
    def lengths(self) -> list[tuple[int, int]]:
        """Each sequence's number of queries and of keys."""

    @property
    @abstractmethod
    def size(self) -> int:
        """Roughly how much work it is. The gate shows the smallest case that fails."""

    @property
    @abstractmethod
    def tiles(self) -> int:
        """About how many steps a tiled kernel takes. The interpreter's time follows this."""

    @property
    @abstractmethod
    def tile_key(self) -> tuple[int, ...]:
        """Ranks cases by the shared memory that a kernel needs. Equal keys need about the same."""

    @property
    @abstractmethod
    def usual_operator(self) -> str:
        """The operator under which the gate files a trial of this case."""

    @abstractmethod
    def in_dtype(self, dtype: str) -> Self:
        """Returns the nearest case in another dtype."""

    @abstractmethod
    def describe(self) -> str:
        """Returns its sizes in words."""

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """Returns the form in which files store it."""

    @abstractmethod
    def to_columns(self) -> dict[str, Any]:
        """Returns a flat value for each of its family's `columns`."""


CaseT = TypeVar("CaseT", bound=BaseCase)


@dataclass(frozen=True)
class Problem:
    """A case, with the operator that gave it and the mode in which it is run."""

    op: str
    case: BaseCase
    mode: Mode


def digest(content: bytes) -> str:
    """Returns the short fingerprint that stands for `content` in a case id."""
    return hashlib.sha256(content).hexdigest()[:12]


def edited(case: CaseT, **fields: Any) -> CaseT:
    """Returns the case with these fields, and spares the cost of a copy if it has them already."""
    if all(getattr(case, name) == value for name, value in fields.items()):
        return case
    changed: CaseT = dataclasses.replace(cast(Any, case), **fields)
    return changed
