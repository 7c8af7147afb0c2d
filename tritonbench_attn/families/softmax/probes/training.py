"""Every feature with and without gradients, and each input alone requiring one."""

from collections.abc import Iterator
from typing import Any

from tritonbench_attn.families.common.training_calls import each_input_alone, in_every_grad_mode
from tritonbench_attn.families.softmax.trials.flex_functions import source
from tritonbench_attn.families.softmax.trials.trial import MANY_FEATURES, Scope, Trial, shape


def trials(scope: Scope) -> Iterator[Trial]:
    def trial(**fields: Any) -> Trial:
        case = shape(24, 72, **fields)
        return Trial(case, procedure=in_every_grad_mode, about=tuple(fields), turn=len(fields))

    yield trial()
    everything = MANY_FEATURES | {"kv_lens": (72, 50)}
    for feature, value in (everything | {"bias": "full", "score_mod": source("bend")}).items():
        yield trial(**{feature: value})
    yield Trial(shape(24, 72, **everything), procedure=in_every_grad_mode, turn=0)
    with_bias = shape(24, 72, causal=True, sinks=True, bias="full")
    yield Trial(with_bias, procedure=each_input_alone, turn=0)
