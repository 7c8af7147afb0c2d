"""The kernel as part of a compiled model. Graph breaks are allowed; wrong answers are not."""

from collections.abc import Iterator

from tritonbench_attn.families.common.runtime_calls import compiled
from tritonbench_attn.families.softmax.trials.trial import MANY_FEATURES, Scope, Trial, shape
from tritonbench_attn.verify.poison import Poison


def trials(scope: Scope) -> Iterator[Trial]:
    for case in (
        shape(24, 40, causal=True),
        shape(24, 40, **MANY_FEATURES | {"kv_lens": (40, 17)}),
    ):
        yield Trial(
            case,
            procedure=compiled,
            dtypes=("bf16",),
            poison=Poison.OFF,
            shrinks=False,
            is_traced=False,
        )
