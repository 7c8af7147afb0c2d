"""The axes of a case's features. One that needs nothing of its own is a plain `FeatureAxis`."""

import dataclasses
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tritonbench_attn.families.common.axes import TILES, if_it_names
from tritonbench_attn.families.common.cases import round_up
from tritonbench_attn.families.softmax.axes.handling import Handling
from tritonbench_attn.families.softmax.backend import KV_DESCALES, Backend
from tritonbench_attn.families.softmax.case import FEATURES, Case
from tritonbench_attn.families.softmax.feature import Kind
from tritonbench_attn.families.softmax.rules import BIAS_KINDS, BLOCK_SHARINGS, KV_DTYPES
from tritonbench_attn.families.softmax.trials import edits
from tritonbench_attn.families.softmax.trials.flex_functions import source
from tritonbench_attn.gate.axis import SWITCH, Axis, Factor, Quantity, Sketch, switch_level, whether
from tritonbench_attn.problem import edited
from tritonbench_attn.results.row import Row

LATENT_DIMS = (576, 512)  # DeepSeek's, and all that some latent kernels take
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

_BLOCK_FIELDS = ("block_size", "block_density", "block_sharing")
_BLOCK_SIZES = {"small": (16, 16, 32, 32, 8, 48), "a tile": (64,), "large": (128, 128, 256)}

_MOST_INDICES = 4096
Fields = dict[str, Any]
_GENERAL_MASK = [name for name, feature in FEATURES.items() if feature.keyword == "mask_mod"]


class FeatureAxis(Axis[Case]):
    """A feature that is off, or has a value like the example in its declaration."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.feature = FEATURES[name]
        self.off: Fields = {name: self.feature.off}

    @property
    def noun(self) -> str:
        return self.feature.noun or self.name

    def is_on(self, case: Case) -> bool:
        return any(getattr(case, name) != value for name, value in self.off.items())

    def factors(self) -> Iterator[Factor]:
        yield Factor(self.name, SWITCH, lambda case, _: switch_level(self.is_on(case)))

    def draw(self, sketch: Sketch) -> None:
        if sketch.setting[self.name] == "on":
            sketch.fields[self.name] = self.draw_value(sketch)

    def draw_value(self, sketch: Sketch) -> Any:
        example, rng, keys = self.feature.example, sketch.rng, _most_keys(sketch)
        if self.feature.usual_range:
            low, high = self.feature.usual_range
            drawn = round(low * (high / low) ** rng.random(), 3)
            return rng.choice((drawn, drawn, drawn, rng.choice(self.feature.usual_range)))
        if self.feature.kind in (Kind.SIZE, Kind.COUNT):
            return rng.choice((min(example, keys), _side(keys, rng) + 2, keys * 3 // 5 + 1))
        return example

    def quantities(self) -> Iterator[Quantity]:
        if self.feature.kind in (Kind.SIZE, Kind.COUNT):
            yield Quantity(
                lambda case: [getattr(case, self.name)] if self.is_on(case) else [],
                lambda case, size: edited(case, **{self.name: size}),
            )

    def plain_choices(self, backend: Backend, dtype: str) -> list[Fields]:
        example = {self.name: self.feature.example}
        if self.feature.example and (self.feature.keyword or self.name) in backend.needs:
            return [example]
        if self.is_speciality and self.feature.keyword in backend.keywords:
            return [self.off, example]
        return [self.off]

    def choices(self, wanted: Case, backend: Backend) -> list[Fields]:
        own = {name: getattr(wanted, name) for name in self.off}
        return [own, *self.variants(wanted)] if self.is_on(wanted) else [own]

    def variants(self, wanted: Case) -> list[Fields]:
        """Returns other values of the feature, for a kernel that does not take the wanted one."""
        return []

    def remove(self, case: Case) -> Case:
        return edited(case, **self.off)

    def nouns(self, case: Case, row: Row) -> Iterator[str]:
        yield whether(self.is_on(case), self.noun)


class Causal(FeatureAxis):
    """The causal mask. Its levels are part of the window's factor."""

    def factors(self) -> Iterator[Factor]:
        yield from ()

    def draw(self, sketch: Sketch) -> None:
        sketch.fields["causal"] = sketch.setting["mask"] in ("causal", "causal window")

    def plain_choices(self, backend: Backend, dtype: str) -> list[Fields]:
        return [*super().plain_choices(backend, dtype), {"causal": True}]


class Window(FeatureAxis):
    """The window. Its factor, "mask", also covers `causal`. Other masks are `GeneralMask`'s."""

    def factors(self) -> Iterator[Factor]:
        levels = (
            "none",
            "causal",
            "causal window",
            "left window",
            "right window",
            "two-sided window",
        )
        yield Factor("mask", levels, self._level_of)

    def _level_of(self, case: Case, _: object) -> str:
        if case.causal:
            return "causal window" if case.window else "causal"
        if not case.window:
            return "none"
        left, right = case.window
        if left < 0:
            return "right window"
        return "left window" if right < 0 else "two-sided window"

    def draw(self, sketch: Sketch) -> None:
        rng = sketch.rng
        left, right = _side(_most_keys(sketch), rng), _side(sketch.fields["seq_len"], rng)
        windows = {
            "causal window": (left, rng.choice((0, 0, -1, right))),
            "left window": (left, -1),
            "right window": (-1, right),
            "two-sided window": (left, rng.choice((0, right, right))),
        }
        sketch.fields["window"] = windows.get(sketch.setting["mask"])

    def quantities(self) -> Iterator[Quantity]:
        def with_left(case: Case, left: int) -> Case:
            """Adds keys too, if the window would hide none."""
            if max(keys for _, keys in case.lengths) <= left + 1:
                case = edits.with_most_keys(case, left + 37)
            return edited(case, window=(left, case.window[1] if case.window else -1))

        def with_right(case: Case, right: int) -> Case:
            return edited(case, window=(case.window[0] if case.window else -1, right))

        yield Quantity(lambda case: _bound(case, 0), with_left)
        yield Quantity(lambda case: _bound(case, 1), with_right)

    def variants(self, wanted: Case) -> list[Fields]:
        assert wanted.window is not None
        left = wanted.window[0] if wanted.window[0] >= 0 else wanted.window[1]
        left_only: list[Fields] = [{"window": (left, right)} for right in (0, -1)]
        return [*left_only, *(window | {"causal": True} for window in left_only)]

    def measures(self, case: Case) -> Iterator[str]:
        if not case.window:
            return
        left, right = case.window
        yield whether(left >= 0, "a left window bound")
        yield whether(right >= 0, "a right window bound")
        if left == 0:
            yield "a window of 0 to the left"


class Bias(FeatureAxis):
    def factors(self) -> Iterator[Factor]:
        yield Factor("bias", ("none", *_BROADCASTS, "relative"), self._level_of)

    def _level_of(self, case: Case, handling: Handling) -> str:
        if case.bias != "full":
            return {None: "none", "head": "one row", "relative": "relative"}[case.bias]
        return next(level for level, ways in _BROADCASTS.items() if handling.bias_axes in ways)

    def draw(self, sketch: Sketch) -> None:
        level = sketch.setting["bias"]
        if level in _BROADCASTS:
            sketch.fields["bias"] = "full"
            sketch.handling["bias_axes"] = sketch.rng.choice(_BROADCASTS[level])
        elif level == "relative":
            sketch.fields["bias"] = "relative"

    def plain_choices(self, backend: Backend, dtype: str) -> list[Fields]:
        if "relative_bias" in backend.needs:
            return [{"bias": "relative"}]
        return super().plain_choices(backend, dtype)

    def variants(self, wanted: Case) -> list[Fields]:
        return [{"bias": kind} for kind in BIAS_KINDS]


class ScoreMod(FeatureAxis):
    def draw_value(self, sketch: Sketch) -> Any:
        return source("bend")


class Dropout(FeatureAxis):
    def factors(self) -> Iterator[Factor]:
        yield from (dataclasses.replace(each, work={"on": 2}) for each in super().factors())


class Deterministic(FeatureAxis):
    def factors(self) -> Iterator[Factor]:
        for factor in super().factors():
            yield dataclasses.replace(factor, is_claimed=if_it_names("deterministic"))

    def draw_value(self, sketch: Sketch) -> Any:
        return True


class QuantisedCache(FeatureAxis):
    is_speciality = True

    def factors(self) -> Iterator[Factor]:
        yield Factor("kv_dtype", ("none", *KV_DTYPES), lambda case, _: case.kv_dtype or "none")

    def draw(self, sketch: Sketch) -> None:
        if sketch.setting["kv_dtype"] != "none":
            sketch.fields["kv_dtype"] = sketch.setting["kv_dtype"]

    def plain_choices(self, backend: Backend, dtype: str) -> list[Fields]:
        if not backend.claimed_kv_dtypes or dtype == "fp8":  # fp8 has descales without such a cache
            return [self.off]
        on = {"kv_dtype": backend.claimed_kv_dtypes[0]}
        return [on] if set(backend.needs) & set(KV_DESCALES) else [self.off, on]

    def variants(self, wanted: Case) -> list[Fields]:
        return [{"kv_dtype": dtype} for dtype in KV_DTYPES]

    def measures(self, case: Case) -> Iterator[str]:
        if case.kv_dtype:
            yield f"an {case.kv_dtype} cache"


class LatentValues(FeatureAxis):
    is_speciality = True

    def draw(self, sketch: Sketch) -> None:
        if sketch.setting["v_from_k"] == "on":
            dims = sketch.fields["d_head"], sketch.fields["d_head_v"]
            sketch.fields |= {"v_from_k": True, "d_head": max(dims), "d_head_v": min(dims)}
            # Under a tight cap one key shows only by a large value, which a key cannot have here.
            if cap := sketch.fields.get("softcap"):
                sketch.fields["softcap"] = max(cap, round(math.log(_most_keys(sketch)) / 2 + 1, 3))

    def plain_choices(self, backend: Backend, dtype: str) -> list[Fields]:
        on: Fields = {"v_from_k": True}
        choices = [on, on | {"d_head": LATENT_DIMS[0], "d_head_v": LATENT_DIMS[1]}]
        return choices if "v_from_k" in backend.needs else [self.off, *choices]


class TopK(FeatureAxis):
    is_speciality = True

    def draw_value(self, sketch: Sketch) -> Any:
        # A kernel reads each row's keys apart, so many rows get short lists.
        return min(super().draw_value(sketch), _MOST_INDICES // sketch.fields["seq_len"] + 5)

    def variants(self, wanted: Case) -> list[Fields]:
        assert wanted.top_k is not None
        return [{"top_k": round_up(wanted.top_k, tile)} for tile in TILES]


class Tree(FeatureAxis):
    is_speciality = True

    def draw(self, sketch: Sketch) -> None:
        if sketch.setting["tree"] == "on":
            fields = sketch.fields
            fields |= edits.tree_fields(
                fields["seq_len"], fields.get("kv_lens"), self.feature.example
            )

    def apply(self, case: Case, choice: Fields, wanted: Case) -> Case:
        return edits.with_tree(case, choice["tree"]) if choice["tree"] else case


class Blocks(FeatureAxis):
    """The block mask: the size of its blocks, how many it keeps, and which heads share it."""

    is_speciality = True

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.off = dict.fromkeys(_BLOCK_FIELDS)

    def factors(self) -> Iterator[Factor]:
        yield Factor("blocks", ("none", *_BLOCK_SIZES), self._level_of)

    def _level_of(self, case: Case, _: object) -> str:
        levels = (level for level, sizes in _BLOCK_SIZES.items() if case.block_size in sizes)
        return next(levels, "small") if case.block_size else "none"

    def draw(self, sketch: Sketch) -> None:
        if sizes := _BLOCK_SIZES.get(sketch.setting["blocks"]):
            sketch.fields |= {
                "block_size": sketch.rng.choice(sizes),
                "block_density": sketch.rng.choice((0.1, 0.25, 0.5, 0.5, 0.8, 1.0)),
                "block_sharing": sketch.rng.choice((None, None, None, *BLOCK_SHARINGS)),
            }

    def plain_choices(self, backend: Backend, dtype: str) -> list[Fields]:
        if "block_mask" not in backend.keywords:
            return [self.off]
        on = [{"block_size": size, "block_sharing": "all"} for size in (128, 64, 256)]
        return on if "block_mask" in backend.needs else [self.off, *on]

    def variants(self, wanted: Case) -> list[Fields]:
        return [
            {"block_size": size, "block_density": wanted.block_density, "block_sharing": sharing}
            for sharing in (wanted.block_sharing, *BLOCK_SHARINGS)
            for size in (wanted.block_size, 64, 128, 256, 32, 16)
        ]


class GeneralMask(FeatureAxis):
    """The prefix, document and user's masks count as one, as one keyword claims them all."""

    def __init__(self) -> None:
        super().__init__("mask_mod")
        self.name = "mask"
        self.off = dict.fromkeys(_GENERAL_MASK)

    def factors(self) -> Iterator[Factor]:
        yield Factor("general mask", ("none", *_MASKS), lambda case, _: _general_mask_level(case))

    def draw(self, sketch: Sketch) -> None:
        level, fields = sketch.setting["general mask"], sketch.fields
        if level == "none":
            return
        way: Fields = {"mask_mod": source(_MASK_MODS[level])}
        if level == "shared" and "kv_lens" not in fields:
            keys = fields["seq_len_kv"]
            first, second = sorted(sketch.rng.randint(0, keys) for _ in range(2))
            # Few cases can have documents or a prefix, so those that can, do.
            if fields["seq_len"] == keys:
                way = {"doc_lens": (first, second - first, keys - second)}
            elif not fields["causal"]:
                way = {"prefix_len": second}
        fields |= way

    def plain_choices(self, backend: Backend, dtype: str) -> list[Fields]:
        is_needed = "mask" in backend.needs or "mask_mod" in backend.needs
        return [self.off | {"prefix_len": 9}] if is_needed else [self.off]

    def apply(self, case: Case, choice: Fields, wanted: Case) -> Case:
        if choice["doc_lens"]:
            documents = edits.resized(wanted, case.seq_len, case.seq_len_kv).doc_lens
            choice = choice | {"doc_lens": documents}
        return edited(case, **choice)


_OWN_AXES: dict[str, type[FeatureAxis]] = {
    "causal": Causal,
    "window": Window,
    "bias": Bias,
    "score_mod": ScoreMod,
    "dropout": Dropout,
    "deterministic": Deterministic,
    "kv_dtype": QuantisedCache,
    "v_from_k": LatentValues,
    "top_k": TopK,
    "tree": Tree,
    "block_size": Blocks,
}


def feature_axes() -> Iterator[FeatureAxis]:
    """Yields an axis for each feature of `Case` that is not part of its layout."""
    for name, feature in FEATURES.items():
        if not feature.is_layout and name not in (*_GENERAL_MASK, *_BLOCK_FIELDS[1:]):
            yield _OWN_AXES.get(name, FeatureAxis)(name)
    yield GeneralMask()


def mask_axes(case: Case) -> tuple[int, ...]:
    """Returns the axes of the case's dense mask along which it is the same."""
    return _MASKS.get(_general_mask_level(case), ())


def _general_mask_level(case: Case) -> str:
    if case.mask_mod:
        return next((n for n, own in _MASK_MODS.items() if source(own) == case.mask_mod), "full")
    return "shared" if case.has_general_mask else "none"


def _bound(case: Case, side: int) -> list[int]:
    return [case.window[side]] if case.window and case.window[side] >= 0 else []


def _most_keys(sketch: Sketch) -> int:
    keys: int = max(sketch.fields.get("kv_lens") or [sketch.fields["seq_len_kv"]])
    return keys


def _side(length: int, rng: random.Random) -> int:
    """Draws one side of a window. Most are wide, or little would be left of a long case."""
    sides = [side for side in _SIDES if side < max(1, length - 1)]
    side = rng.choice(sides[-5:] if rng.random() < (0.8 if length > 512 else 0.4) else sides)
    return side if rng.random() < 0.5 else rng.randint(side // 2, side)
