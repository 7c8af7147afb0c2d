"""Generated trials, in which any two, and nearly any three, claims and regimes of values meet."""

import dataclasses

from tritonbench_attn.families.common.memory_layouts import relaid, sliced, transposed
from tritonbench_attn.families.linear.axes import AXES
from tritonbench_attn.families.linear.binding import NoStateError
from tritonbench_attn.families.linear.case import LinearCase
from tritonbench_attn.families.linear.inputs import LinearInputs
from tritonbench_attn.families.linear.trial import Attempt, Scope, Trial
from tritonbench_attn.families.linear.values import Values
from tritonbench_attn.gate.axis import GRADIENTS
from tritonbench_attn.verify.attempt import Evidence
from tritonbench_attn.verify.exceptions import is_refusal

_LAYOUTS = {"transposed": transposed, "sliced": sliced}


def generated_trial(case: LinearCase, values: Values, scope: Scope) -> Trial:
    # If the kernel has no gradients to vary, the plan decides whether a backward is attempted.
    varies_gradients = len(scope.generator.space.factors[GRADIENTS]) > 1
    backward = values.gradients or not varies_gradients
    return Trial(case, values, procedure=as_handled, backward=backward, handling=values)


def as_handled(attempt: Attempt) -> Evidence:
    """Calls the kernel as `attempt.values` say, or more plainly if it does not take that."""
    values = dataclasses.replace(attempt.values, gradients=attempt.backward)
    plainer = dataclasses.replace(values, has_state_gradient=False)
    try:
        yield from _call(attempt, attempt.inputs, values)
    except NoStateError:  # which is its right, if it was given no initial state
        yield from _call(attempt, attempt.inputs.without_grad_state(), plainer)
    except NotImplementedError as error:
        plainest = dataclasses.replace(plainer, memory="contiguous")
        if not is_refusal(error) or values == plainest:
            raise
        yield from _call(attempt, attempt.inputs.without_grad_state(), plainest)


def _call(attempt: Attempt, inputs: LinearInputs, values: Values) -> Evidence:
    attempt.remarks["levels"] = AXES.setting_of(attempt.case, values)
    layouts, odd = {}, []
    if values.memory in _LAYOUTS:
        layouts = dict.fromkeys((*inputs.drawn, "grad_out"), _LAYOUTS[values.memory])
        odd.append(f"{values.memory} tensors")
    if attempt.backward and "grad_state" in inputs.tensors:
        odd.append("a gradient for the final state")
    attempt.activity = f"with {' and '.join(odd)}" if odd else ""
    yield from attempt.observe(
        attempt.bind(relaid(inputs, layouts, attempt.backend.layout)), inputs
    )
