"""One case, many times over. Only an answer that differs from the first needs judging again."""

import dataclasses
from collections.abc import Iterator

from tritonbench_attn.families.common.runtime_calls import Repeated
from tritonbench_attn.families.softmax.case import Case
from tritonbench_attn.families.softmax.trials.trial import Scope, Trial, shape
from tritonbench_attn.verify.poison import Poison


def trials(scope: Scope) -> Iterator[Trial]:
    def trial(case: Case, times: int, turn: int) -> Trial:
        if scope.is_full:
            times *= 10
        return Trial(case, procedure=Repeated(times), turn=turn, poison=Poison.OFF, shrinks=False)

    yield trial(shape(40, 136, causal=True), 250, turn=0)
    yield trial(shape(136, 72, heads=(2, 2)), 25, turn=1)
    if scope.claims("deterministic"):
        yield trial(shape(136, 136, causal=True, deterministic=True), 25, turn=0)
    if scope.has_real_gpu:  # enough blocks to fill a large GPU several times
        busy = shape(1024, 1024, batch=4, heads=(16, 4), causal=True)
        yield trial(dataclasses.replace(busy, deterministic=scope.claims("deterministic")), 50, 0)
