"""What can be said of a trial, as phrases that follow "with". Failures are grouped by them."""

from collections.abc import Iterator, Sequence

from tritonbench_attn.families.softmax.case import Case
from tritonbench_attn.families.softmax.trials import edits
from tritonbench_attn.gate.covering import parsed
from tritonbench_attn.results.row import Row

_NOUNS = {
    "causal": "a causal mask",
    "window": "a window",
    "chunk_size": "chunks",
    "softcap": "a softcap",
    "scale": "a scale given",
    "alibi": "ALiBi",
    "bias": "a bias",
    "mask": "a general mask",
    "score_mod": "a score_mod",
    "kv_dtype": "a quantised cache",
    "v_from_k": "v from k",
    "top_k": "top-k",
    "tree": "a tree",
}
_SIZES = [2**n for n in range(4, 17)]
_TILES = (16, 32, 64, 128, 256)


def traits_of(row: Row) -> Iterator[str]:
    """Of two that tell the same trials apart, the earlier is the better way to say it."""
    case, details = row.case, row.details or {}
    for name in edits.OFF:
        yield _whether(edits.uses(case, name), _NOUNS.get(name, name))
    yield _whether("bwd" in row.mode, "a backward")
    yield case.dtype
    yield from [f"an {case.kv_dtype} cache"] * bool(case.kv_dtype)
    yield from _of_the_layout(case)
    yield from _of_the_heads(case)
    yield from _of_the_lengths(case)
    if case.window:
        left, right = case.window
        yield from (_whether(left >= 0, "a left bound"), _whether(right >= 0, "a right bound"))
        yield from ["a window of 0 to the left"] * (left == 0)
    yield from (f"the configuration {name}" for name in row.configs)
    levels = parsed(str(details["levels"])) if details.get("levels") else {}
    yield from ["the log-sum-exp"] * (levels.get("lse") == "on")
    if row.probe == "strides" or levels.get("memory", "contiguous") != "contiguous":
        yield "tensors that are not contiguous"
    yield f"the probe {row.probe}"


def _whether(has: object, noun: str) -> str:
    return noun if has else f"no {noun.removeprefix('a ')}"


def _of_the_layout(case: Case) -> Iterator[str]:
    yield _whether(case.page_size, "pages")
    yield _whether(case.q_lens, "packed queries")
    yield _whether(case.kv_lens and not case.packed_kv, "a cache")
    yield "several sequences" if case.batch > 1 else "one sequence"
    if case.page_size:
        yield from ["pages of one key"] * (case.page_size == 1)
        yield from _bounds(case.page_size, "pages of {} keys", _SIZES)
        yield from ["a page size that is no power of 2"] * (case.page_size.bit_count() > 1)


def _of_the_heads(case: Case) -> Iterator[str]:
    yield _whether(case.group_size > 1, "grouped heads")
    yield "several KV heads" if case.n_heads_kv > 1 else "one KV head"
    yield from ["a group size that is no power of 2"] * (case.group_size.bit_count() > 1)
    yield from _bounds(case.group_size, "groups of {} heads", [2, 4, 8, 16])
    yield "equal head dims" if case.d_head == case.d_head_v else "unequal head dims"
    yield from ["a head dim that is no power of 2"] * (case.d_head.bit_count() > 1)
    yield f"head dim {case.d_head}"
    yield from _bounds(case.d_head, "a head dim of {}", _TILES)


def _of_the_lengths(case: Case) -> Iterator[str]:
    queries, keys = zip(*case.lengths, strict=True)
    yield "one query" if max(queries) == 1 else "several queries"
    yield "equal lengths" if queries == keys else "unequal lengths"
    yield from ["more queries than keys"] * any(q > k for q, k in case.lengths)
    yield from ["fewer queries than keys"] * any(q < k for q, k in case.lengths)
    yield from ["an empty sequence"] * (0 in queries + keys)
    for noun, lengths in (("keys", keys), ("queries", queries)):
        yield from _bounds(max(lengths), f"{{}} {noun}", _SIZES)
        for tile in _TILES:
            if any(length % tile for length in lengths):
                yield f"{noun} that are no multiple of {tile}"


def _bounds(size: int, phrase: str, limits: Sequence[int]) -> Iterator[str]:
    for limit in limits:
        yield phrase.format(f"{'over' if size > limit else 'at most'} {limit:,}")
