"""One attention problem, as plain data."""

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar, Self

import msgspec

from tritonbench_attn.errors import UsageError
from tritonbench_attn.families.common.cases import (
    SIZES,
    head_tile_key,
    lengths_token,
    real_token,
    shape_token,
    with_default_sizes,
)
from tritonbench_attn.families.softmax.feature import Feature, Kind, feature
from tritonbench_attn.families.softmax.rules import require_valid
from tritonbench_attn.problem import HALF_DTYPES, MAX_SIZE, BaseCase, Source

_BLOCK_DENSITY = 0.5

# The results file holds these for every case, and the other fields only when they are in use.
_ALWAYS_STORED = (*SIZES, "dtype", "causal", "window", "softcap", "scale")


@dataclass(frozen=True)
class Case(BaseCase):
    """One softmax attention problem. docs/reference/kernels.md says what each field means.

    An impossible case raises UsageError.
    """

    family: ClassVar[str] = "softmax"
    # A sweep often shrinks the batch as the length grows.
    length_fields: ClassVar[frozenset[str]] = frozenset(
        ("batch", "seq_len", "seq_len_kv", "kv_lens", "q_lens", "doc_lens")
    )

    batch: int
    n_heads: int
    n_heads_kv: int
    seq_len: int  # the longest of q_lens, where those are given
    seq_len_kv: int  # a cache's capacity; the longest of kv_lens, where keys are packed
    d_head: int
    d_head_v: int
    _: KW_ONLY
    dtype: str = "bf16"
    # The feature table. Flags, shape files, ids, claims, exports and the gate all read it.
    # Ids are stored, so these keep their order and their tokens.
    causal: bool = feature(
        Kind.SWITCH,
        "causal",
        "bottom-right causal mask",
        keyword="causal",
        example=True,
        noun="a causal mask",
    )
    window: tuple[int, int] | None = feature(
        Kind.WINDOW,
        "win{}",
        "sliding window; -1 is unbounded",
        keyword="window",
        flag="--window-size",
        example=(37, 0),
        extremes=((149, 39), (150, 150), (MAX_SIZE, 0), (37, MAX_SIZE)),
        noun="a window",
    )
    chunk_size: int | None = feature(
        Kind.SIZE,
        "chunk{}",
        "a query sees only the keys in its own chunk of N positions",
        keyword="chunk_size",
        example=48,
        extremes=(1, 150, 8192),
        is_common_word=True,
        noun="chunks",
    )
    softcap: float | None = feature(
        Kind.REAL,
        "cap{}",
        "cap logits with X * tanh(logit / X)",
        keyword="softcap",
        example=3.0,
        usual_range=(1.0, 8.0),
        extremes=(0.1, 30.0, 50.0, 1000.0),
        noun="a softcap",
    )
    scale: float | None = feature(
        Kind.REAL,
        "scale{}",
        "softmax scale (default: head dim ** -0.5)",
        keyword="scale",
        example=0.2,
        usual_range=(0.03, 1.0),
        extremes=(0.0, -0.3, 0.001, 4.0),
        noun="a scale given",
    )
    alibi: bool = feature(
        Kind.SWITCH,
        "alibi",
        "ALiBi slopes",
        keyword="alibi_slopes",
        example=True,
        noun="ALiBi",
    )
    sinks: bool = feature(
        Kind.SWITCH, "sinks", "a learnable sink logit for each head", keyword="sinks", example=True
    )
    bias: str | None = feature(  # full: [B, Hq, Sq, Sk]; head: [1, Hq, 1, Sk]; relative: by p - j
        Kind.WORD,
        "{}bias",
        "a learnable bias: full, head or relative",
        keyword="bias",
        example="full",
        noun="a bias",
    )
    q_lens: tuple[int, ...] | None = feature(
        Kind.LENGTHS,
        "q{}",
        "each sequence's queries, which are packed",
        keyword="cu_seqlens_q",
        group="shapes",
        is_layout=True,
    )
    kv_lens: tuple[int, ...] | None = feature(
        Kind.LENGTHS,
        "kv{}",
        "each sequence's keys: 512,0,30x7 (30 of length 7), or a distribution, uniform or "
        "lognormal[,min=N][,seed=N]",
        keyword="kv_lens",
        group="shapes",
        is_layout=True,
    )
    packed_kv: bool = feature(  # keys are packed too, rather than held in a cache
        Kind.SWITCH, "packed", keyword="cu_seqlens_k", is_layout=True
    )
    page_size: int | None = feature(
        Kind.SIZE,
        "page{}",
        "keep the cache in shuffled pages of N keys; 0 for none",
        keyword="page_table",
        group="decoding_attention",
        is_layout=True,
    )
    prefix_len: int | None = feature(  # prefix-LM: causal after these
        Kind.COUNT,
        "prefix{}",
        "keys that every row sees",
        keyword="mask_mod",
        flag="--prefix-length",
        group="flex_attention",
    )
    doc_lens: tuple[int, ...] | None = feature(  # a row sees only its own document
        Kind.LENGTHS,
        "docs{}",
        "the documents of a document mask",
        keyword="mask_mod",
        group="flex_attention",
    )
    mask_mod: Source | None = feature(
        Kind.SOURCE,
        "mask.{}",
        "your own mask_mod(b, h, q_idx, kv_idx)",
        keyword="mask_mod",
        group="flex_attention",
        noun="a general mask",
    )
    score_mod: Source | None = feature(
        Kind.SOURCE,
        "score.{}",
        "your own score_mod(score, b, h, q, kv)",
        keyword="score_mod",
        group="flex_attention",
        noun="a score_mod",
    )
    dropout: float = feature(
        Kind.REAL,
        "drop{}",
        "dropout probability",
        keyword="dropout_p",
        example=0.2,
        usual_range=(0.1, 0.5),
        extremes=(0.01, 0.9),
        off=0.0,
    )
    deterministic: bool = feature(
        Kind.SWITCH, "det", "ask for bit-identical reruns, and verify them"
    )
    kv_dtype: str | None = feature(
        Kind.WORD,
        "{}cache",
        "quantise K and V to fp8 or int8, under 16-bit queries; or none",
        keyword="k_descale",
        group="serving",
        example="fp8",
        noun="a quantised cache",
    )
    v_from_k: bool = feature(
        Kind.SWITCH,
        "latent",
        "latent attention: v is the first --d-head-v columns of k",
        group="serving",
        example=True,
        noun="v from k",
    )
    top_k: int | None = feature(
        Kind.SIZE,
        "top{}",
        "each query sees only N listed keys",
        keyword="key_indices",
        group="serving",
        example=48,
        extremes=(1, 150, 256),
        noun="top-k",
    )
    tree: tuple[int, ...] | None = feature(
        Kind.BRANCHING,
        "tree{}",
        "the queries are a tree of drafts with this branching: 2,2 has 7 nodes",
        keyword="tree_mask",
        group="serving",
        example=(3, 3, 3),
        noun="a tree",
    )
    block_size: int | None = feature(
        Kind.SIZE,
        "block{}",
        "block-sparse: a table says which N x N blocks of the scores are kept",
        keyword="block_mask",
        example=32,
        noun="a block mask",
    )
    block_density: float | None = feature(
        Kind.REAL, "density{}", f"the share of blocks that are kept (default: {_BLOCK_DENSITY})"
    )
    block_sharing: str | None = feature(
        Kind.WORD,
        "{}blocks",
        "one table for each group of heads, or for all heads and sequences: group or all",
    )
    capture: Source | None = feature(  # recorded tensors, in place of random ones
        Kind.SOURCE, "capture.{}", is_layout=True
    )
    label: str | None = field(default=None, compare=False)  # for people: no part of the problem

    def __post_init__(self) -> None:
        # One problem has one spelling, so that it has one id.
        for name in features_of_kind(Kind.WINDOW, Kind.LENGTHS, Kind.BRANCHING):
            if (values := getattr(self, name)) is not None:
                object.__setattr__(self, name, tuple(values))
        if self.window == (-1, -1):
            object.__setattr__(self, "window", None)
        if self.block_size is not None and self.block_density is None:
            object.__setattr__(self, "block_density", _BLOCK_DENSITY)
        require_valid(self, features_of_kind(Kind.SIZE))

    @classmethod
    def of(cls, **fields: Any) -> Self:
        """Makes a case whose KV heads, key length and value dim default to the query's."""
        return cls(**with_default_sizes(fields))

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Reads what `to_dict` gave. Fields from a later release are ignored."""
        fields = {name: value for name, value in stored.items() if value is not None}
        try:
            return msgspec.convert(with_default_sizes(fields), cls)
        except msgspec.ValidationError as error:
            raise UsageError(str(error)) from error

    def to_dict(self) -> dict[str, Any]:
        return {
            name: dataclasses.asdict(value) if isinstance(value, Source) else value
            for name, default in _DEFAULTS.items()
            if (value := getattr(self, name)) != default or name in _ALWAYS_STORED
        }

    def to_columns(self) -> dict[str, Any]:
        cells = {name: _in_a_cell(getattr(self, name)) for name in _DEFAULTS if name != "window"}
        cells["window_left"], cells["window_right"] = self.window or (None, None)
        return cells

    def describe(self) -> str:
        return (
            f"batch {self.batch}, heads {self.n_heads}/{self.n_heads_kv}, queries {self.seq_len}, "
            f"keys {self.seq_len_kv}, head dim {self.d_head}"
        )

    def in_dtype(self, dtype: str) -> Self:
        kv_dtype = self.kv_dtype if dtype in HALF_DTYPES else None
        return dataclasses.replace(self, dtype=dtype, kv_dtype=kv_dtype)

    @property
    def is_quantised(self) -> bool:
        return self.dtype == "fp8" or self.kv_dtype is not None

    @property
    def has_backward(self) -> bool:
        return not self.is_quantised

    @property
    def has_general_mask(self) -> bool:
        """Whether it takes more than `causal`, `window` and lengths to say what a row sees."""
        return self.prefix_len is not None or bool(self.doc_lens or self.mask_mod)

    @property
    def is_random(self) -> bool:
        return self.dropout > 0

    @property
    def is_captured(self) -> bool:
        return self.capture is not None

    @property
    def size(self) -> int:
        return self.n_heads * sum(queries * keys for queries, keys in self.lengths)

    @property
    def tiles(self) -> int:
        steps = sum(-(-queries // 64) * (2 + keys // 64) for queries, keys in self.lengths)
        return self.n_heads * steps * (3 if max(self.d_head, self.d_head_v) > 128 else 1)

    @property
    def tile_key(self) -> tuple[int, ...]:
        return *head_tile_key(self), self.kv_dtype is None

    @property
    def usual_operator(self) -> str:
        if self.dtype == "fp8":
            return "fp8_attention"
        if self.packed_kv:
            return "varlen_attention"
        return "decoding_attention" if self.kv_lens else "flash_attention"

    @property
    def softmax_scale(self) -> float:
        return self.d_head**-0.5 if self.scale is None else self.scale

    @property
    def out_dtype(self) -> str:
        return "bf16" if self.dtype == "fp8" else self.dtype

    @property
    def lengths(self) -> list[tuple[int, int]]:
        """Each sequence's number of queries and of keys."""
        queries = self.q_lens or (self.seq_len,) * self.batch
        keys = self.kv_lens or (self.seq_len_kv,) * self.batch
        return list(zip(queries, keys, strict=True))

    @property
    def id(self) -> str:
        """A readable name that differs whenever the problem does. Stored files rely on its form."""
        tokens = [
            FEATURES[name].token.format(_in_id(FEATURES[name].kind, value))
            for name, value in features_of(self).items()
        ]
        return "-".join([shape_token(self), self.dtype, *tokens])


_DEFAULTS = {field.name: field.default for field in dataclasses.fields(Case)}
FEATURES: dict[str, Feature] = {
    field.name: field.metadata[Feature] for field in dataclasses.fields(Case) if field.metadata
}

COLUMNS = (*(name for name in _DEFAULTS if name != "window"), "window_left", "window_right")


def features_of(case: Case) -> dict[str, Any]:
    """Returns the value of each feature that the case uses."""
    values = {name: getattr(case, name) for name in FEATURES}
    return {
        name: value for name, value in values.items() if value not in (FEATURES[name].off, None)
    }


@functools.cache
def features_of_kind(*kinds: Kind) -> tuple[str, ...]:
    return tuple(name for name, declared in FEATURES.items() if declared.kind in kinds)


def _in_id(kind: Kind, value: Any) -> str:
    match kind:
        case Kind.REAL:
            return real_token(value)
        case Kind.WINDOW:
            return "_".join("inf" if side < 0 else str(side) for side in value)
        case Kind.LENGTHS | Kind.BRANCHING:
            return lengths_token(value)
        case Kind.SOURCE:
            return str(value.digest)
    return str(value)


def _in_a_cell(value: object) -> object:
    if isinstance(value, tuple):
        return " ".join(map(str, value))  # a spreadsheet would read 4,096 as one number
    return value.location if isinstance(value, Source) else value
