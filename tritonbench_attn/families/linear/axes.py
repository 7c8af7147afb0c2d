"""The ways in which linear cases differ. `gate/axis.py` says what the gate does with each."""

from collections.abc import Callable, Iterator
from functools import partial
from operator import attrgetter
from typing import Any

from tritonbench_attn.errors import UsageError
from tritonbench_attn.families.common import axes as common
from tritonbench_attn.families.common.cases import round_up
from tritonbench_attn.families.common.head_axes import NARROWER, OTHER, WIDER, HeadDims, Heads
from tritonbench_attn.families.linear.backend import LinearBackend
from tritonbench_attn.families.linear.case import GATES, VARIANTS, LinearCase
from tritonbench_attn.families.linear.values import REGIMES, Values
from tritonbench_attn.gate.axis import (
    SWITCH,
    Axes,
    Axis,
    Factor,
    Quantity,
    Size,
    Sketch,
    bounds,
    switch_level,
    whether,
)
from tritonbench_attn.problem import edited
from tritonbench_attn.results.row import Row

Choice = dict[str, Any]
Edit = Callable[[LinearCase], LinearCase]

_CHUNK = 64  # the usual one. Its edges are also those of the smaller chunks
_LENGTHS = {
    "a few chunks": (65, 256),
    "one token": (1, 1),
    "a few tokens": (2, 16),
    "a chunk": (17, 64),
    "many chunks": (257, 1024),
    "long": (1025, 4200),
}
_LAST_CHUNKS = {"partial": None, "whole": 0, "one token": 1, "one short": _CHUNK - 1}
_PACKINGS = ("dense", "ragged", "even", "with an empty one", "decodes and a prefill")
_STATES = ("none", "given", "pool", "pool with padding")
_MOST_SEQUENCES = 1025
# The class of each level of the head dims. The pairs are those of models.
_DIMS = {
    "64": "64",
    **dict.fromkeys(("32", "16"), "small"),
    **dict.fromkeys(("128", "256"), "large"),
    **dict.fromkeys(("48", "80", "96", "192", OTHER), "no power of 2"),
    **dict.fromkeys(("128/64", "256/64", NARROWER), "a narrower v"),
    **dict.fromkeys(("64/128", "96/192", "128/256", WIDER), "a wider v"),
}
_WORK = {level: 2.0 for level in _DIMS if level not in ("16", "32", "48", "64", "80")}


class Variant(Axis[LinearCase]):
    def factors(self) -> Iterator[Factor]:
        yield Factor(
            "variant",
            tuple(VARIANTS),
            lambda case, _: case.variant,
            is_claimed=lambda level, backend, _: level in backend.claimed_variants,
            other_start="delta",  # the first of a backend's variants may lack beta
        )

    def draw(self, sketch: Sketch) -> None:
        sketch.fields["variant"] = sketch.setting["variant"]

    def plain_choices(self, backend: LinearBackend, dtype: str) -> list[Choice]:
        return [{"variant": name} for name in backend.claimed_variants or VARIANTS]

    def choices(self, wanted: LinearCase, backend: LinearBackend) -> list[Choice]:
        return [{"variant": wanted.variant}]

    def nouns(self, case: LinearCase, row: Row) -> Iterator[str]:
        yield f"the variant {case.variant}"


class Batch(Axis[LinearCase]):
    def factors(self) -> Iterator[Factor]:
        yield common.one_or_several("batch", lambda case: case.batch)

    def draw(self, sketch: Sketch) -> None:
        sketch.fields["batch"] = 1 if sketch.setting["batch"] == "one" else sketch.count(2, 72)

    def quantities(self) -> Iterator[Quantity]:
        yield Quantity(lambda case: [case.batch], _with_batch)
        for heads in (attrgetter("n_heads"), attrgetter("n_heads_kv")):  # as a grid counts them
            yield common.product(lambda case: [case.batch], _with_batch, heads)

    def plain_choices(self, backend: LinearBackend, dtype: str) -> list[int]:
        return [1]

    def choices(self, wanted: LinearCase, backend: LinearBackend) -> list[int]:
        return [wanted.batch, min(wanted.batch, 4), min(wanted.batch, 2)]

    def apply(self, case: LinearCase, choice: int, wanted: LinearCase) -> LinearCase:
        return _with_batch(case, choice)

    def simplifications(self, case: LinearCase) -> Iterator[Edit]:
        def keeping(sequences: slice) -> Edit:
            return lambda case: case.with_lengths(case.lens[sequences] or case.lens)

        for first in range(min(case.batch, 4) if case.q_lens else 1):
            yield keeping(slice(first, first + 1))
        for count in (2, 3, case.batch // 2, case.batch - 1):
            yield keeping(slice(count))

    def nouns(self, case: LinearCase, row: Row) -> Iterator[str]:
        yield "several sequences" if case.batch > 1 else "one sequence"


class Length(Axis[LinearCase]):
    """The longest sequence's tokens, and how they fill its last chunk."""

    def factors(self) -> Iterator[Factor]:
        yield Factor(
            "length",
            tuple(_LENGTHS),
            lambda case, _: common.by_size(_LENGTHS, case.seq_len),
            {"a few chunks": 2, "many chunks": 6, "long": 20},
        )
        yield Factor("last chunk", tuple(_LAST_CHUNKS), self._last_chunk, is_size=True)

    def _last_chunk(self, case: LinearCase, _: object) -> str:
        rest = case.seq_len % _CHUNK if case.seq_len > 1 else None
        return next((level for level in _LAST_CHUNKS if _LAST_CHUNKS[level] == rest), "partial")

    def draw(self, sketch: Sketch) -> None:
        low, high = _LENGTHS[sketch.setting["length"]]
        length, rest = sketch.count(low, high), _LAST_CHUNKS[sketch.setting["last chunk"]]
        if rest is not None:
            ending_so = [each for each in range(low, high + 1) if each % _CHUNK == rest]
            length = min(ending_so, key=lambda each: abs(each - length), default=length)
        elif sketch.rng.random() < 0.3:  # at an edge of a smaller chunk
            length = min(max(round_up(length, 16) + sketch.rng.choice((0, 0, 1)), low), high)
        sketch.fields["seq_len"] = length

    def quantities(self) -> Iterator[Quantity]:
        def lengths(case: LinearCase) -> list[int]:
            return [case.seq_len, *(case.q_lens or ()), sum(case.q_lens or [case.seq_len])]

        yield Quantity(lengths, _with_longest, is_length=True)
        yield common.product(lengths, _with_longest, attrgetter("n_heads"))

    def plain_choices(self, backend: LinearBackend, dtype: str) -> list[int]:
        return [round_up(length, backend.seq_multiple) for length in (64, 128, 256, 1, 16)]

    def choices(self, wanted: LinearCase, backend: LinearBackend) -> list[int]:
        tiles = (backend.seq_multiple, *common.TILES)
        shorter = (
            min(wanted.seq_len, most) for most in (wanted.seq_len, 4096, 1024, 256, 16, 8, 4)
        )
        lengths = [round_up(length, tile) for length in shorter for tile in tiles]
        return list(dict.fromkeys([wanted.seq_len, *lengths, 1]))

    def apply(self, case: LinearCase, choice: int, wanted: LinearCase) -> LinearCase:
        return _with_longest(case, choice)

    def sizes(self) -> Iterator[Size]:
        yield Size(attrgetter("seq_len"), _with_longest)

    def nouns(self, case: LinearCase, row: Row) -> Iterator[str]:
        yield "one token" if case.seq_len == 1 else "several tokens"

    def measures(self, case: LinearCase) -> Iterator[str]:
        yield from bounds(case.seq_len, "{} tokens", common.POWERS_OF_2)
        for chunk in common.TILES:
            if any(length % chunk for length in case.lens):
                yield f"a length that is no multiple of {chunk}"
            else:
                yield f"lengths that are multiples of {chunk}"


class Packing(Axis[LinearCase]):
    """Whether the sequences are packed. A choice gives each one's length from the wanted one."""

    name = "q_lens"
    is_speciality = True

    def factors(self) -> Iterator[Factor]:
        yield Factor("packing", _PACKINGS, self._level_of)

    def _level_of(self, case: LinearCase, _: object) -> str:
        if not case.q_lens:
            return "dense"
        if 0 in case.q_lens:
            return "with an empty one"
        if len(set(case.q_lens)) == 1:
            return "even"
        return "decodes and a prefill" if 1 in case.q_lens else "ragged"

    def draw(self, sketch: Sketch) -> None:
        level, rng, longest = sketch.setting["packing"], sketch.rng, sketch.fields["seq_len"]
        if level == "dense":
            return
        lens = [longest] * sketch.fields["batch"]
        for index in range(1, len(lens) if level != "even" else 0):
            lens[index] = sketch.length(min(2, longest), min(longest, 200))
            is_special = level != "ragged" and (index == 1 or rng.random() < 0.4)
            if is_special:
                lens[index] = 0 if level == "with an empty one" else 1
        rng.shuffle(lens)
        sketch.fields["q_lens"] = tuple(lens)

    def plain_choices(self, backend: LinearBackend, dtype: str) -> list[Any]:
        return [None, lambda length, longest: longest]

    def choices(self, wanted: LinearCase, backend: LinearBackend) -> list[Any]:
        if not wanted.q_lens:
            return self.plain_choices(backend, wanted.dtype)
        in_tiles = [partial(_in_tiles, tile) for tile in (1, *common.TILES)]
        return [min, *in_tiles, lambda length, longest: longest, None]

    def apply(self, case: LinearCase, choice: Any, wanted: LinearCase) -> LinearCase:
        if choice is None:
            return case
        lens = [choice(length, case.seq_len) for length in wanted.lens[: case.batch]]
        lens[lens.index(max(lens))] = case.seq_len
        return edited(case, q_lens=tuple(lens))

    def remove(self, case: LinearCase) -> LinearCase:
        return edited(case, q_lens=None)

    def nouns(self, case: LinearCase, row: Row) -> Iterator[str]:
        yield whether(case.q_lens, "packed sequences")
        if 0 in case.lens:
            yield "an empty sequence"


class State(Axis[LinearCase]):
    """Where a sequence's state comes from."""

    name = "initial_state"
    is_speciality = True

    def factors(self) -> Iterator[Factor]:
        yield Factor("state", _STATES, self._level_of)

    def _level_of(self, case: LinearCase, _: object) -> str:
        if case.pool_size:
            return "pool with padding" if case.padding else "pool"
        return "given" if case.initial_state else "none"

    def draw(self, sketch: Sketch) -> None:
        level, batch, rng = sketch.setting["state"], sketch.fields["batch"], sketch.rng
        sketch.fields["initial_state"] = level != "none"
        if level.startswith("pool"):
            sketch.fields["pool_size"] = batch + rng.choice((0, 1, 2, batch, sketch.count(3, 40)))
        if level == "pool with padding" and batch > 1:
            sketch.fields["padding"] = rng.randint(1, max(1, batch // 3))
        sketch.handling["mixes_in_padding"] = rng.random() < 0.6

    def quantities(self) -> Iterator[Quantity]:
        def with_slots(case: LinearCase, slots: int) -> LinearCase:
            if slots > _MOST_SEQUENCES:
                raise UsageError("there is no such case")
            return edited(case, pool_size=slots)

        yield Quantity(lambda case: [case.pool_size] if case.pool_size else [], with_slots)

    def plain_choices(self, backend: LinearBackend, dtype: str) -> list[Choice]:
        return [{}, {"initial_state": True}, {"pool_size": 1}]

    def choices(self, wanted: LinearCase, backend: LinearBackend) -> list[Choice]:
        own = {name: getattr(wanted, name) for name in ("initial_state", "pool_size", "padding")}
        given, pool = {"initial_state": True}, {"pool_size": wanted.batch + 2}
        return [own, own | {"padding": 0}, given, pool, {}]

    def apply(self, case: LinearCase, choice: Choice, wanted: LinearCase) -> LinearCase:
        if choice.get("pool_size"):  # it has to suit the batch that the case now has
            padding = min(choice.get("padding", 0), case.batch - 1)
            return edited(case, pool_size=max(choice["pool_size"], case.batch), padding=padding)
        return edited(case, **choice)

    def remove(self, case: LinearCase) -> LinearCase:
        return edited(case, initial_state=False, pool_size=None, padding=0)

    def simplifications(self, case: LinearCase) -> Iterator[Edit]:
        yield self.remove
        yield lambda case: edited(case, pool_size=None, padding=0)
        yield lambda case: edited(case, padding=0)

    def nouns(self, case: LinearCase, row: Row) -> Iterator[str]:
        yield "an initial state" if case.initial_state else "no initial state"
        yield whether(case.pool_size, "a pool")
        if case.padding:
            yield "a padding request"


class StateGradient(Axis[LinearCase]):
    """Whether the loss depends on the final state. That takes a backward, which it switches on."""

    def factors(self) -> Iterator[Factor]:
        (gradients,) = common.Gradients().factors()
        yield Factor("state gradient", SWITCH, self._level_of, is_claimed=gradients.is_claimed)

    def _level_of(self, case: LinearCase, values: Values) -> str:
        return switch_level(values.has_state_gradient and values.gradients and case.has_backward)

    def draw(self, sketch: Sketch) -> None:
        if sketch.setting["state gradient"] == "on":
            sketch.handling |= {"has_state_gradient": True, "gradients": True}

    def nouns(self, case: LinearCase, row: Row) -> Iterator[str]:
        if row.levels.get("state gradient") == "on":
            yield "a gradient for the final state"


class Scale(Axis[LinearCase]):
    name = "scale"

    def factors(self) -> Iterator[Factor]:
        yield Factor("scale", SWITCH, lambda case, _: switch_level(case.scale is not None))

    def draw(self, sketch: Sketch) -> None:
        if sketch.setting["scale"] == "on":  # far from the default, whatever the head dim
            sketch.fields["scale"] = sketch.rng.choice(
                (1.0, round(sketch.rng.uniform(0.4, 0.9), 2))
            )

    def choices(self, wanted: LinearCase, backend: LinearBackend) -> list[Choice]:
        return [{"scale": wanted.scale}, {}]

    def remove(self, case: LinearCase) -> LinearCase:
        return edited(case, scale=None)

    def nouns(self, case: LinearCase, row: Row) -> Iterator[str]:
        yield whether(case.scale is not None, "a scale given")


class Regime(Axis[LinearCase]):
    """One kind of value, such as the decay. A variant without its `gate` has the first level."""

    def __init__(self, kind: str, levels: tuple[str, ...], noun: str, gate: str = "") -> None:
        self._kind, self._levels, self._noun, self._gate = kind, levels, noun, gate

    def factors(self) -> Iterator[Factor]:
        yield Factor(self._kind, self._levels, self._level_of, is_claimed=self._is_claimed)

    def _level_of(self, case: LinearCase, values: Values) -> str:
        is_absent = self._gate in GATES and self._gate not in case.gates
        return self._levels[0] if is_absent else getattr(values, self._kind)

    def _is_claimed(self, level: str, backend: LinearBackend, _: object) -> bool:
        if level == self._levels[0]:
            return True
        if self._kind == "memory":
            return not backend.contiguous
        return not self._gate or any(self._gate in VARIANTS[v] for v in backend.claimed_variants)

    def draw(self, sketch: Sketch) -> None:
        sketch.handling[self._kind] = sketch.setting[self._kind]

    def nouns(self, case: LinearCase, row: Row) -> Iterator[str]:
        if self._kind in row.levels:
            yield self._noun.format(row.levels[self._kind])


def _with_batch(case: LinearCase, batch: int) -> LinearCase:
    if not 0 < batch <= max(case.batch, _MOST_SEQUENCES):
        raise UsageError("there is no such case")
    return case.with_lengths((case.lens * -(-batch // case.batch))[:batch])


def _with_longest(case: LinearCase, longest: int) -> LinearCase:
    return case.with_lengths([longest if n == case.seq_len else min(n, longest) for n in case.lens])


def _in_tiles(tile: int, length: int, longest: int) -> int:
    return min(round_up(max(length, 1), tile), longest)


AXES = Axes(
    [
        *(Variant(), Batch(), Length(), Packing(), State(), Scale()),
        *(HeadDims(_DIMS, _WORK), Heads(), common.Dtype(), common.Gradients(), StateGradient()),
        Regime("decay", REGIMES["decay"], "decay of the kind '{}'", "log_decay"),
        Regime("beta", REGIMES["beta"], "a beta that is {}", "beta"),
        Regime("keys", REGIMES["keys"], "keys that are {}"),
        Regime("magnitude", REGIMES["magnitude"], "values of {} size"),
        Regime("memory", ("contiguous", "transposed", "sliced"), "{} tensors"),
    ],
    make_case=LinearCase,
    make_handling=Values,
    smallest=LinearCase("gdn", 1, 1, 1, 1, 1, 1),
)
