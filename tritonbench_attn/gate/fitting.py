"""Moves a trial's case to the nearest one that a kernel takes.

A case is a choice along each of several axes. Starting from the plainest case that the kernel
takes, each axis is moved as close to the wanted case as the kernel allows. The result depends
on that case and the kernel alone, so a rerun of one trial meets the same case.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from tritonbench_attn.backends.backend import KV_DESCALES, Backend
from tritonbench_attn.errors import UsageError
from tritonbench_attn.families.softmax.case import FEATURES, KV_DTYPES, Case
from tritonbench_attn.families.softmax.trials import edits
from tritonbench_attn.families.softmax.trials.edits import OFF, STORAGES, round_up

Choices = dict[str, Any]  # by axis
Refusal = Callable[[Case], str | None]  # why the kernel does not take a case

_TILES = (16, 32, 64, 128, 256)
_PAGE_SIZES = (16, 64, 256, 128)
LATENT_DIMS = (576, 512)  # DeepSeek's, and all that some latent kernels take
# How to switch on a feature that a kernel `needs`.
_NEEDED: dict[str, tuple[str, dict[str, Any]]] = {
    **{f.keyword or name: (name, {name: f.example}) for name, f in FEATURES.items() if f.example},
    "relative_bias": ("bias", {"bias": "relative"}),
    "mask": ("mask", OFF["mask"] | {"prefix_len": 9}),
    "mask_mod": ("mask", OFF["mask"] | {"prefix_len": 9}),
}


@dataclasses.dataclass(frozen=True)
class Fit:
    case: Case | None  # None: the kernel takes nothing like the wanted case
    reasons: tuple[str, ...] = ()  # why it is not the wanted case


class Fitter:
    def __init__(self, backend: Backend, refusal: Refusal) -> None:
        self._backend = backend
        self._refusal = functools.cache(refusal)
        self._specialities = _specialities(backend)
        self._plainest = functools.cache(self._find_plainest)

    def fits(self, wanted: Case, about: tuple[str, ...]) -> Iterator[Fit]:
        """Two tries. The first asks about each axis alone, which is quick as the answers repeat
        from trial to trial. The second also finds limits that join several axes.
        """
        yield self.fit(wanted, about, jointly=False)
        yield self.fit(wanted, about, jointly=True)

    def fit(self, wanted: Case, about: tuple[str, ...], *, jointly: bool) -> Fit:
        if (plainest := self._plainest(wanted.dtype)) is None:
            return Fit(None, (self._refusal(wanted) or "",))
        options = _options(wanted, about, self._dims_near(wanted.d_head))
        chosen, reasons = dict(plainest), {}
        # Twice, as one axis can open another: a window may be taken only with causal.
        for axis in [*options] * (2 if jointly else 1):
            for option in options[axis]:
                case = _build(wanted, (chosen if jointly else plainest) | {axis: option})
                reason = self._refusal(case) if case else ""
                if option is options[axis][0]:
                    reasons[axis] = reason
                if reason is None:
                    chosen[axis] = option
                    break
        case = _build(wanted, chosen)
        if case and not all(edits.uses(case, feature) for feature in about):
            case = None
        return Fit(case, tuple(dict.fromkeys(filter(None, reasons.values()))))

    def _find_plainest(self, dtype: str) -> Choices | None:
        blank, multiple = Case(1, 1, 1, 1, 1, 1, 1, dtype=dtype), self._backend.seq_multiple
        needed = _needed(self._backend, dtype)
        lengths = [(64, 64), (128, 128), (256, 256), (1, 256), (16, 16), (512, 512)]
        axes: dict[str, list[Any]] = {
            "batch": [1],
            "ragged": [_full],
            "heads": [(1, 1), (4, 4), (8, 1)],
            "storage": _storages("dense", None),
            "causal": [needed["causal"], {"causal": True}],
            "lengths": [(round_up(q, multiple), round_up(k, multiple)) for q, k in lengths],
            "dims": [*((dim, dim) for dim in self._dims_near(64)), LATENT_DIMS],
        }
        for *values, own in itertools.product(*axes.values(), self._specialities):
            choices = needed | dict(zip(axes, values, strict=True)) | own
            if choices["dims"] == LATENT_DIMS and choices["v_from_k"] == OFF["v_from_k"]:
                continue
            if (case := _build(blank, choices)) and self._refusal(case) is None:
                self._specialities = [own]  # or a dtype that it refuses would cost a search of each
                return choices
        return None

    def _dims_near(self, dim: int) -> list[int]:
        dims = self._backend.head_dims or _TILES
        return sorted(dims, key=lambda other: max(other / dim, dim / other))[:6]


def _needed(backend: Backend, dtype: str) -> Choices:
    """What it declares that it needs. In fp8, descales come without a quantised cache."""
    needed = OFF | dict(_NEEDED[name] for name in backend.needs if name in _NEEDED)
    has_cache = {*backend.needs} & {*KV_DESCALES} and dtype != "fp8"
    return needed | {"kv_dtype": _cache(backend) if has_cache else OFF["kv_dtype"]}


def _specialities(backend: Backend) -> list[Choices]:
    """A serving kernel may take nothing without its own feature, and say so only by refusing."""
    own = dict(_NEEDED[name] for name in ("key_indices", "tree_mask") if name in backend.features)
    own |= {"kv_dtype": _cache(backend)} if backend.claimed_kv_dtypes else {}
    each = [{}, *({name: on} for name, on in own.items())]
    return [*each, *(one | {"v_from_k": {"v_from_k": True}} for one in each)]


def _cache(backend: Backend) -> dict[str, Any]:
    return {"kv_dtype": next(iter(backend.claimed_kv_dtypes), None)}


def _options(wanted: Case, about: tuple[str, ...], dims: list[int]) -> dict[str, list[Any]]:
    """For each axis, the wanted case's own choice and then ever plainer ones. Earlier axes win."""
    features = {
        name: [{field: getattr(wanted, field) for field in off}, *_variants(wanted, name)]
        for name, off in OFF.items()
    }
    group, kv_heads = wanted.group_size, wanted.n_heads_kv
    even = 1 << (group - 1).bit_length()
    return {
        **{name: features[name] for name in about if name in features},
        "storage": _storages(edits.storage_of(wanted), wanted.page_size),
        "batch": [wanted.batch, min(wanted.batch, 4), min(wanted.batch, 2)],
        "lengths": list(dict.fromkeys(_lengths(wanted))),
        "ragged": _RAGGED,
        "dims": [(wanted.d_head, wanted.d_head_v), *((dim, dim) for dim in (wanted.d_head, *dims))],
        "heads": [
            (wanted.n_heads, kv_heads),
            (even * kv_heads, kv_heads),
            (2 * kv_heads, kv_heads),
            (wanted.n_heads, wanted.n_heads),
            (2, 2),
        ],
        **features,
    }


def _variants(wanted: Case, feature: str) -> list[dict[str, Any]]:
    if feature == "window" and wanted.window:
        left = wanted.window[0] if wanted.window[0] >= 0 else wanted.window[1]
        left_only: list[dict[str, Any]] = [{"window": (left, right)} for right in (0, -1)]
        return [*left_only, *(window | {"causal": True} for window in left_only)]
    if feature == "kv_dtype" and wanted.kv_dtype:
        return [{"kv_dtype": dtype} for dtype in KV_DTYPES]
    if feature == "top_k" and wanted.top_k:
        return [{"top_k": round_up(wanted.top_k, tile)} for tile in _TILES]
    if feature == "bias" and wanted.bias:
        return [{"bias": kind} for kind in ("full", "head", "relative")]
    return []


def _storages(own: str, page_size: int | None) -> list[tuple[str, int | None]]:
    return [
        (storage, size)
        for storage in dict.fromkeys((own, *STORAGES))
        for size in (
            dict.fromkeys((page_size or 16, *_PAGE_SIZES)) if "paged" in storage else [None]
        )
    ]


def _lengths(wanted: Case) -> Iterator[tuple[int, int]]:
    """Fewer or equal queries, in whole tiles, and shorter."""
    queries, keys, heads = wanted.seq_len, wanted.seq_len_kv, wanted.batch * wanted.n_heads
    one_side = [pair for tile in _TILES for pair in ((1, tile), (tile, 1))]
    multiples = [(1, 1), *one_side, *((tile, tile) for tile in _TILES)]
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


def _ragged(change: Callable[[Case, int, int], tuple[int, int]]) -> Callable[[Case], Case]:
    return lambda case: edits.with_lengths(case, [change(case, *pair) for pair in case.lengths])


def _in_tiles(tile: int) -> Callable[[Case], Case]:
    return _ragged(
        lambda case, q, k: (
            min(round_up(q, tile), case.seq_len),
            min(round_up(k, tile), case.seq_len_kv),
        )
    )


_full = _ragged(lambda case, q, k: (case.seq_len, case.seq_len_kv))
_RAGGED = [
    lambda case: case,
    _ragged(lambda case, q, k: (max(q, 1), max(k, 1))),
    _ragged(lambda case, q, k: (q, min(max(q, k, 1), case.seq_len_kv))),
    _ragged(lambda case, q, k: (k, k)),
    *map(_in_tiles, _TILES),
    _full,
]


def _build(wanted: Case, choices: Choices) -> Case | None:
    """None if there is no such case."""
    (heads, kv_heads), (dim, dim_v) = choices["heads"], choices["dims"]
    features = {field: value for name in OFF for field, value in choices[name].items()}
    plain = {field: value for off in OFF.values() for field, value in off.items()}
    try:
        case = dataclasses.replace(wanted, **plain)
        case = edits.with_lengths(case, case.lengths[: choices["batch"]])
        case = edits.stored_as(case, *choices["storage"])
        ragged: Callable[[Case], Case] = choices["ragged"]
        case = ragged(edits.resized(case, *choices["lengths"]))
        if features["doc_lens"]:
            features["doc_lens"] = edits.resized(wanted, *choices["lengths"]).doc_lens
        tree = features.pop("tree")
        case = dataclasses.replace(
            case, n_heads=heads, n_heads_kv=kv_heads, d_head=dim, d_head_v=dim_v, **features
        )
        return edits.with_tree(case, tree) if tree else case
    except UsageError:
        return None
