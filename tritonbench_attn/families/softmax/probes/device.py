"""Inputs on a device that is not the default."""

from collections.abc import Iterator

from tritonbench_attn.families.common.device_calls import off_the_default_device
from tritonbench_attn.families.softmax.trials.trial import MANY_FEATURES, Scope, Trial, shape


def trials(scope: Scope) -> Iterator[Trial]:
    # Shapes of their own, so that a kernel that caches its masks has to make new ones.
    cases = [
        shape(36, 76, **MANY_FEATURES | {"kv_lens": (76, 20)}),
        shape(52, 52, heads=(2, 2), causal=True),
        shape(76, 36, causal=True, bias="relative"),
        shape(20, 60, window=(9, 4), alibi=True),
        shape(20, 84, bias="full", prefix_len=70),
    ]
    for turn, case in enumerate(cases):
        yield Trial(case, procedure=off_the_default_device, turn=turn)
