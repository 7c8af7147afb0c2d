"""Changes to one aspect of a case that keep the rest of it valid."""

import dataclasses
import itertools
from typing import Any

from tritonbench_attn.families.softmax.case import FEATURES, HALF_DTYPES, Case, tree_nodes

_GENERAL_MASK = [name for name, feature in FEATURES.items() if feature.keyword == "mask_mod"]
# For each feature but the layouts, the fields that switch it off. The general masks count as one.
OFF: dict[str, dict[str, Any]] = {
    **{
        name: {name: feature.off}
        for name, feature in FEATURES.items()
        if not feature.is_layout and name not in _GENERAL_MASK
    },
    "mask": dict.fromkeys(_GENERAL_MASK),
}
STORAGES = ("cache", "paged", "packed", "mixed", "mixed_paged", "dense")


def uses(case: Case, feature: str) -> bool:
    """`feature` is a key of OFF, or a field of the case."""
    off = OFF.get(feature, {feature: None})
    return any(getattr(case, field) != value for field, value in off.items())


def storage_of(case: Case) -> str:
    if case.q_lens:
        return "packed" if case.packed_kv else "mixed_paged" if case.page_size else "mixed"
    return "paged" if case.page_size else "cache" if case.kv_lens else "dense"


def stored_as(case: Case, storage: str, page_size: int | None = None) -> Case:
    """The same sequences in another layout, as far as it can hold their lengths."""
    q_lens, kv_lens = zip(*case.lengths, strict=True)
    if storage == "packed" and not any(kv_lens):
        kv_lens = (1, *kv_lens[1:])
    return dataclasses.replace(
        case,
        seq_len_kv=max(kv_lens) if storage == "packed" else case.seq_len_kv,
        kv_lens=None if storage == "dense" else kv_lens,
        q_lens=q_lens if storage in ("packed", "mixed", "mixed_paged") else None,
        packed_kv=storage == "packed",
        page_size=(page_size or case.page_size or 16) if "paged" in storage else None,
    )


def resized(case: Case, queries: int, keys: int) -> Case:
    """Each sequence and document keeps its share of the length."""

    def scaled(lens: tuple[int, ...] | None, old: int, new: int) -> tuple[int, ...] | None:
        return lens and tuple(-(-n * new // old) for n in lens)

    ends = scaled(tuple(itertools.accumulate(case.doc_lens or ())), case.seq_len, queries)
    found = dataclasses.replace(
        case,
        tree=None,
        seq_len=queries,
        seq_len_kv=keys,
        q_lens=scaled(case.q_lens, case.seq_len, queries),
        kv_lens=scaled(case.kv_lens, case.seq_len_kv, keys),
        doc_lens=tuple(b - a for a, b in itertools.pairwise((0, *ends))) if ends else None,
    )
    return with_tree(found, case.tree) if case.tree else found


def with_tree(case: Case, like: tuple[int, ...]) -> Case:
    """Its queries become a tree: that one if it fits. Each sequence gets room for its nodes."""
    branching, below = [], case.seq_len - 1
    while below:
        branching.append(next(count for count in (3, 2, 1) if below % count == 0))
        below = below // branching[-1] - 1
    return dataclasses.replace(
        case,
        tree=like if tree_nodes(like) == case.seq_len else tuple(branching),
        kv_lens=case.kv_lens and tuple(max(keys, case.seq_len) for keys in case.kv_lens),
    )


def in_dtype(case: Case, dtype: str) -> Case:
    """Without its quantised cache, if that does not go with the dtype."""
    kv_dtype = case.kv_dtype if dtype in HALF_DTYPES else None
    return dataclasses.replace(case, dtype=dtype, kv_dtype=kv_dtype)


def with_lengths(case: Case, lengths: list[tuple[int, int]]) -> Case:
    """A batch of these sequences, each given as its numbers of queries and keys."""
    q_lens, kv_lens = zip(*lengths, strict=True)
    return dataclasses.replace(
        case,
        batch=len(lengths),
        seq_len=max(q_lens) if case.q_lens else case.seq_len,
        seq_len_kv=max(kv_lens) if case.packed_kv else case.seq_len_kv,
        q_lens=case.q_lens and q_lens,
        kv_lens=case.kv_lens and kv_lens,
    )


def round_up(length: int, multiple: int) -> int:
    return -(-length // multiple) * multiple
