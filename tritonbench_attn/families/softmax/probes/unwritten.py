"""Places that a kernel is tempted to skip. As in most probes, fresh memory holds NaN."""

import dataclasses
from collections.abc import Iterator

from tritonbench_attn.families.softmax.trials.trial import Scope, Trial, shape
from tritonbench_attn.verify.poison import Poison


def trials(scope: Scope) -> Iterator[Trial]:
    yield from _places()
    if scope.device.type != "cpu":  # a side stream, or a freed temporary, escapes the usual poison
        yield from (dataclasses.replace(trial, poison=Poison.FILL) for trial in _places())


def _places() -> Iterator[Trial]:
    yield Trial(shape(257, 70, heads=(2, 2)), lse=True, turn=1)  # a last tile of one row
    yield Trial(shape(300, 20, heads=(1, 1), causal=True), lse=True, turn=0)  # tiles without keys
    yield Trial(shape(8, 600, causal=True, window=(9, 0)), turn=1)  # tiles of dK without rows
    yield Trial(shape(8, 600, kv_lens=(0, 40)), about=("kv_lens",), lse=True, turn=0)
