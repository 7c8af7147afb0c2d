"""Checks dropout's rate by statistics, and both passes exactly on the mask that is read back."""

from collections.abc import Iterator

from tritonbench_attn.backends.inputs import same_bits
from tritonbench_attn.families.common.training_calls import checkpointed
from tritonbench_attn.families.softmax.accuracy.dropout_mask import with_its_mask
from tritonbench_attn.families.softmax.attempt import Attempt
from tritonbench_attn.families.softmax.trials.trial import Scope, Trial, shape
from tritonbench_attn.verify.attempt import Evidence, Observation
from tritonbench_attn.verify.finding import Finding


def twice(attempt: Attempt) -> Evidence:
    binding = attempt.bind()
    first, second = (attempt.run(binding) for _ in range(2))
    yield Observation(first, attempt.inputs)
    yield Observation(second, attempt.inputs)
    if same_bits(first["out"], second["out"]):
        yield Finding("dropout", "fail", "two calls dropped the very same weights")


def exactly(attempt: Attempt) -> Evidence:
    return with_its_mask(attempt, attempt.inputs)


def trials(scope: Scope) -> Iterator[Trial]:
    about = ("dropout",)
    plain = shape(128, 128, batch=2, heads=(4, 4), dropout=0.1)
    yield Trial(plain, procedure=twice, about=about, turn=0, shrinks=False)
    masked = shape(100, 150, batch=2, heads=(4, 2), causal=True, dropout=0.4)
    yield Trial(masked, procedure=checkpointed, about=about, turn=1, shrinks=False)
    yield Trial(masked, procedure=exactly, about=about, turn=0)
    yield Trial(shape(40, 600, heads=(4, 2), dropout=0.1), procedure=exactly, about=about, turn=1)
