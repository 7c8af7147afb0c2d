"""The axes of a case's heads: how many there are, how they are grouped, and their dims."""

from collections.abc import Callable, Iterator, Mapping

from tritonbench_attn.backends.backend import USUAL_HEAD_DIMS, BaseBackend
from tritonbench_attn.errors import UsageError
from tritonbench_attn.families.common.axes import TILES, one_or_several
from tritonbench_attn.gate.axis import Axis, Factor, Quantity, Sketch, bounds, whether
from tritonbench_attn.problem import BaseCase, edited
from tritonbench_attn.results.row import Row

OTHER = "other"  # stands for all the values that have no level of their own
NARROWER, WIDER = "a narrower v", "a wider v"
# The class of each level.
_GROUPS = {
    "1": "1",
    **dict.fromkeys(("2", "4"), "2 or 4"),
    **dict.fromkeys(("3", "5", "6", "7", OTHER), "no power of 2"),
    **dict.fromkeys(("8", "16"), "8 and over"),
}
_OTHER_GROUPS = range(9, 16)  # written probes have the larger ones
_UNUSUAL_DIMS = (8, 20, 36, 50, 59, 100, 127, 130)
_WIDEST = 1024
Edit = Callable[[BaseCase], BaseCase]


class HeadDims(Axis[BaseCase]):
    """A level is a dim, a pair such as "192/128", OTHER, NARROWER or WIDER.

    `levels` gives the class of each, and `work` what it multiplies a trial's work by.
    """

    def __init__(self, levels: Mapping[str, str], work: Mapping[str, float]) -> None:
        self._levels, self._work = levels, work

    def factors(self) -> Iterator[Factor]:
        levels = self._levels
        yield Factor("head dim", tuple(levels), self._level_of, self._work, classes=levels)

    def _level_of(self, case: BaseCase, _: object) -> str:
        dim, dim_v = case.d_head, case.d_head_v
        if dim == dim_v:
            return str(dim) if str(dim) in self._levels else OTHER
        if f"{dim}/{dim_v}" in self._levels:
            return f"{dim}/{dim_v}"
        return NARROWER if dim_v < dim else WIDER

    def draw(self, sketch: Sketch) -> None:
        level, rng = sketch.setting["head dim"], sketch.rng
        declared = sketch.backend.head_dims
        dims = sorted(declared or USUAL_HEAD_DIMS)
        if level == OTHER:
            # Without a declaration, a kernel may raise on an unusual dim, but not answer wrongly.
            tried = dims if declared else (*dims, *_UNUSUAL_DIMS)
            pair = [rng.choice([dim for dim in tried if str(dim) not in self._levels] or dims)] * 2
        elif level in (NARROWER, WIDER):
            usual = [dim for dim in dims if str(dim) in self._levels]
            choices = usual if len(usual) > 1 and rng.random() < 0.7 else dims
            pair = sorted(rng.sample(choices, min(2, len(choices))), reverse=level == NARROWER)
        else:
            pair = [int(dim) for dim in level.split("/")]
            if not declared and pair[0] not in dims:
                raise UsageError("so wide a head has to be declared")
        sketch.fields |= _dims(pair[0], pair[-1])

    def quantities(self) -> Iterator[Quantity]:
        def with_dim(case: BaseCase, dim: int) -> BaseCase:
            return _if_narrow(case, dim, dim if case.d_head_v == case.d_head else case.d_head_v)

        def with_dim_v(case: BaseCase, dim: int) -> BaseCase:
            return _if_narrow(case, dim if case.d_head_v == case.d_head else case.d_head, dim)

        yield Quantity(lambda case: [case.d_head], with_dim)
        yield Quantity(lambda case: [case.d_head_v], with_dim_v)

    def plain_choices(self, backend: BaseBackend, dtype: str) -> list[dict[str, int]]:
        return [_dims(dim, dim) for dim in _dims_near(64, backend)]

    def choices(self, wanted: BaseCase, backend: BaseBackend) -> list[dict[str, int]]:
        equal = (wanted.d_head, *_dims_near(wanted.d_head, backend))
        return [_dims(wanted.d_head, wanted.d_head_v), *(_dims(dim, dim) for dim in equal)]

    def simplifications(self, case: BaseCase) -> Iterator[Edit]:
        if case.d_head > 16:
            yield lambda case: edited(case, **_dims(16, 16))

    def nouns(self, case: BaseCase, row: Row) -> Iterator[str]:
        yield "equal head dims" if case.d_head == case.d_head_v else "unequal head dims"

    def measures(self, case: BaseCase) -> Iterator[str]:
        if case.d_head.bit_count() > 1:
            yield "a head dim that is no power of 2"
        yield f"head dim {case.d_head}"
        yield from bounds(case.d_head, "a head dim of {}", TILES)


class Heads(Axis[BaseCase]):
    is_drawn_first = True

    def factors(self) -> Iterator[Factor]:
        work = {level: (12 if level == OTHER else int(level)) ** 0.85 for level in _GROUPS}
        yield Factor(
            "group", tuple(_GROUPS), self._group_level, work, classes=_GROUPS, other_start="16"
        )
        yield one_or_several("KV heads", lambda case: case.n_heads_kv)

    def _group_level(self, case: BaseCase, _: object) -> str:
        return str(case.group_size) if str(case.group_size) in _GROUPS else OTHER

    def draw(self, sketch: Sketch) -> None:
        level = sketch.setting["group"]
        group = sketch.rng.choice(_OTHER_GROUPS) if level == OTHER else int(level)
        kv_heads = 1 if sketch.setting["KV heads"] == "one" else sketch.count(2, 16)
        sketch.fields |= _heads(kv_heads * group, kv_heads)

    def quantities(self) -> Iterator[Quantity]:
        def with_group(case: BaseCase, group: int) -> BaseCase:
            return edited(case, n_heads=group * case.n_heads_kv)

        def with_kv_heads(case: BaseCase, count: int) -> BaseCase:
            return edited(case, **_heads(count * case.group_size, count))

        def with_heads(case: BaseCase, count: int) -> BaseCase:
            kv_heads = 1 if count % case.group_size else count // case.group_size
            return edited(case, **_heads(count, kv_heads))

        yield Quantity(lambda case: [case.group_size], with_group)
        yield Quantity(lambda case: [case.n_heads_kv], with_kv_heads)
        yield Quantity(lambda case: [case.n_heads], with_heads)

    def plain_choices(self, backend: BaseBackend, dtype: str) -> list[dict[str, int]]:
        return [_heads(1, 1), _heads(4, 4), _heads(8, 1)]

    def choices(self, wanted: BaseCase, backend: BaseBackend) -> list[dict[str, int]]:
        heads, kv_heads = wanted.n_heads, wanted.n_heads_kv
        power_of_2 = 1 << (wanted.group_size - 1).bit_length()
        return [
            _heads(heads, kv_heads),
            _heads(power_of_2 * kv_heads, kv_heads),
            _heads(2 * kv_heads, kv_heads),
            _heads(heads, heads),
            _heads(2, 2),
        ]

    def simplifications(self, case: BaseCase) -> Iterator[Edit]:
        def if_fewer(heads: int, kv_heads: int) -> Edit:
            fields = _heads(heads, kv_heads)
            return lambda case: edited(case, **fields) if heads < case.n_heads else case

        for pair in ((1, 1), (2, 2), (2, 1), (case.group_size, 1), (4, 2)):
            yield if_fewer(*pair)

    def nouns(self, case: BaseCase, row: Row) -> Iterator[str]:
        yield whether(case.group_size > 1, "grouped heads")
        yield "several KV heads" if case.n_heads_kv > 1 else "one KV head"

    def measures(self, case: BaseCase) -> Iterator[str]:
        if case.group_size.bit_count() > 1:
            yield "a group size that is no power of 2"
        yield from bounds(case.group_size, "groups of {} heads", [2, 4, 8, 16])


def _if_narrow(case: BaseCase, dim: int, dim_v: int) -> BaseCase:
    if max(dim, dim_v) > _WIDEST:
        raise UsageError("no kernel has such a head")
    return edited(case, **_dims(dim, dim_v))


def _dims(dim: int, dim_v: int) -> dict[str, int]:
    return {"d_head": dim, "d_head_v": dim_v}


def _heads(heads: int, kv_heads: int) -> dict[str, int]:
    return {"n_heads": heads, "n_heads_kv": kv_heads}


def _dims_near(dim: int, backend: BaseBackend) -> list[int]:
    dims = backend.head_dims or TILES
    return sorted(dims, key=lambda other: max(other / dim, dim / other))[:6]
