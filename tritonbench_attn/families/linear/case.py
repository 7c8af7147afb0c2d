"""One linear attention problem, as plain data, with the FLOPs and bytes that it asks for."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar, Self

import msgspec

from tritonbench_attn.errors import UsageError, require_known
from tritonbench_attn.families.common import cases
from tritonbench_attn.problem import DTYPE_BYTES, BaseCase, Mode, edited

LINEAR_OP = "linear_attention"
GATES = ("log_decay", "beta")
# The gates that each variant has. One with beta is a delta rule.
VARIANTS = {
    "gdn": ("log_decay", "beta"),
    "kda": ("log_decay", "beta"),
    "gla": ("log_decay",),
    "mamba2": ("log_decay",),
    "delta": ("beta",),
}
# A results file gives these for every case. In a linear one they follow from the rest.
FIXED_FIELDS = ("seq_len_kv", "causal", "window", "softcap")


@dataclass(frozen=True)
class LinearCase(BaseCase):
    """One linear attention problem. docs/reference/kernels.md says what each field means.

    An impossible case raises UsageError.
    """

    family: ClassVar[str] = "linear"
    length_fields: ClassVar[frozenset[str]] = frozenset(
        ("batch", "seq_len", "seq_len_kv", "q_lens")
    )
    further_metrics: ClassVar[tuple[str, ...]] = ("tflops", "gbps", "tokens_per_s")

    variant: str
    batch: int
    n_heads: int  # of v, the gates and the state
    n_heads_kv: int  # of q and k
    seq_len: int  # the longest of q_lens, where those are given
    d_head: int
    d_head_v: int
    _: KW_ONLY
    dtype: str = "bf16"
    scale: float | None = None
    q_lens: tuple[int, ...] | None = None  # the sequences are packed, and have these lengths
    initial_state: bool = False
    pool_size: int | None = None  # the states lie in a pool of this many slots
    padding: int = 0  # so many of the sequences are padding requests, which have no slot
    deterministic: bool = False
    label: str | None = field(default=None, compare=False)  # for people: no part of the problem

    def __post_init__(self) -> None:
        # One problem has one spelling, so that it has one id.
        if self.q_lens is not None:
            object.__setattr__(self, "q_lens", tuple(self.q_lens))
        if self.pool_size is not None:
            object.__setattr__(self, "initial_state", True)
        require_known("variant", [self.variant], VARIANTS)
        cases.require_valid_sizes(self, ["pool_size"])
        cases.require_finite_scale(self.scale)
        if self.dtype == "fp8":
            raise UsageError("linear attention runs in bf16, fp16 or fp32, not in fp8")
        if self.q_lens is not None:
            self._check_lengths(self.q_lens)
        self._check_pool()

    def _check_lengths(self, lens: tuple[int, ...]) -> None:
        if len(lens) != self.batch:
            raise UsageError(f"q_lens has {len(lens)} entries, but batch is {self.batch}")
        if not all(type(length) is int and length >= 0 for length in lens):
            raise UsageError("q_lens must be whole numbers from 0")
        if max(lens) != self.seq_len:
            raise UsageError(f"seq_len ({self.seq_len}) must be the longest of q_lens")

    def _check_pool(self) -> None:
        if self.padding and self.pool_size is None:
            raise UsageError("padding needs pool_size, as a padding request is one without a slot")
        if type(self.padding) is not int or not 0 <= self.padding < self.batch:
            raise UsageError(f"padding must be from 0 to one less than batch ({self.batch})")
        if self.pool_size is not None and self.pool_size < self.batch - self.padding:
            requests = self.batch - self.padding
            raise UsageError(f"a pool of {self.pool_size} slots cannot hold {requests} sequences")

    @classmethod
    def of(cls, **fields: Any) -> Self:
        """Makes a case in which `n_heads_kv` defaults to `n_heads`, and `d_head_v` to `d_head`."""
        filled = cases.with_default_sizes(fields)
        filled.pop("seq_len_kv", None)
        return cls(**filled)

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Reads what `to_dict` gave. Fields from a later release are ignored."""
        fields = {name: value for name, value in stored.items() if value is not None}
        try:
            case = msgspec.convert(cases.with_default_sizes(fields), cls)
        except msgspec.ValidationError as error:
            raise UsageError(str(error)) from error
        own = case.to_dict()
        for name in FIXED_FIELDS:
            if fields.get(name, own[name]) != own[name]:
                raise UsageError(f"linear attention cannot have {name} {fields[name]!r:.40}")
        return case

    def to_dict(self) -> dict[str, Any]:
        stored = {
            each.name: value
            for each in dataclasses.fields(self)
            if (value := getattr(self, each.name)) != each.default
            or each.name in ("dtype", "scale")
        }
        return stored | {
            "seq_len_kv": self.seq_len,
            "causal": True,
            "window": None,
            "softcap": None,
        }

    def to_columns(self) -> dict[str, Any]:
        cells = {name: getattr(self, name) for name in COLUMNS}
        cells["q_lens"] = " ".join(map(str, self.q_lens)) if self.q_lens else None
        return cells | {"seq_len_kv": self.seq_len, "causal": True}

    def describe(self) -> str:
        return (
            f"{self.variant}, batch {self.batch}, heads {self.n_heads}/{self.n_heads_kv}, "
            f"tokens {self.seq_len}, head dims {self.d_head}/{self.d_head_v}"
        )

    def in_dtype(self, dtype: str) -> Self:
        return edited(self, dtype=dtype)

    def with_lengths(self, lens: Sequence[int]) -> Self:
        """Returns the case with these sequences. If it is not packed, each is as the longest."""
        batch = len(lens)
        return edited(
            self,
            batch=batch,
            seq_len=max(lens, default=0),
            q_lens=tuple(lens) if self.q_lens else None,
            pool_size=max(self.pool_size, batch) if self.pool_size else None,
            padding=min(self.padding, batch - 1),
        )

    @property
    def id(self) -> str:
        tokens = [self.variant, cases.shape_token(self), self.dtype]
        if self.scale is not None:
            tokens.append(f"scale{cases.real_token(self.scale)}")
        if self.q_lens:
            tokens.append(f"q{cases.lengths_token(self.q_lens)}")
        if self.initial_state:
            tokens.append(f"pool{self.pool_size}" if self.pool_size else "state")
        if self.padding:
            tokens.append(f"pad{self.padding}")
        if self.deterministic:
            tokens.append("det")
        return "-".join(tokens)

    @property
    def seq_len_kv(self) -> int:  # type: ignore[override]
        return self.seq_len

    @property
    def lens(self) -> tuple[int, ...]:
        return self.q_lens or (self.seq_len,) * self.batch

    @property
    def lengths(self) -> list[tuple[int, int]]:
        return [(length, length) for length in self.lens]

    @property
    def tokens(self) -> int:
        """Its tokens, less those of the padding requests, which come last."""
        return sum(self.lens[: self.batch - self.padding])

    @property
    def gates(self) -> tuple[str, ...]:
        return VARIANTS[self.variant]

    @property
    def decays_by_channel(self) -> bool:
        return self.variant in ("kda", "gla")

    @property
    def output_scale(self) -> float:
        return self.d_head**-0.5 if self.scale is None else self.scale

    @property
    def has_backward(self) -> bool:
        return self.pool_size is None

    @property
    def is_random(self) -> bool:
        return False

    @property
    def is_captured(self) -> bool:
        return False

    @property
    def size(self) -> int:
        return self.n_heads * (sum(self.lens) + self.batch) * (self.d_head + self.d_head_v) // 2

    @property
    def tiles(self) -> int:
        chunks = sum(1 + length // 64 for length in self.lens)
        width = math.ceil(max(self.d_head, self.d_head_v) / 64)
        return self.n_heads * chunks * width * (2 if self.decays_by_channel else 1)

    @property
    def tile_key(self) -> tuple[int, ...]:
        return cases.head_tile_key(self)

    @property
    def usual_operator(self) -> str:
        return LINEAR_OP

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Returns the shape of each floating-point tensor that a kernel is given."""
        batch, length = (1, sum(self.q_lens)) if self.q_lens else (self.batch, self.seq_len)
        by_head = (batch, self.n_heads, length)
        shapes: dict[str, tuple[int, ...]] = {
            "q": (batch, self.n_heads_kv, length, self.d_head),
            "k": (batch, self.n_heads_kv, length, self.d_head),
            "v": (*by_head, self.d_head_v),
            **dict.fromkeys(self.gates, by_head),
        }
        if self.decays_by_channel:
            shapes["log_decay"] = (*by_head, self.d_head)
        if self.initial_state:
            states = self.pool_size or self.batch
            shapes["initial_state"] = (states, self.n_heads, self.d_head, self.d_head_v)
        return shapes

    def flops(self, mode: Mode) -> int:
        """Counts the recurrence, so that the figure does not depend on a kernel's chunk."""
        products = 3 if "beta" in self.gates else 2  # the write, the read, and the correction
        forward = 2 * products * self.tokens * self.n_heads * self.d_head * self.d_head_v
        return mode.total(forward, 2 * forward)

    @property
    def least_flops_share(self) -> float:
        """A short sequence is cheaper to solve by its pairs of tokens, without any state."""
        by_pairs = min(filter(None, self.lens)) * (self.d_head + self.d_head_v)
        return min(1.0, by_pairs / (6 * self.d_head * self.d_head_v))

    def bytes(self, mode: Mode) -> int:
        elements = 2 * self.n_heads_kv * self.d_head + 2 * self.n_heads * self.d_head_v
        gates = len(self.gates) + (self.d_head - 1 if self.decays_by_channel else 0)
        forward = self.tokens * (DTYPE_BYTES[self.dtype] * elements + 4 * self.n_heads * gates)
        if self.initial_state:  # each is read and written
            states = self.batch - self.padding
            forward += 2 * states * 4 * self.n_heads * self.d_head * self.d_head_v
        return mode.total(forward, 2 * forward)


COLUMNS = tuple(each.name for each in dataclasses.fields(LinearCase))
