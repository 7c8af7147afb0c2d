"""Every feature with and without gradients, and each input alone requiring one."""

from collections.abc import Iterator
from typing import Any

import torch

from tritonbench_attn.families.softmax.attempt import Attempt
from tritonbench_attn.families.softmax.trials.flex_functions import source
from tritonbench_attn.families.softmax.trials.trial import MANY_FEATURES, Scope, Trial, shape
from tritonbench_attn.verify.attempt import Evidence, NotApplicable, Observation

_WITHOUT_GRAD = {"torch.no_grad": torch.no_grad, "torch.inference_mode": torch.inference_mode}


def in_every_grad_mode(attempt: Attempt) -> Evidence:
    attempt.activity = "with no input requiring grad"
    yield from attempt.observe(attempt.bind(differentiate=()))
    if attempt.learnable:
        attempt.activity = "with gradients, though it works without"
        yield from attempt.observe(attempt.bind())
    for name, mode in _WITHOUT_GRAD.items():
        attempt.activity = f"under {name}"
        inputs = attempt.copy()
        with mode():
            answer = attempt.bind(inputs, differentiate=()).run(backward=False)
        yield Observation(answer, attempt.inputs)


def each_input_alone(attempt: Attempt) -> Evidence:
    if not attempt.backward:
        raise NotApplicable("it needs a backward")
    for name in attempt.inputs.learnable:
        attempt.activity = f"with only {name} requiring grad"
        yield from attempt.observe(attempt.bind(differentiate=[name]))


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
