"""The options of operators: shapes, and the features. Flags, suites and shape files read them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from tritonbench_attn.errors import unknown
from tritonbench_attn.families.softmax.case import FEATURES
from tritonbench_attn.families.softmax.feature import Feature, Kind
from tritonbench_attn.parsing import values
from tritonbench_attn.workloads import lengths


@dataclass(frozen=True)
class Option:
    name: str  # the operator's keyword, and the Case's field where there is one
    parse: Callable[[str], Any]
    metavar: str | None  # None for a switch
    help: str
    spelling: str | None = None  # the flag, where it is not the name

    @property
    def flag(self) -> str:
        return self.spelling or _dashed(self.name)

    @property
    def is_swept(self) -> bool:
        """Whether commas separate values to sweep, rather than the parts of one value."""
        return self.metavar is None or self.metavar.endswith(",...")

    def sweep(self, text: str) -> tuple[Any, ...]:
        if self.metavar == "N,...":
            values.check_thousands(text)
        return tuple(map(self.parse, text.split(",") if self.is_swept else [text]))


def _size(name: str, help: str, parse: Callable[[str], int] = values.size) -> Option:
    return Option(name, parse, "N,...", help)


_BY_KIND: dict[Kind, tuple[Callable[[str], Any], str | None]] = {
    Kind.SWITCH: (values.boolean, None),
    Kind.SIZE: (values.size, "N,..."),
    Kind.COUNT: (values.whole, "N,..."),
    Kind.REAL: (values.real, "X,..."),
    Kind.WORD: (values.word, "KIND,..."),
    Kind.WINDOW: (values.window, "L,R"),
    Kind.LENGTHS: (lengths.parse, "LENGTHS"),
    Kind.BRANCHING: (values.branching, "N,N"),
    Kind.SOURCE: (str.strip, "FILE:FUNC"),
}
# Pages of 0 are no pages, and documents cannot be drawn from a distribution.
_OWN_PARSERS: dict[str, Callable[[str], Any]] = {
    "page_size": values.whole,
    "doc_lens": lengths.parse_list,
    "kv_dtype": values.kv_dtype,
}
# `none` switches these off. The other features decide a case's sizes, so they are never swept.
OPTIONAL_FEATURES = {
    name for name, feature in FEATURES.items() if feature.kind not in (Kind.LENGTHS, Kind.BRANCHING)
}


def _features(group: str) -> Iterator[Option]:
    for name, feature in FEATURES.items():
        if feature.help and feature.group == group:
            parse, metavar = _BY_KIND[feature.kind]
            parse = _OWN_PARSERS.get(name, parse)
            if name in OPTIONAL_FEATURES:
                parse = _or_none(parse, feature)
            yield Option(name, parse, metavar, feature.help, feature.flag)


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
    "flex_attention": (
        Option(
            "mod_type",
            lambda text: tuple(values.items(text.lower())),
            "TYPES",
            "any of noop, causal, rel, head_bias, alibi, sliding_window, document_mask, prefix_lm, "
            "softcap, or all",
        ),
        _size("sliding_window_size", "earlier keys that sliding_window sees", values.whole),
        Option("decoding", values.boolean, None, "one query against --seq-len keys"),
        *_features("flex_attention"),
    ),
    "decoding_attention": (
        _size("max_len_kv", "the cache's capacity"),
        *_features("decoding_attention"),
    ),
}
OPTIONS = {option.name: option for group in GROUPS.values() for option in group}


def flag_of(name: str) -> str:
    return OPTIONS[name].flag if name in OPTIONS else _dashed(name)


def _dashed(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def normalized(key: str) -> str:
    """A column or key, in any letter case, with dashes or spaces, or spelt as its flag."""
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
