"""The axes of a case's shape: its batch, layout, lengths and dtype."""

import itertools
import random
from collections.abc import Callable, Iterator
from operator import attrgetter

from tritonbench_attn.errors import UsageError
from tritonbench_attn.families.common.axes import (
    POWERS_OF_2,
    TILES,
    by_size,
    one_or_several,
    product,
)
from tritonbench_attn.families.common.cases import round_up
from tritonbench_attn.families.softmax.backend import Backend
from tritonbench_attn.families.softmax.case import Case
from tritonbench_attn.families.softmax.trials import edits
from tritonbench_attn.gate.axis import Axis, Factor, Quantity, Size, Sketch, bounds, whether
from tritonbench_attn.problem import edited
from tritonbench_attn.results.row import Row

# Each level stands for a range, from which the seed draws.
_QUERIES = {"a tile": (17, 128), "one": (1, 1), "a few": (2, 16), "many": (257, 1024)}
_KEYS = {  # where there are more keys than queries
    "short": (2, 512),
    "medium": (513, 4096),
    "long": (4097, 16384),
    "past 16k": (16385, 32768),
}
_PAGES = {  # the class of each page size
    1: "pages of 1",
    **dict.fromkeys((16, 2, 4, 8, 32), "small pages"),
    **dict.fromkeys((64, 128), "tile pages"),
    **dict.fromkeys((256, 512), "large pages"),
}
_ODD_PAGES = "pages of no power of 2"
_ODD_PAGE_SIZES = (3, 5, 7, 12, 24, 48, 48, 80, 96, 100, 272, 528)
_PAGED_LEVELS = {f"pages of {size}": kind for size, kind in _PAGES.items()} | {
    _ODD_PAGES: "tile pages"
}
_PACKED_LEVELS = ("packed", "mixed", "mixed paged")
# How the queries of a group, which a decode kernel packs into one tile, fit its tiles.
_FITS = ("loosely", "to the last", "with one over")
_MOST_SEQUENCES = 1025
Edit = Callable[[Case], Case]


class Batch(Axis[Case]):
    def factors(self) -> Iterator[Factor]:
        yield one_or_several("batch", lambda case: case.batch)

    def draw(self, sketch: Sketch) -> None:
        sketch.fields["batch"] = 1 if sketch.setting["batch"] == "one" else sketch.count(2, 48)

    def quantities(self) -> Iterator[Quantity]:
        def set_to(case: Case, batch: int) -> Case:
            if not 0 < batch <= _MOST_SEQUENCES:
                raise UsageError("there is no such case")
            return edits.with_lengths(case, (case.lengths * batch)[:batch])

        yield Quantity(lambda case: [case.batch], set_to)
        for heads in (attrgetter("n_heads"), attrgetter("n_heads_kv")):  # as a grid counts them
            yield product(lambda case: [case.batch], set_to, heads)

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
        levels = ("dense", "cache", *_PACKED_LEVELS, *_PAGED_LEVELS)
        classes = {level: _PAGED_LEVELS.get(level, level) for level in levels}
        yield Factor("layout", levels, self._level_of, classes=classes)

    def _level_of(self, case: Case, _: object) -> str:
        if case.page_size and not case.q_lens:
            return f"pages of {case.page_size}" if case.page_size in _PAGES else _ODD_PAGES
        return edits.storage_of(case).replace("_", " ")

    def quantities(self) -> Iterator[Quantity]:
        yield Quantity(
            lambda case: [case.page_size] if case.page_size else [],
            lambda case, size: edited(case, page_size=size),
        )

    def draw(self, sketch: Sketch) -> None:
        level = sketch.setting["layout"]
        if level == "mixed paged":
            level = sketch.rng.choice(list(_PAGED_LEVELS))
        if level == _ODD_PAGES:
            sketch.fields["page_size"] = sketch.rng.choice(_ODD_PAGE_SIZES)
        elif level in _PAGED_LEVELS:
            sketch.fields["page_size"] = int(level.removeprefix("pages of "))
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
        yield from bounds(case.page_size, "pages of {} keys", POWERS_OF_2)
        if case.page_size.bit_count() > 1:
            yield "a page size that is no power of 2"


class Lengths(Axis[Case]):
    """The most queries and the most keys that a sequence has. A choice is that pair."""

    def factors(self) -> Iterator[Factor]:
        yield Factor(
            "queries",
            tuple(_QUERIES),
            lambda case, _: by_size(_QUERIES, _longest(case)[0]),
            {"one": 0.6, "a few": 0.65, "many": 3},
            is_size=True,
        )
        yield Factor(
            "keys",
            (*_KEYS, "as many", "fewer"),
            self._keys_level,
            {"short": 2, "medium": 9, "long": 30, "past 16k": 100},
            other_start="as many",  # some kernels take nothing else
            is_size=True,
        )
        yield Factor(
            "queries x group",
            _FITS,
            lambda case, _: _fit_of(_longest(case)[0], case.group_size),
            is_size=True,
        )

    def _keys_level(self, case: Case, _: object) -> str:
        queries, keys = _longest(case)
        if keys > queries:
            return by_size(_KEYS, keys)
        return "fewer" if keys < queries else "as many"

    def draw(self, sketch: Sketch) -> None:
        queries, level = self._draw_queries(sketch), sketch.setting["keys"]
        if queries == 1 and level not in _KEYS:  # being cheapest, it would get most of the trials
            raise UsageError("a softmax over one key hides most faults")
        if level == "as many":
            keys = queries
        elif level == "fewer":
            fewer = sketch.length(max(1, queries // 8), max(1, queries - 1))
            keys = sketch.rng.choice((1, queries - 1, *[fewer] * 6))
        else:
            low, high = _KEYS[level]
            keys = sketch.length(max(low, queries + 1), max(high, queries + 1))
        sketch.fields |= {"seq_len": queries, "seq_len_kv": keys}

    def _draw_queries(self, sketch: Sketch) -> int:
        low, high = _QUERIES[sketch.setting["queries"]]
        if low > 128:  # Most have a middle tile of 128, and leave room for short keys.
            low = sketch.rng.choice((129, low, low))
            high = 500 if sketch.setting["keys"] == "short" else high
        queries, wanted = sketch.length(low, high), sketch.setting["queries x group"]
        group = sketch.fields["n_heads"] // sketch.fields["n_heads_kv"]
        near = sorted(
            range(max(low, queries - 64), min(high, queries + 64) + 1),
            key=lambda each: abs(each - queries),
        )
        return next((each for each in near if _fit_of(each, group) == wanted), queries)

    def quantities(self) -> Iterator[Quantity]:
        def queries(case: Case) -> list[int]:
            return [case.seq_len, *(case.q_lens or ()), sum(case.q_lens or [case.seq_len])]

        def keys(case: Case) -> list[int]:
            return [_longest(case)[1], case.seq_len_kv, *(case.kv_lens or ())]

        yield Quantity(queries, edits.with_most_queries, is_length=True)
        yield Quantity(keys, edits.with_most_keys, is_length=True)
        yield product(queries, edits.with_most_queries, attrgetter("group_size"))
        yield product(keys, edits.with_most_keys, attrgetter("seq_len"))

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
            yield from bounds(max(lengths), f"{{}} {noun}", POWERS_OF_2)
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


def _longest(case: Case) -> tuple[int, int]:
    queries, keys = zip(*case.lengths, strict=True)
    return max(queries), max(keys)


def _fit_of(queries: int, group: int) -> str:
    """Says whether these queries' rows are the last to fit some tiles, or the first not to."""

    def tiles(count: int) -> int:
        rows = count * group
        return max(16, 1 << (rows - 1).bit_length()) if rows <= 64 else round_up(rows, 64)

    if tiles(queries + 1) > tiles(queries):
        return "to the last"
    return "with one over" if tiles(queries) > tiles(queries - 1) else "loosely"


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
