"""Changes to one aspect of a case that keep the rest of it valid."""

import itertools
from typing import Any

from tritonbench_attn.families.common.cases import round_up
from tritonbench_attn.families.softmax.case import Case
from tritonbench_attn.families.softmax.rules import tree_nodes
from tritonbench_attn.problem import edited

STORAGES = ("cache", "paged", "packed", "mixed", "mixed_paged", "dense")


def storage_of(case: Case) -> str:
    if case.packed_kv:
        return "packed"
    if case.q_lens:
        return "mixed_paged" if case.page_size else "mixed"
    if case.page_size:
        return "paged"
    return "cache" if case.kv_lens else "dense"


def stored_as(case: Case, storage: str, page_size: int | None = None) -> Case:
    """Returns the same sequences in another layout, as far as it can hold their lengths."""
    q_lens, kv_lens = zip(*case.lengths, strict=True)
    if storage == "packed" and not any(kv_lens):
        kv_lens = (1, *kv_lens[1:])
    return edited(
        case,
        seq_len_kv=max(kv_lens) if storage == "packed" else case.seq_len_kv,
        kv_lens=None if storage == "dense" else kv_lens,
        q_lens=q_lens if storage in ("packed", "mixed", "mixed_paged") else None,
        packed_kv=storage == "packed",
        page_size=(page_size or case.page_size or 16) if "paged" in storage else None,
    )


def resized(case: Case, queries: int, keys: int) -> Case:
    """Changes the lengths. Each sequence and document keeps its share."""

    def scaled(lens: tuple[int, ...] | None, old: int, new: int) -> tuple[int, ...] | None:
        return lens and tuple(round_up(n * new, old) // old for n in lens)

    ends = scaled(tuple(itertools.accumulate(case.doc_lens or ())), case.seq_len, queries)
    found = edited(
        case,
        tree=None,
        seq_len=queries,
        seq_len_kv=keys,
        q_lens=scaled(case.q_lens, case.seq_len, queries),
        kv_lens=scaled(case.kv_lens, case.seq_len_kv, keys),
        doc_lens=tuple(b - a for a, b in itertools.pairwise((0, *ends))) if ends else None,
    )
    return with_tree(found, case.tree) if case.tree else found


def with_most_queries(case: Case, queries: int) -> Case:
    """Gives the first sequence this many queries, and no other more."""
    keys = queries if case.seq_len == case.seq_len_kv and not case.kv_lens else case.seq_len_kv
    found = resized(case, queries, keys)
    return edited(found, q_lens=(queries, *found.q_lens[1:])) if found.q_lens else found


def with_most_keys(case: Case, keys: int) -> Case:
    """Gives the first sequence this many keys, and no other more."""
    if not case.kv_lens:
        return resized(case, case.seq_len, keys)
    return edited(case, seq_len_kv=keys, kv_lens=(keys, *(min(n, keys) for n in case.kv_lens[1:])))


def with_tree(case: Case, like: tuple[int, ...]) -> Case:
    """Turns the case's queries into a tree of drafts."""
    return edited(case, **tree_fields(case.seq_len, case.kv_lens, like))


def tree_fields(
    nodes: int, kv_lens: tuple[int, ...] | None, like: tuple[int, ...]
) -> dict[str, Any]:
    """Returns a tree of this many nodes, which is `like` if that fits, and keys enough for them."""
    branching, below = [], nodes - 1
    while below:
        branching.append(next(count for count in (3, 2, 1) if below % count == 0))
        below = below // branching[-1] - 1
    return {
        "tree": like if tree_nodes(like) == nodes else tuple(branching),
        "kv_lens": kv_lens and tuple(max(keys, nodes) for keys in kv_lens),
    }


def with_lengths(case: Case, lengths: list[tuple[int, int]]) -> Case:
    """Makes a batch of these sequences, each given as its numbers of queries and keys."""
    q_lens, kv_lens = zip(*lengths, strict=True)
    return edited(
        case,
        batch=len(lengths),
        seq_len=max(q_lens) if case.q_lens else case.seq_len,
        seq_len_kv=max(kv_lens) if case.packed_kv else case.seq_len_kv,
        q_lens=case.q_lens and q_lens,
        kv_lens=case.kv_lens and kv_lens,
    )
