"""Both ends of the window, read back for early and late rows, at widths around each tile size."""

from collections.abc import Iterator

from tritonbench_attn.families.softmax.trials.recipes import edges
from tritonbench_attn.families.softmax.trials.trial import Scope, Trial, shape

# queries, keys, causal, window
_WINDOWS = [
    (100, 100, True, (0, 0)),
    (40, 150, False, (0, 5)),
    (100, 100, False, (1, 1)),
    (40, 150, True, (16, -1)),
    (150, 40, False, (31, 33)),
    (100, 100, False, (-1, 0)),
    (100, 100, False, (32, -1)),
    (200, 200, True, (63, 9)),
    (70, 330, False, (127, 0)),
    (70, 600, True, (256, 0)),
    (1, 150, True, (64, 0)),
    (40, 150, False, (148, 38)),  # only the corners are hidden
    (40, 150, False, (1000, 1000)),
]


def _around_tiles() -> Iterator[tuple[int, int, bool, tuple[int, int]]]:
    """Yields sides at a tile's size and one either way, for which kernels have fast paths."""
    for tile in (16, 32, 64, 128, 256):
        length = max(72, tile * 2 + 8)
        yield length, length, True, (tile, 0)
        yield length, length, True, (tile - 1, -1)
        for left, right in ((tile + 1, tile), (tile, tile - 1), (tile - 1, tile + 1)):
            # Still long enough for the window to end inside the sequence on both sides.
            yield min(length, tile + 72), min(length, tile + 72), False, (left, right)


def trials(scope: Scope) -> Iterator[Trial]:
    for turn, (queries, keys, causal, window) in enumerate([*_WINDOWS, *_around_tiles()]):
        heads = (1, 1) if queries * keys > 10_000 else (2, 1)
        case = shape(queries, keys, heads=heads, causal=causal, window=window)
        yield Trial(case, edges, about=("window",), turn=turn)
    yield Trial(shape(window=(20, 7), kv_lens=(150, 67)), edges, about=("window",))
