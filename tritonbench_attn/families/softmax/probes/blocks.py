"""Block masks with enough blocks for their table to be misread, in both passes."""

from collections.abc import Iterator
from typing import Any

from tritonbench_attn.families.softmax.probes.state import new_values_in_the_same_buffers
from tritonbench_attn.families.softmax.trials.trial import Scope, Trial, shape


def trials(scope: Scope) -> Iterator[Trial]:
    if not scope.claims("block_mask"):
        return

    def trial(size: int, rows: float, columns: float, turn: int, **fields: Any) -> Trial:
        """Makes a trial with so many blocks of queries and of keys."""
        case = shape(round(rows * size), round(columns * size), block_size=size, **fields)
        return Trial(case, about=("block_size",), turn=turn, lse=True)

    for turn, size in enumerate((16, 64, 128)):
        yield trial(size, 4, 4, turn, batch=2, heads=(4, 2))  # square, so it can be transposed
        yield trial(size, 2.3, 5.1, turn + 1, batch=2, causal=True, block_density=0.6)
        yield trial(size, 5.1, 2.3, turn, heads=(2, 2))
        yield trial(size, 3.5, 3.5, turn + 1, causal=True, block_density=1.0)
    # A table may be packed into bits or bytes, or be read a row at a time.
    yield trial(16, 2, 300, 0, heads=(1, 1), block_density=0.9)
    yield trial(16, 70, 70, 1, heads=(1, 1), block_density=0.05, causal=True)
    yield trial(64, 1 / 64, 40, 0, batch=3, heads=(4, 2), block_density=0.2)
    again = shape(250, 250, block_size=64)
    yield Trial(again, procedure=new_values_in_the_same_buffers, about=("block_size",), turn=0)
