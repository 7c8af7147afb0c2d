"""Work that is not queued on the current stream runs too early, and escapes a CUDA graph."""

from collections.abc import Iterator

from tritonbench_attn.families.common.runtime_calls import behind_a_slow_producer, replayed
from tritonbench_attn.families.softmax.trials.trial import Scope, Trial, shape
from tritonbench_attn.verify.poison import Poison


def trials(scope: Scope) -> Iterator[Trial]:
    case = shape(batch=2, causal=True)
    yield Trial(case, procedure=behind_a_slow_producer, turn=0, poison=Poison.OFF, shrinks=False)
    yield Trial(case, procedure=replayed, backward=False, turn=0, poison=Poison.OFF, shrinks=False)
