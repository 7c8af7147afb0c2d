"""The axes of a case's shape: its batch, layout, lengths, head dims, heads and dtype."""

import itertools
import random
from collections.abc import Callable, Iterator, Mapping, Sequence

from tritonbench_attn.families.softmax.backend import Backend
from tritonbench_attn.families.softmax.case import Case
from tritonbench_attn.families.softmax.trials import edits
from tritonbench_attn.families.softmax.trials.edits import round_up
from tritonbench_attn.gate.axis import DTYPE, Axis, Factor, Size, Sketch, bounds, whether
from tritonbench_attn.problem import DTYPE_BYTES, edited
from tritonbench_attn.results.row import Row

TILES = (16, 32, 64, 128, 256)
_POWERS_OF_2 = [2**n for n in range(4, 17)]
# Each level stands for several sizes, of which the seed picks one.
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
_PACKED_LEVELS = ("packed", "mixed", "mixed paged")
Edit = Callable[[Case], Case]


class Batch(Axis[Case]):
    def factors(self) -> Iterator[Factor]:
        yield Factor(
            "batch", tuple(_SEVERAL), lambda case, _: _by_size(_SEVERAL, case.batch), {"several": 2}
        )

    def draw(self, sketch: Sketch) -> None:
        sketch.fields["batch"] = sketch.pick(_SEVERAL[sketch.setting["batch"]])

    def plain_choices(self, backend: Backend, dtype: str) -> list[int]:
        return [1]

    def choices(self, wanted: Case, backend: Backend) -> list[int]:
        return [wanted.batch, min(wanted.batch, 4), min(wanted.batch, 2)]

    def apply(self, case: Case, choice: int, wanted: Case) -> Case:
        return edits.with_lengths(case, case.lengths[:choice])

    def simplifications(self, case: Case) -> Iterator[Edit]:
        def keeping(sequences: slice) -> Edit:
            return lambda case: edits.with_lengths(case, case.lengths[sequences] or case.lengths)

        for b in range(min(case.batch, 4) if case.kv_lens else 1):
            yield keeping(slice(b, b + 1))
        for count in (2, 3, case.batch // 2, case.batch - 1):
            yield keeping(slice(count))

    def nouns(self, case: Case, row: Row) -> Iterator[str]:
        yield "several sequences" if case.batch > 1 else "one sequence"


class Layout(Axis[Case]):
    """How sequences are stored. A choice is one of `edits.STORAGES`, with its page size."""

    def factors(self) -> Iterator[Factor]:
        yield Factor("layout", ("dense", "cache", *_PACKED_LEVELS, *_PAGES), self._level_of)

    def _level_of(self, case: Case, _: object) -> str:
        if case.page_size and not case.q_lens:
            return _by_size(_PAGES, case.page_size)
        return edits.storage_of(case).replace("_", " ")

    def draw(self, sketch: Sketch) -> None:
        level = sketch.setting["layout"]
        if level == "mixed paged":
            level = sketch.rng.choice(list(_PAGES))
        if level in _PAGES:
            sketch.fields["page_size"] = sketch.rng.choice(_PAGES[level])
        sketch.fields["packed_kv"] = level == "packed"

    def plain_choices(self, backend: Backend, dtype: str) -> list[tuple[str, int | None]]:
        return self._starting_from("dense", None)

    def choices(self, wanted: Case, backend: Backend) -> list[tuple[str, int | None]]:
        return self._starting_from(edits.storage_of(wanted), wanted.page_size)

    def _starting_from(self, own: str, page_size: int | None) -> list[tuple[str, int | None]]:
        choices: list[tuple[str, int | None]] = []
        for storage in dict.fromkeys((own, *edits.STORAGES)):
            if "paged" in storage:
                sizes = dict.fromkeys((page_size or 16, 16, 64, 256, 128))
                choices += [(storage, size) for size in sizes]
            else:
                choices.append((storage, None))
        return choices

    def apply(self, case: Case, choice: tuple[str, int | None], wanted: Case) -> Case:
        return edits.stored_as(case, *choice)

    def simplifications(self, case: Case) -> Iterator[Edit]:
        yield lambda case: edits.stored_as(case, "dense")

    def nouns(self, case: Case, row: Row) -> Iterator[str]:
        yield whether(case.page_size, "pages")
        yield whether(case.q_lens, "packed queries")
        yield whether(case.kv_lens and not case.packed_kv, "a cache")

    def measures(self, case: Case) -> Iterator[str]:
        if not case.page_size:
            return
        if case.page_size == 1:
            yield "pages of one key"
        yield from bounds(case.page_size, "pages of {} keys", _POWERS_OF_2)
        if case.page_size.bit_count() > 1:
            yield "a page size that is no power of 2"


class Lengths(Axis[Case]):
    """The most queries and the most keys that a sequence has. A choice is that pair."""

    def factors(self) -> Iterator[Factor]:
        yield Factor(
            "queries",
            tuple(_QUERIES),
            lambda case, _: _by_size(_QUERIES, _longest(case)[0]),
            {"one": 0.6, "a few": 0.65, "many": 2.5},
        )
        yield Factor(
            "keys",
            ("as many", "fewer", *_KEYS),
            self._keys_level,
            {"short": 2, "medium": 9, "long": 30, "past 16k": 100},
            other_start="short",  # a decode kernel takes only few queries over many keys
        )

    def _keys_level(self, case: Case, _: object) -> str:
        queries, keys = _longest(case)
        if keys > queries:
            return _by_size(_KEYS, keys)
        return "fewer" if keys < queries else "as many"

    def draw(self, sketch: Sketch) -> None:
        queries = sketch.pick(_QUERIES[sketch.setting["queries"]])
        level = sketch.setting["keys"]
        if level == "as many":
            keys = queries
        elif level == "fewer":
            below = [n for n in (1, 2, *_KEYS["short"]) if n < queries]
            keys = sketch.rng.choice([*below[-5:], queries - 1])
        else:
            keys = sketch.rng.choice([n for n in _KEYS[level] if n > queries])
        sketch.fields |= {"seq_len": queries, "seq_len_kv": keys}

    def plain_choices(self, backend: Backend, dtype: str) -> list[tuple[int, int]]:
        usual = [(64, 64), (128, 128), (256, 256), (1, 256), (16, 16), (512, 512)]
        multiple = backend.seq_multiple
        return [(round_up(queries, multiple), round_up(keys, multiple)) for queries, keys in usual]

    def choices(self, wanted: Case, backend: Backend) -> list[tuple[int, int]]:
        return list(dict.fromkeys(_lengths_near(wanted)))

    def apply(self, case: Case, choice: tuple[int, int], wanted: Case) -> Case:
        return edits.resized(case, *choice)

    def sizes(self) -> Iterator[Size]:
        def capped(case: Case, most: int) -> Case:
            return edits.resized(case, min(case.seq_len, most), min(case.seq_len_kv, most))

        yield Size(lambda case: max(case.seq_len, case.seq_len_kv), capped)
        yield Size(
            lambda case: case.seq_len, lambda case, n: edits.resized(case, n, case.seq_len_kv)
        )
        yield Size(
            lambda case: case.seq_len_kv, lambda case, n: edits.resized(case, case.seq_len, n)
        )

    def nouns(self, case: Case, row: Row) -> Iterator[str]:
        queries, keys = zip(*case.lengths, strict=True)
        yield "one query" if max(queries) == 1 else "several queries"
        yield "equal lengths" if queries == keys else "unequal lengths"
        if any(q > k for q, k in case.lengths):
            yield "more queries than keys"
        if any(q < k for q, k in case.lengths):
            yield "fewer queries than keys"

    def measures(self, case: Case) -> Iterator[str]:
        queries, keys = zip(*case.lengths, strict=True)
        for noun, lengths in (("keys", keys), ("queries", queries)):
            yield from bounds(max(lengths), f"{{}} {noun}", _POWERS_OF_2)
            for tile in TILES:
                if any(length % tile for length in lengths):
                    yield f"{noun} that are no multiple of {tile}"


# Gives a sequence's new numbers of queries and keys, from its case and its old ones.
Evening = Callable[[Case, int, int], tuple[int, int]]


class Raggedness(Axis[Case]):
    """How much the sequences of a batch differ in length. A choice is an `Evening`."""

    def draw(self, sketch: Sketch) -> None:
        """Gives one sequence the full lengths. The others are shorter, and now and then empty."""
        level, fields, rng = sketch.setting["layout"], sketch.fields, sketch.rng
        if level == "dense":
            return
        queries, keys = fields["seq_len"], fields["seq_len_kv"]
        is_packed = level in _PACKED_LEVELS
        lengths = [_shorter(queries, keys, is_packed, rng) for _ in range(fields["batch"] - 1)]
        lengths.append((queries, keys))
        rng.shuffle(lengths)
        q_lens, kv_lens = zip(*lengths, strict=True)
        fields |= {"q_lens": q_lens if is_packed else None, "kv_lens": kv_lens}
        if level != "packed":
            capacities = [keys + 7, round_up(keys + 1, 128)]
            if fields["batch"] > 1:
                capacities.append(keys)
            fields["seq_len_kv"] = rng.choice(capacities)

    def plain_choices(self, backend: Backend, dtype: str) -> list[Evening]:
        return [_full]

    def choices(self, wanted: Case, backend: Backend) -> list[Evening]:
        return [
            lambda case, q, k: (q, k),
            lambda case, q, k: (max(q, 1), max(k, 1)),
            lambda case, q, k: (q, min(max(q, k, 1), case.seq_len_kv)),
            lambda case, q, k: (k, k),
            *map(_in_tiles, TILES),
            _full,
        ]

    def apply(self, case: Case, choice: Evening, wanted: Case) -> Case:
        return edits.with_lengths(case, [choice(case, *pair) for pair in case.lengths])

    def nouns(self, case: Case, row: Row) -> Iterator[str]:
        if any(0 in pair for pair in case.lengths):
            yield "an empty sequence"


class HeadDims(Axis[Case]):
    def factors(self) -> Iterator[Factor]:
        work = {"small": 0.7, "128": 1.5, "no power of 2": 1.2, "large": 2.6, "unequal": 1.3}
        yield Factor("head dim", tuple(_DIMS), self._level_of, work)

    def _level_of(self, case: Case, _: object) -> str:
        dim = case.d_head
        if dim != case.d_head_v:
            return "unequal"
        if dim >= 256:
            return "large"
        if dim.bit_count() > 1:
            return "no power of 2"
        return "small" if dim < 64 else str(dim)

    def draw(self, sketch: Sketch) -> None:
        sketch.fields |= _dims(*sketch.pick(_DIMS[sketch.setting["head dim"]]))

    def plain_choices(self, backend: Backend, dtype: str) -> list[dict[str, int]]:
        return [_dims(dim, dim) for dim in _dims_near(64, backend)]

    def choices(self, wanted: Case, backend: Backend) -> list[dict[str, int]]:
        equal = (wanted.d_head, *_dims_near(wanted.d_head, backend))
        return [_dims(wanted.d_head, wanted.d_head_v), *(_dims(dim, dim) for dim in equal)]

    def simplifications(self, case: Case) -> Iterator[Edit]:
        if case.d_head > 16:
            yield lambda case: edited(case, **_dims(16, 16))

    def nouns(self, case: Case, row: Row) -> Iterator[str]:
        yield "equal head dims" if case.d_head == case.d_head_v else "unequal head dims"

    def measures(self, case: Case) -> Iterator[str]:
        if case.d_head.bit_count() > 1:
            yield "a head dim that is no power of 2"
        yield f"head dim {case.d_head}"
        yield from bounds(case.d_head, "a head dim of {}", TILES)


class Heads(Axis[Case]):
    def factors(self) -> Iterator[Factor]:
        work = {"2 or 4": 1.8, "no power of 2": 2.5, "8 and over": 5}
        yield Factor("group", tuple(_GROUPS), self._group_level, work)
        yield Factor(
            "KV heads",
            tuple(_SEVERAL),
            lambda case, _: _by_size(_SEVERAL, case.n_heads_kv),
            {"several": 2},
        )

    def _group_level(self, case: Case, _: object) -> str:
        if case.group_size.bit_count() > 1:
            return "no power of 2"
        if case.group_size >= 8:
            return "8 and over"
        return "2 or 4" if case.group_size > 1 else "1"

    def draw(self, sketch: Sketch) -> None:
        kv_heads = sketch.pick(_SEVERAL[sketch.setting["KV heads"]])
        sketch.fields |= _heads(kv_heads * sketch.pick(_GROUPS[sketch.setting["group"]]), kv_heads)

    def plain_choices(self, backend: Backend, dtype: str) -> list[dict[str, int]]:
        return [_heads(1, 1), _heads(4, 4), _heads(8, 1)]

    def choices(self, wanted: Case, backend: Backend) -> list[dict[str, int]]:
        heads, kv_heads = wanted.n_heads, wanted.n_heads_kv
        power_of_2 = 1 << (wanted.group_size - 1).bit_length()
        return [
            _heads(heads, kv_heads),
            _heads(power_of_2 * kv_heads, kv_heads),
            _heads(2 * kv_heads, kv_heads),
            _heads(heads, heads),
            _heads(2, 2),
        ]

    def simplifications(self, case: Case) -> Iterator[Edit]:
        def if_fewer(heads: int, kv_heads: int) -> Edit:
            fields = _heads(heads, kv_heads)
            return lambda case: edited(case, **fields) if heads < case.n_heads else case

        for pair in ((1, 1), (2, 2), (2, 1), (case.group_size, 1), (4, 2)):
            yield if_fewer(*pair)

    def nouns(self, case: Case, row: Row) -> Iterator[str]:
        yield whether(case.group_size > 1, "grouped heads")
        yield "several KV heads" if case.n_heads_kv > 1 else "one KV head"

    def measures(self, case: Case) -> Iterator[str]:
        if case.group_size.bit_count() > 1:
            yield "a group size that is no power of 2"
        yield from bounds(case.group_size, "groups of {} heads", [2, 4, 8, 16])


class Dtype(Axis[Case]):
    """The dtype, which a trial keeps when it is fitted or shrunk."""

    def factors(self) -> Iterator[Factor]:
        yield Factor(
            DTYPE,
            tuple(DTYPE_BYTES),
            lambda case, _: case.dtype,
            is_claimed=lambda level, backend, _: level in backend.claimed_dtypes,
        )

    def draw(self, sketch: Sketch) -> None:
        sketch.fields["dtype"] = sketch.setting[DTYPE]

    def nouns(self, case: Case, row: Row) -> Iterator[str]:
        yield case.dtype


def _dims(dim: int, dim_v: int) -> dict[str, int]:
    return {"d_head": dim, "d_head_v": dim_v}


def _heads(heads: int, kv_heads: int) -> dict[str, int]:
    return {"n_heads": heads, "n_heads_kv": kv_heads}


def _dims_near(dim: int, backend: Backend) -> list[int]:
    dims = backend.head_dims or TILES
    return sorted(dims, key=lambda other: max(other / dim, dim / other))[:6]


def _longest(case: Case) -> tuple[int, int]:
    queries, keys = zip(*case.lengths, strict=True)
    return max(queries), max(keys)


def _by_size(levels: Mapping[str, Sequence[int]], size: int) -> str:
    """Returns the level with the largest values among those that start at or below this size."""
    ordered = sorted(levels, key=lambda level: min(levels[level]))
    reached = [level for level in ordered if min(levels[level]) <= size]
    return reached[-1] if reached else ordered[0]


def _shorter(queries: int, keys: int, is_packed: bool, rng: random.Random) -> tuple[int, int]:
    if rng.random() < 0.1:
        return (0 if is_packed else queries), 0
    rows = rng.choice((1, rng.randint(1, queries), queries)) if is_packed else queries
    if is_packed and keys == queries:
        return rows, rows
    return rows, rng.randint(min(keys, 1), min(keys, 700))


def _full(case: Case, queries: int, keys: int) -> tuple[int, int]:
    return case.seq_len, case.seq_len_kv


def _in_tiles(tile: int) -> Evening:
    return lambda case, q, k: (
        min(round_up(q, tile), case.seq_len),
        min(round_up(k, tile), case.seq_len_kv),
    )


def _lengths_near(wanted: Case) -> Iterator[tuple[int, int]]:
    """Yields its own lengths, then those in whole tiles, with fewer queries, and shorter ones."""
    queries, keys, heads = wanted.seq_len, wanted.seq_len_kv, wanted.batch * wanted.n_heads
    one_side = [pair for tile in TILES for pair in ((1, tile), (tile, 1))]
    multiples = [(1, 1), *one_side, *((tile, tile) for tile in TILES)]
    for most in (max(queries, keys), 32768, 16384, 8192, 4096, 2048, 1024, 512, 256):
        q, k = min(queries, most), min(keys, most)
        # Equal lengths cost their square, so only the thinnest cases stay long.
        square = min(max(q, k), 2048 if k > 32768 else 1100 if heads == 1 else 330)
        relations = [(q, k), (square, square), *((min(q, few), k) for few in (16, 8, 4, 1))]
        for (q, k), (q_multiple, k_multiple) in itertools.product(relations, multiples):
            rows, columns = round_up(q, q_multiple), round_up(k, k_multiple)
            # Rounding must not hide which of the two is longer.
            if q < k and rows >= columns:
                columns = round_up(rows + 1, k_multiple)
            elif q > k and rows <= columns:
                rows = round_up(columns + 1, q_multiple)
            yield rows, columns
    yield from ((n, n) for n in (1024, 512))
