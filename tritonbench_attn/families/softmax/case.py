"""One attention problem, as plain data."""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Self

from tritonbench_attn.errors import UsageError, unknown
from tritonbench_attn.families.softmax.feature import Feature, Kind, feature

DTYPE_BYTES = {"bf16": 2, "fp16": 2, "fp32": 4, "fp8": 1}
KV_DTYPES = ("fp8", "int8")
HALF_DTYPES = ("bf16", "fp16")
BIAS_KINDS = ("full", "head", "relative")
SIZES = ("batch", "n_heads", "n_heads_kv", "seq_len", "seq_len_kv", "d_head", "d_head_v")
MAX_SIZE = 2**31 - 1

# The results file holds these for every case, and the other fields only when they are in use.
_ALWAYS_STORED = (*SIZES, "dtype", "causal", "window", "softcap", "scale")


@dataclass(frozen=True)
class Source:
    """Something outside the case that is part of the problem. Its content identifies it."""

    location: str = field(compare=False)  # "file:name"
    digest: str


@dataclass(frozen=True)
class Case:
    """docs/method.md says what each field means. An impossible case raises UsageError."""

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
        Kind.SWITCH, "causal", "bottom-right causal mask", keyword="causal", example=True
    )
    window: tuple[int, int] | None = feature(
        Kind.WINDOW,
        "win{}",
        "sliding window; -1 is unbounded",
        keyword="window",
        flag="--window-size",
        example=(37, 0),
    )
    chunk_size: int | None = feature(
        Kind.SIZE,
        "chunk{}",
        "a query sees only the keys in its own chunk of N positions",
        keyword="chunk_size",
        example=48,
        is_common_word=True,
    )
    softcap: float | None = feature(
        Kind.REAL, "cap{}", "cap logits with X * tanh(logit / X)", keyword="softcap", example=3.0
    )
    scale: float | None = feature(
        Kind.REAL,
        "scale{}",
        "softmax scale (default: head dim ** -0.5)",
        keyword="scale",
        example=0.2,
    )
    alibi: bool = feature(
        Kind.SWITCH, "alibi", "ALiBi slopes", keyword="alibi_slopes", example=True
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
    )
    score_mod: Source | None = feature(
        Kind.SOURCE,
        "score.{}",
        "your own score_mod(score, b, h, q, kv)",
        keyword="score_mod",
        group="flex_attention",
    )
    dropout: float = feature(
        Kind.REAL, "drop{}", "dropout probability", keyword="dropout_p", example=0.2, off=0.0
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
    )
    v_from_k: bool = feature(
        Kind.SWITCH,
        "latent",
        "latent attention: v is the first --d-head-v columns of k",
        group="serving",
        example=True,
    )
    top_k: int | None = feature(
        Kind.SIZE,
        "top{}",
        "each query sees only N listed keys",
        keyword="key_indices",
        group="serving",
        example=48,
    )
    tree: tuple[int, ...] | None = feature(
        Kind.BRANCHING,
        "tree{}",
        "the queries are a tree of drafts with this branching: 2,2 has 7 nodes",
        keyword="tree_mask",
        group="serving",
        example=(3, 3, 3),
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
        self._check_sizes()
        self._check_logits()
        self._check_lengths()
        self._check_masks()
        self._check_cache()
        self._check_tree()

    @classmethod
    def of(cls, **fields: Any) -> Self:
        """A case whose KV heads, key length and value dim default to the query's."""
        for name, like in (
            ("n_heads_kv", "n_heads"),
            ("seq_len_kv", "seq_len"),
            ("d_head_v", "d_head"),
        ):
            if fields.get(name) is None:
                fields[name] = fields.get(like)
        return cls(**fields)

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """The inverse of `to_dict`. Fields from a later release are ignored."""
        fields = {name: stored[name] for name in _DEFAULTS if stored.get(name) is not None}
        for name in features_of_kind(Kind.SOURCE):
            if name in fields:
                fields[name] = Source(fields[name]["location"], fields[name]["digest"])
        return cls.of(**fields)

    def to_dict(self) -> dict[str, Any]:
        return {
            name: dataclasses.asdict(value) if isinstance(value, Source) else value
            for name, default in _DEFAULTS.items()
            if (value := getattr(self, name)) != default or name in _ALWAYS_STORED
        }

    @property
    def group_size(self) -> int:
        return self.n_heads // self.n_heads_kv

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
        """Readable, and different whenever the problem differs. Stored files rely on this form."""
        shape = (
            f"b{self.batch}-h{_pair(self.n_heads, self.n_heads_kv)}"
            f"-s{_pair(self.seq_len, self.seq_len_kv)}-d{_pair(self.d_head, self.d_head_v)}"
        )
        tokens = [
            FEATURES[name].token.format(_in_id(FEATURES[name].kind, value))
            for name, value in features_of(self).items()
        ]
        return "-".join([shape, self.dtype, *tokens])

    def _check_sizes(self) -> None:
        used = [name for name in features_of_kind(Kind.SIZE) if getattr(self, name) is not None]
        for name in (*SIZES, *used):
            size = getattr(self, name)
            if type(size) is not int or not 0 < size <= MAX_SIZE:
                raise UsageError(f"{name} must be a whole number from 1 to 2^31 - 1, not {size!r}")
        if self.n_heads % self.n_heads_kv:
            raise UsageError(
                f"n_heads ({self.n_heads}) must be a multiple of n_heads_kv ({self.n_heads_kv})"
            )
        if self.dtype not in DTYPE_BYTES:
            raise unknown("dtype", str(self.dtype), DTYPE_BYTES)

    def _check_logits(self) -> None:
        if self.softcap is not None and not 0 < self.softcap < math.inf:
            raise UsageError(f"softcap must be positive and finite, not {self.softcap}")
        if self.scale is not None and not math.isfinite(self.scale):
            raise UsageError(f"scale must be finite, not {self.scale}")
        if not 0 <= self.dropout < 1:
            raise UsageError(f"dropout must be at least 0 and below 1, not {self.dropout}")
        if self.bias is not None and self.bias not in BIAS_KINDS:
            raise unknown("bias", str(self.bias), BIAS_KINDS)

    def _check_lengths(self) -> None:
        for name, bound in (("q_lens", "seq_len"), ("kv_lens", "seq_len_kv")):
            if (lens := getattr(self, name)) is None:
                continue
            if len(lens) != self.batch:
                raise UsageError(f"{name} has {len(lens)} entries, but batch is {self.batch}")
            most = getattr(self, bound)
            if not all(type(n) is int and 0 <= n <= most for n in lens):
                raise UsageError(f"{name} must be whole numbers from 0 to {bound} ({most})")
            if (name == "q_lens" or self.packed_kv) and max(lens) != most:
                raise UsageError(f"{bound} ({most}) must be the longest of {name} when packed")
        if self.packed_kv and (self.q_lens is None or self.kv_lens is None or self.page_size):
            raise UsageError("packed_kv needs q_lens and kv_lens, and excludes page_size")
        if self.kv_lens is None and (self.page_size or self.q_lens):
            raise UsageError("page_size and q_lens each need kv_lens")

    def _check_masks(self) -> None:
        window = self.window
        if window and (len(window) != 2 or not all(type(n) is int and n >= -1 for n in window)):
            raise UsageError(f"window must be two whole numbers, each -1 or more, not {window}")
        if self.prefix_len is not None:
            if type(self.prefix_len) is not int or self.prefix_len < 0:
                raise UsageError(f"prefix_len must be 0 or more, not {self.prefix_len!r}")
            if self.causal:
                raise UsageError("prefix_len is causal after its prefix: leave causal off")
        if self.doc_lens is not None and not (
            all(type(n) is int and n >= 0 for n in self.doc_lens)
            and sum(self.doc_lens) == self.seq_len == self.seq_len_kv
        ):
            raise UsageError("doc_lens must add up to seq_len, which must equal seq_len_kv")
        if self.kv_lens is not None and (self.doc_lens or self.prefix_len is not None):
            raise UsageError("doc_lens and prefix_len cannot be combined with kv_lens")
        if (self.q_lens or self.page_size) and (self.bias or self.mask_mod or self.score_mod):
            raise UsageError("packed and paged cases take no bias, mask_mod or score_mod")

    def _check_cache(self) -> None:
        if self.kv_dtype is not None and self.kv_dtype not in KV_DTYPES:
            raise unknown("kv_dtype", str(self.kv_dtype), KV_DTYPES)
        if self.kv_dtype and self.dtype not in HALF_DTYPES:
            raise UsageError(f"kv_dtype needs queries in bf16 or fp16, not in {self.dtype}")
        if self.v_from_k and self.d_head_v > self.d_head:
            raise UsageError(
                f"with v_from_k, d_head_v ({self.d_head_v}) must be at most d_head ({self.d_head})"
            )
        if self.dropout and (self.kv_dtype or self.v_from_k):  # its mask is read back through v
            raise UsageError("dropout cannot be combined with kv_dtype or v_from_k")

    def _check_tree(self) -> None:
        if self.tree is None:
            return
        if not self.tree or not all(type(n) is int and n > 0 for n in self.tree):
            raise UsageError(f"tree must be whole numbers from 1, such as 2,2, not {self.tree}")
        if self.q_lens:
            raise UsageError("a tree cannot be combined with q_lens")
        if (nodes := tree_nodes(self.tree)) != self.seq_len:
            raise UsageError(f"this tree has {nodes} nodes, so seq_len cannot be {self.seq_len}")
        if (fewest := min(self.kv_lens or (self.seq_len_kv,))) < nodes:
            raise UsageError(
                f"the tree's {nodes} nodes are a sequence's last keys, but one has only {fewest}"
            )


_DEFAULTS = {field.name: field.default for field in dataclasses.fields(Case)}
FEATURES: dict[str, Feature] = {
    field.name: field.metadata[Feature] for field in dataclasses.fields(Case) if field.metadata
}


def features_of(case: Case) -> dict[str, Any]:
    """The value of each feature that the case uses."""
    values = {name: getattr(case, name) for name in FEATURES}
    return {
        name: value for name, value in values.items() if value not in (FEATURES[name].off, None)
    }


def is_quantised(case: Case) -> bool:
    """Such a case has no backward."""
    return case.dtype == "fp8" or case.kv_dtype is not None


def tree_nodes(branching: Sequence[int]) -> int:
    nodes = 1
    for children in reversed(branching):
        if (nodes := 1 + children * nodes) > MAX_SIZE:
            raise UsageError("this tree has over 2^31 - 1 nodes")
    return nodes


@functools.cache
def features_of_kind(*kinds: Kind) -> tuple[str, ...]:
    return tuple(name for name, declared in FEATURES.items() if declared.kind in kinds)


def digest(content: bytes) -> str:
    """The short fingerprint that stands for `content` in a case id."""
    return hashlib.sha256(content).hexdigest()[:12]


def _pair(first: int, second: int) -> str:
    return str(first) if first == second else f"{first}x{second}"


def _in_id(kind: Kind, value: Any) -> str:
    match kind:
        case Kind.REAL:
            return repr(float(value)).removesuffix(".0")
        case Kind.WINDOW:
            return "_".join("inf" if side < 0 else str(side) for side in value)
        case Kind.LENGTHS | Kind.BRANCHING:
            return _lengths(value)
        case Kind.SOURCE:
            return str(value.digest)
    return str(value)


def _lengths(lens: tuple[int, ...]) -> str:
    if len(lens) <= 3:
        return "_".join(map(str, lens))
    return f"{min(lens)}to{max(lens)}.{digest(','.join(map(str, lens)).encode())}"
