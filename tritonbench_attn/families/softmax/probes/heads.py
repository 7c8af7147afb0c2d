"""Groups of many sizes over several KV heads, with slopes and sinks of each head's own."""

from collections.abc import Iterator
from typing import Any

from tritonbench_attn.families.softmax.trials.trial import Scope, Trial, shape


def trials(scope: Scope) -> Iterator[Trial]:
    per_head: dict[str, Any] = {"alibi": True, "sinks": True, "dim": 32}
    yield Trial(shape(20, 40, batch=3, heads=(6, 2), causal=True, **per_head))
    yield Trial(shape(20, 40, heads=(12, 2), bias="full", dim=32), turn=0)
    yield Trial(shape(20, 40, heads=(21, 3), dim=32), turn=1)
    yield Trial(shape(9, 16, heads=(10, 2), **per_head), turn=0)
    yield Trial(shape(9, 16, heads=(16, 2), causal=True, dim=32), turn=1)
    yield Trial(shape(1, 40, batch=2, heads=(32, 2), **per_head), turn=0)
    yield Trial(shape(4, 16, heads=(72, 1), causal=True, **per_head), backward=False, turn=1)
    yield Trial(shape(9, 16, heads=(40, 40), **per_head), turn=0)
    lens = tuple(16 - 3 * b % 11 for b in range(35))
    yield Trial(shape(9, 16, heads=(2, 1), causal=True, kv_lens=lens, **per_head), turn=1)
    if scope.is_full and scope.has_real_gpu:  # past the limit of a grid's second axis
        yield Trial(shape(16, 16, batch=1040, heads=(64, 8), dim=32), None, turn=0, shrinks=False)
