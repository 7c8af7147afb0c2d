"""The log-sum-exp and its gradient, on which ring attention and every merge depend."""

import dataclasses
from collections.abc import Callable, Iterator

from tritonbench_attn.families.softmax.attempt import Attempt
from tritonbench_attn.families.softmax.binding import NoLseGradientError
from tritonbench_attn.families.softmax.inputs import Inputs
from tritonbench_attn.families.softmax.trials.recipes import Draft, typical
from tritonbench_attn.families.softmax.trials.trial import MANY_FEATURES, Scope, Trial, shape
from tritonbench_attn.verify.attempt import Evidence, NotApplicable, join_activities


def through_the_lse(
    attempt: Attempt, inputs: Inputs, call: Callable[[Inputs], Evidence]
) -> Evidence:
    """Makes the call with a loss that uses the log-sum-exp too, where that is possible."""
    activity = attempt.activity
    if inputs.grad_lse is not None and attempt.backward and attempt.lse:
        attempt.activity = join_activities(activity, "with a loss that uses the log-sum-exp")
        try:
            yield from call(inputs)
            return
        except NoLseGradientError:
            attempt.remarks["unchecked"] = (
                "a gradient through its log-sum-exp, which is not differentiable"
            )
    attempt.activity = activity
    yield from call(dataclasses.replace(inputs, grad_lse=None))


def with_lse(attempt: Attempt) -> Evidence:
    if not attempt.lse:
        raise NotApplicable("does not claim return_lse")

    def call(inputs: Inputs) -> Evidence:
        return attempt.observe(attempt.bind(inputs.clone(attempt.backend.layout)), inputs)

    yield from through_the_lse(attempt, attempt.inputs, call)


def in_the_loss(draft: Draft) -> None:
    typical(draft)
    draft.use_lse()


def trials(scope: Scope) -> Iterator[Trial]:
    yield Trial(shape(batch=2, heads=(4, 2)), procedure=with_lse, lse=True)
    yield Trial(shape(**MANY_FEATURES), procedure=with_lse, lse=True)
    yield Trial(shape(1, 1100, heads=(4, 1)), procedure=with_lse, lse=True, turn=0)
    yield Trial(shape(batch=2, causal=True, sinks=True), in_the_loss, with_lse, lse=True, turn=1)
