"""The options that operators take: a case's shape and features. Flags and files share them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from tritonbench_attn.errors import UsageError, unknown
from tritonbench_attn.families.linear.case import VARIANTS
from tritonbench_attn.families.softmax.case import FEATURES
from tritonbench_attn.families.softmax.feature import Feature, Kind
from tritonbench_attn.families.softmax.rules import KV_DTYPES
from tritonbench_attn.options import dashed, one_of
from tritonbench_attn.parsing import values
from tritonbench_attn.workloads import lengths


@dataclass(frozen=True)
class CaseOption:
    name: str  # the operator's keyword, and the Case's field where there is one
    parse: Callable[[str], Any]
    metavar: str | None  # None for a switch
    help: str
    spelling: str | None = None  # the flag, where it is not the name

    @property
    def flag(self) -> str:
        return self.spelling or dashed(self.name)

    @property
    def is_swept(self) -> bool:
        """Whether commas separate values to sweep, rather than the parts of one value."""
        return self.metavar is None or self.metavar.endswith(",...")

    def sweep(self, text: str) -> tuple[Any, ...]:
        if self.metavar == "N,...":
            values.check_thousands(text)
        return tuple(map(self.parse, text.split(",") if self.is_swept else [text]))


def _size(name: str, help: str, parse: Callable[[str], int] = values.size) -> CaseOption:
    return CaseOption(name, parse, "N,...", help)


def _window(text: str) -> tuple[int, int]:
    sides = values.numbers(text)
    if len(sides) != 2:
        raise UsageError(
            f"expected LEFT,RIGHT such as 255,0 (-1 is unbounded), not {values.quoted(text)}"
        )
    return values.whole(sides[0], least=-1), values.whole(sides[1], least=-1)


def _branching(text: str) -> tuple[int, ...]:
    return tuple(map(values.size, values.numbers(text)))


def _kv_dtype(text: str) -> str | None:
    """Reads a cache's dtype. None keeps it in the queries' dtype, which servers call auto."""
    if (name := values.dtype_name(text)) in ("none", "auto"):
        return None
    if name not in KV_DTYPES:
        raise UsageError(
            f"expected fp8 (e4m3), int8, or none to keep --dtype, not {values.quoted(text)}"
        )
    return name


def _variant(text: str) -> str:
    return one_of("variant", VARIANTS)(values.word(text))


_BY_KIND: dict[Kind, tuple[Callable[[str], Any], str | None]] = {
    Kind.SWITCH: (values.boolean, None),
    Kind.SIZE: (values.size, "N,..."),
    Kind.COUNT: (values.whole, "N,..."),
    Kind.REAL: (values.real, "X,..."),
    Kind.WORD: (values.word, "KIND,..."),
    Kind.WINDOW: (_window, "L,R"),
    Kind.LENGTHS: (lengths.parse, "LENGTHS"),
    Kind.BRANCHING: (_branching, "N,N"),
    Kind.SOURCE: (str.strip, "FILE:FUNC"),
}
# Pages of 0 are no pages, and documents cannot be drawn from a distribution.
_OWN_PARSERS: dict[str, Callable[[str], Any]] = {
    "page_size": values.whole,
    "doc_lens": lengths.parse_list,
    "kv_dtype": _kv_dtype,
}
# `none` switches these off. The other features decide a case's sizes, so they are never swept.
OPTIONAL_FEATURES = {
    name for name, feature in FEATURES.items() if feature.kind not in (Kind.LENGTHS, Kind.BRANCHING)
}


def _features(group: str) -> Iterator[CaseOption]:
    for name, feature in FEATURES.items():
        if feature.help and feature.group == group:
            parse, metavar = _BY_KIND[feature.kind]
            parse = _OWN_PARSERS.get(name, parse)
            if name in OPTIONAL_FEATURES:
                parse = _or_none(parse, feature)
            yield CaseOption(name, parse, metavar, feature.help, feature.flag)


def _or_none(parse: Callable[[str], Any], feature: Feature) -> Callable[[str], Any]:
    return lambda text: feature.off if values.word(text) == "none" else parse(text)


GROUPS = {
    "shapes (comma lists are swept)": (
        _size("batch", "sequences"),
        _size("n_heads", "query heads"),
        _size("n_heads_kv", "key and value heads"),
        _size("seq_len", "queries in a sequence"),
        _size("seq_len_kv", "keys in a sequence (default: --seq-len)"),
        _size("d_head", "head dim"),
        _size("d_head_v", "head dim of the values (default: --d-head)"),
        *_features("shapes"),
    ),
    "features": tuple(_features("features")),
    "serving": tuple(_features("serving")),
    "linear_attention": (
        CaseOption("variant", _variant, "NAME,...", ", ".join(VARIANTS)),
        CaseOption("initial_state", values.boolean, None, "each sequence starts from a state"),
        _size("pool_size", "keep the states in a pool of N slots, which is updated in place"),
        _size("padding", "of the sequences, N are padding and have no slot", values.whole),
    ),
    "flex_attention": (
        CaseOption(
            "mod_type",
            lambda text: tuple(values.items(text.lower())),
            "TYPES",
            "any of noop, causal, rel, head_bias, alibi, sliding_window, document_mask, prefix_lm, "
            "softcap, or all",
        ),
        _size("sliding_window_size", "earlier keys that sliding_window sees", values.whole),
        CaseOption("decoding", values.boolean, None, "one query against --seq-len keys"),
        *_features("flex_attention"),
    ),
    "decoding_attention": (
        _size("max_len_kv", "the cache's capacity"),
        *_features("decoding_attention"),
    ),
}
OPTIONS = {option.name: option for group in GROUPS.values() for option in group}
LINEAR_ONLY = {option.name for option in GROUPS["linear_attention"]}

NEGATED_FLAG = "--no-causal"  # the one feature that an operator may have on by default
# Those that the short help shows.
COMMON_CASE_FLAGS = ("--batch", "--n-heads", "--n-heads-kv", "--seq-len", "--d-head", "--causal")
CASE_FLAGS = (*(option.flag for option in OPTIONS.values()), NEGATED_FLAG)


def flag_of(name: str) -> str:
    return OPTIONS[name].flag if name in OPTIONS else dashed(name)


def normalized(key: str) -> str:
    """Returns the option's name for a column or key, however it is cased, spaced or dashed."""
    name = "_".join(key.lower().replace("-", " ").replace("_", " ").split())
    return _SPELLINGS.get(name, name)


_SPELLINGS = {
    "precision": "dtype",
    **{o.spelling[2:].replace("-", "_"): o.name for o in OPTIONS.values() if o.spelling},
}


def known_key(key: str, kind: str, others: tuple[str, ...]) -> str:
    if (name := normalized(key)) not in OPTIONS and name not in others:
        raise unknown(kind, key.strip()[:60], [*OPTIONS, *others])
    return name
