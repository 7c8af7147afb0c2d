"""Two layers that share their masks, inside both variants of torch.utils.checkpoint."""

from collections.abc import Iterator

from tritonbench_attn.families.common.training_calls import checkpointed
from tritonbench_attn.families.softmax.trials.trial import MANY_FEATURES, Scope, Trial, shape


def trials(scope: Scope) -> Iterator[Trial]:
    # Shapes of their own, so that a mask cached by an earlier probe is not met here.
    cases = [
        shape(28, 68, causal=True),
        shape(28, 68, **MANY_FEATURES | {"kv_lens": (68, 50)}),
        shape(44, 44, heads=(2, 2), window=(9, 4), bias="full"),
    ]
    for turn, case in enumerate(cases):
        yield Trial(case, procedure=checkpointed, turn=turn)
    yield Trial(shape(28, 68, prefix_len=50), procedure=checkpointed, about=("mask",), turn=0)
