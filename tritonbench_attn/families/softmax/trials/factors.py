"""The factors of the generated trials: from a level of each to a case, and back.

A level stands for several values, of which the seed picks one. A costly trial picks among the
first two.
"""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from tritonbench_attn.families.softmax.case import (
    DTYPE_BYTES,
    FEATURES,
    KV_DTYPES,
    Case,
    is_quantised,
)
from tritonbench_attn.families.softmax.feature import Feature, Kind
from tritonbench_attn.families.softmax.masks import has_general_mask
from tritonbench_attn.families.softmax.trials import edits
from tritonbench_attn.families.softmax.trials.flex_functions import source
from tritonbench_attn.gate.covering import Setting

Value = TypeVar("Value")
SWITCH = ("off", "on")

_QUERIES = {
    "a tile": (64, 65, 17, 32, 33, 40, 48, 63, 96, 100, 127, 128),
    "one": (1,),
    "a few": (2, 3, 4, 5, 7, 8, 13, 16),
    "many": (300, 257, 272, 320, 321, 384, 129, 192, 256),  # most have a middle tile of 128
}
_KEYS = {  # where there are more keys than queries
    "short": (16, 33, 64, 65, 100, 127, 128, 129, 150, 192, 255, 256, 257, 320, 384, 385, 512),
    "medium": (513, 640, 600, 1000, 1024, 1025, 1100, 1536, 2048, 2049, 2300),
    "long": (4608, 4737, 4900, 5121, 6150),
    "past 16k": (16640, 16897, 17000, 17409),
}
_PAGES = {
    "pages of 1": (1,),
    "small pages": (16, 16, 2, 8, 24, 32),
    "tile pages": (64, 128, 48, 96),
    "large pages": (256, 256, 512, 272),
}
_DIMS = {
    "64": [(64, 64)],
    "small": [(32, 32), (16, 16)],
    "128": [(128, 128)],
    "no power of 2": [(dim, dim) for dim in (40, 48, 72, 80, 96, 96, 112, 160, 192)],
    "large": [(256, 256)],
    "unequal": [(64, 32), (32, 64), (192, 128), (192, 128), (128, 64), (64, 128), (96, 64)],
}
_GROUPS = {
    "1": (1,),
    "2 or 4": (2, 2, 4),
    "no power of 2": (3, 3, 5, 6, 7),
    "8 and over": (8, 8, 16),
}
_SEVERAL = {"several": (2, 2, 3, 4), "one": (1,)}
_AROUND_TILES = [2**n + extra for n in range(4, 13) for extra in (-1, 0, 1)]
_SIDES = sorted((0, 1, 5, 37, 100, 1000, 2500, 9000, *_AROUND_TILES))
# The axes of a bias, [B, Hq, Sq, Sk], along which it has size 1.
_BROADCASTS: Mapping[str, Sequence[tuple[int, ...]]] = {
    "full": [()],
    "one batch": [(0,)],
    "one head": [(1,), (0, 1)],
    "one row": [(0, 2), (1, 2), (2,), (0, 1, 2)],
}
# The same for a mask, and the function that gives one like it.
_MASKS = {"full": (), "one batch": (0,), "one head": (1,), "shared": (0, 1)}
_MASK_MODS = {
    "full": "stripes",
    "one batch": "stripes_by_head",
    "one head": "stripes_by_sequence",
    "shared": "shared_stripes",
}
# Any feature with an example is a factor, but these have richer ones of their own.
_FROM_THE_TABLE = {
    name: feature
    for name, feature in FEATURES.items()
    if feature.example and name not in ("causal", "window", "bias", "kv_dtype")
}

# A factor's first level goes with any level of any other.
FACTORS: Mapping[str, tuple[str, ...]] = {
    "layout": ("dense", "cache", "packed", "mixed", "mixed paged", *_PAGES),
    "mask": ("none", "causal", "causal window", "left window", "right window", "two-sided window"),
    "queries": tuple(_QUERIES),
    "keys": ("as many", "fewer", *_KEYS),
    "head dim": tuple(_DIMS),
    "group": tuple(_GROUPS),
    "KV heads": tuple(_SEVERAL),
    "batch": tuple(_SEVERAL),
    "dtype": tuple(DTYPE_BYTES),
    "gradients": SWITCH,
    "lse": SWITCH,
    "memory": ("contiguous", "transposed", "sliced", "shared heads", "shared batch"),
    "bias": ("none", *_BROADCASTS, "relative"),
    "general mask": ("none", *_MASKS),
    "score_mod": SWITCH,
    "deterministic": SWITCH,
    **dict.fromkeys(_FROM_THE_TABLE, SWITCH),
    "kv_dtype": ("none", *KV_DTYPES),
}
# Roughly how much each level multiplies a trial's work.
_WORK: Mapping[str, Mapping[str, float]] = {
    "queries": {"one": 0.6, "a few": 0.65, "many": 2.5},
    "keys": {"short": 2, "medium": 9, "long": 30, "past 16k": 100},
    "head dim": {"small": 0.7, "128": 1.5, "no power of 2": 1.2, "large": 2.6, "unequal": 1.3},
    "group": {"2 or 4": 1.8, "no power of 2": 2.5, "8 and over": 5},
    "KV heads": {"several": 2},
    "batch": {"several": 2},
    "gradients": {"on": 1.3},
    "dropout": {"on": 2},
}
_WORK_OF_A_CALL, _THIN_FROM = 25, 60
_MOST_INDICES = 4096


@dataclass(frozen=True)
class Handling:
    """The levels that a case cannot hold, as they are about how its tensors are passed."""

    gradients: bool = False
    lse: bool = False
    memory: str = "contiguous"
    bias_axes: tuple[int, ...] = ()  # along which a full bias is broadcast


def cost(setting: Setting) -> float:
    return _WORK_OF_A_CALL + math.prod([_WORK[name].get(setting[name], 1) for name in _WORK])


def handling_of(setting: Setting, rng: random.Random) -> Handling:
    axes = rng.choice(_BROADCASTS.get(setting["bias"], [()]))
    return Handling(setting["gradients"] == "on", setting["lse"] == "on", setting["memory"], axes)


def case_of(setting: Setting, rng: random.Random) -> Case:
    """Raises UsageError if no case has these levels."""
    is_thin = cost(setting) > _THIN_FROM

    def size(values: Sequence[Value]) -> Value:
        return rng.choice(values[:2] if is_thin else values)

    queries = size(_QUERIES[setting["queries"]])
    keys = _keys(setting["keys"], queries, rng)
    kv_heads, (dim, dim_v) = size(_SEVERAL[setting["KV heads"]]), size(_DIMS[setting["head dim"]])
    fields: dict[str, Any] = {
        "batch": size(_SEVERAL[setting["batch"]]),
        "n_heads": kv_heads * size(_GROUPS[setting["group"]]),
        "n_heads_kv": kv_heads,
        "seq_len": queries,
        "seq_len_kv": keys,
        "d_head": dim,
        "d_head_v": dim_v,
        "dtype": setting["dtype"],
        "bias": {"none": None, "relative": "relative"}.get(setting["bias"], "full"),
        "score_mod": source("bend") if setting["score_mod"] == "on" else None,
        "deterministic": setting["deterministic"] == "on",
        "kv_dtype": None if setting["kv_dtype"] == "none" else setting["kv_dtype"],
    }
    fields |= _layout(setting["layout"], fields["batch"], queries, keys, rng)
    fields |= _mask(setting["mask"], queries, keys, rng)
    fields |= _general_mask(setting["general mask"], fields, rng)
    for name, feature in _FROM_THE_TABLE.items():
        if setting[name] == "on":
            fields[name] = _like_the_example(feature, keys, rng)
    if "top_k" in fields:  # a kernel reads each row's keys apart, so many rows get short lists
        fields["top_k"] = min(fields["top_k"], _MOST_INDICES // queries + 5)
    if fields.get("v_from_k"):
        fields |= {"d_head": max(dim, dim_v), "d_head_v": min(dim, dim_v)}
    tree = fields.pop("tree", None)
    return edits.with_tree(Case(**fields), tree) if tree else Case(**fields)


def setting_of(case: Case, handling: Handling) -> Setting:
    """The levels that a trial really has, which a kernel's limits may have moved."""
    queries, keys = (max(lengths) for lengths in zip(*case.lengths, strict=True))
    may_share = {  # a quantised cache has other levels wherever its scale differs
        "shared heads": case.n_heads_kv > 1 and not case.kv_dtype,
        "shared batch": case.batch > 1 and case.kv_lens is None and not case.kv_dtype,
    }
    return {
        "layout": _layout_level(case),
        "mask": _mask_level(case),
        "queries": _by_size(_QUERIES, queries),
        "keys": _keys_level(queries, keys),
        "head dim": _dim_level(case),
        "group": _group_level(case.group_size),
        "KV heads": _by_size(_SEVERAL, case.n_heads_kv),
        "batch": _by_size(_SEVERAL, case.batch),
        "dtype": case.dtype,
        "gradients": SWITCH[handling.gradients and not is_quantised(case)],
        "lse": SWITCH[handling.lse],
        "memory": handling.memory if may_share.get(handling.memory, True) else "contiguous",
        "bias": _bias_level(case, handling),
        "general mask": _general_mask_level(case),
        **{
            name: SWITCH[bool(getattr(case, name))]
            for name in ("score_mod", "deterministic", *_FROM_THE_TABLE)
        },
        "kv_dtype": case.kv_dtype or "none",
    }


def mask_axes(case: Case) -> tuple[int, ...]:
    """Those along which the case's general mask is the same."""
    return _MASKS.get(_general_mask_level(case), ())


def _general_mask_level(case: Case) -> str:
    if case.mask_mod:
        return next((n for n, own in _MASK_MODS.items() if source(own) == case.mask_mod), "full")
    return "shared" if has_general_mask(case) else "none"


def _bias_level(case: Case, handling: Handling) -> str:
    if case.bias != "full":
        return {None: "none", "head": "one row", "relative": "relative"}[case.bias]
    return next(level for level, ways in _BROADCASTS.items() if handling.bias_axes in ways)


def _layout_level(case: Case) -> str:
    if case.page_size and not case.q_lens:
        return _by_size(_PAGES, case.page_size)
    return edits.storage_of(case).replace("_", " ")


def _keys_level(queries: int, keys: int) -> str:
    if keys > queries:
        return _by_size(_KEYS, keys)
    return "fewer" if keys < queries else "as many"


def _group_level(group: int) -> str:
    if group.bit_count() > 1:
        return "no power of 2"
    return "8 and over" if group >= 8 else "2 or 4" if group > 1 else "1"


def _by_size(levels: Mapping[str, Sequence[int]], size: int) -> str:
    """The level with the largest values among those that start at or below this size."""
    ordered = sorted(levels, key=lambda level: min(levels[level]))
    return [ordered[0], *(level for level in ordered if min(levels[level]) <= size)][-1]


def _dim_level(case: Case) -> str:
    dim = case.d_head
    if dim != case.d_head_v:
        return "unequal"
    if dim >= 256 or dim.bit_count() > 1:
        return "large" if dim >= 256 else "no power of 2"
    return "small" if dim < 64 else str(dim)


def _mask_level(case: Case) -> str:
    if not case.window or case.causal:
        return "none" if not case.causal else "causal window" if case.window else "causal"
    left, right = case.window
    return "right window" if left < 0 else "left window" if right < 0 else "two-sided window"


def _keys(level: str, queries: int, rng: random.Random) -> int:
    if level == "as many":
        return queries
    if level == "fewer":
        below = [n for n in (1, 2, *_KEYS["short"]) if n < queries]
        return rng.choice([*below[-5:], queries - 1])
    return rng.choice([n for n in _KEYS[level] if n > queries])


def _layout(level: str, batch: int, queries: int, keys: int, rng: random.Random) -> dict[str, Any]:
    """One sequence has the full lengths. The others are shorter, and now and then empty."""
    if level == "dense":
        return {}
    is_packed = level in ("packed", "mixed", "mixed paged")
    lengths = [(queries, keys)]
    for _ in range(batch - 1):
        rows = rng.choice((1, rng.randint(1, queries), queries)) if is_packed else queries
        own = rows if is_packed and keys == queries else rng.randint(min(keys, 1), min(keys, 700))
        lengths.append((rows, own) if rng.random() < 0.9 else (0 if is_packed else rows, 0))
    rng.shuffle(lengths)
    q_lens, kv_lens = zip(*lengths, strict=True)
    fields = {"q_lens": q_lens if is_packed else None, "kv_lens": kv_lens}
    if level == "packed":
        return fields | {"packed_kv": True}
    pages = rng.choice(list(_PAGES.values())) if level == "mixed paged" else _PAGES.get(level)
    capacity = rng.choice((keys + 7, edits.round_up(keys + 1, 128), *[keys] * (batch > 1)))
    return fields | {"seq_len_kv": capacity, "page_size": pages and rng.choice(pages)}


def _mask(level: str, queries: int, keys: int, rng: random.Random) -> dict[str, Any]:
    left, right = _side(keys, rng), _side(queries, rng)
    windows = {
        "causal window": (left, rng.choice((0, 0, -1, right))),
        "left window": (left, -1),
        "right window": (-1, right),
        "two-sided window": (left, rng.choice((0, right, right))),
    }
    return {"causal": level.startswith("causal"), "window": windows.get(level)}


def _side(length: int, rng: random.Random) -> int:
    """It hides something if it can. Mostly it is wide, or little would be left of a long case."""
    sides = [side for side in _SIDES if side < max(1, length - 1)]
    return rng.choice(sides[-5:] if rng.random() < (0.8 if length > 512 else 0.4) else sides)


def _general_mask(level: str, fields: dict[str, Any], rng: random.Random) -> dict[str, Any]:
    keys = fields["seq_len_kv"]
    ways: list[dict[str, Any]] = [
        {"mask_mod": source(_MASK_MODS[level])} if level != "none" else {}
    ]
    if level == "shared" and "kv_lens" not in fields:
        cuts = sorted(rng.randint(0, keys) for _ in range(2))
        ways += [{"prefix_len": cuts[1]}] * (not fields["causal"])
        documents = (cuts[0], cuts[1] - cuts[0], keys - cuts[1])
        ways += [{"doc_lens": documents}] * 2 * (fields["seq_len"] == keys)
    return rng.choice(ways)


def _like_the_example(feature: Feature, keys: int, rng: random.Random) -> Any:
    if feature.kind is Kind.REAL:
        return round(feature.example * rng.choice((0.6, 1, 1.7)), 4)
    if feature.kind in (Kind.SIZE, Kind.COUNT):
        return rng.choice((min(feature.example, keys), _side(keys, rng) + 2, keys * 3 // 5 + 1))
    return feature.example
