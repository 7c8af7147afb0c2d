"""Generated trials, in which any two, and nearly any three, of a kernel's claims meet."""

import dataclasses
from collections.abc import Mapping

from torch import Tensor

from tritonbench_attn.families.common.memory_layouts import (
    Layout,
    plain,
    relaid,
    repeated,
    sliced,
    transposed,
)
from tritonbench_attn.families.softmax.accuracy.dropout_mask import with_its_mask
from tritonbench_attn.families.softmax.attempt import Attempt
from tritonbench_attn.families.softmax.axes import AXES
from tritonbench_attn.families.softmax.axes.features import mask_axes
from tritonbench_attn.families.softmax.axes.handling import Handling
from tritonbench_attn.families.softmax.binding import Binding
from tritonbench_attn.families.softmax.case import Case
from tritonbench_attn.families.softmax.inputs import Inputs, tensor_shapes
from tritonbench_attn.families.softmax.masks import general_mask
from tritonbench_attn.families.softmax.probes.lse import through_the_lse
from tritonbench_attn.families.softmax.trials.recipes import Draft, edges_and_middle
from tritonbench_attn.families.softmax.trials.trial import Scope, Trial
from tritonbench_attn.gate.axis import GRADIENTS
from tritonbench_attn.verify.attempt import Evidence
from tritonbench_attn.verify.exceptions import is_refusal

_SHARED_AXES = {"shared batch": 0, "shared heads": 1}
_LAYOUTS: Mapping[str, Mapping[str, Layout]] = {
    "contiguous": {},
    "transposed": dict.fromkeys(("q", "k", "v", "grad_out", "bias", "mask"), transposed),
    "sliced": dict.fromkeys(("q", "k", "v", "bias", "mask"), sliced) | {"grad_out": plain},
    **dict.fromkeys(_SHARED_AXES, dict.fromkeys(("k", "v", "bias", "mask"), repeated)),
}


@dataclasses.dataclass(frozen=True)
class Values:
    handling: Handling

    def __call__(self, draft: Draft) -> None:
        axis = _SHARED_AXES.get(self.handling.memory)
        for tensor in (draft.k, draft.v, draft.bias):
            if axis is not None and tensor.dim() == 4:
                tensor.copy_(tensor.narrow(axis, 0, 1).clone())
        if draft.case.bias == "full":
            draft.bias = _narrowed(draft.bias, self.handling.bias_axes)
        edges_and_middle(draft)
        if self.handling.lse:
            draft.use_lse()


@dataclasses.dataclass(frozen=True)
class Handled:
    handling: Handling

    def __call__(self, attempt: Attempt) -> Evidence:
        plainest = Handling(self.handling.gradients)
        try:
            yield from _call(attempt, attempt.inputs, self.handling)
        except NotImplementedError as error:
            if not is_refusal(error) or self.handling == plainest:
                raise
            # It may refuse only the way in which the tensors came, and still take the case.
            attempt.lse, tensors = False, dict(attempt.inputs.tensors)
            if "bias" in tensors:
                tensors["bias"] = tensors["bias"].expand(tensor_shapes(attempt.case)["bias"])
            inputs = dataclasses.replace(attempt.inputs, tensors=tensors, grad_lse=None)
            yield from _call(attempt, inputs, plainest)


def _call(attempt: Attempt, inputs: Inputs, handling: Handling) -> Evidence:
    case, layouts = attempt.case, _LAYOUTS[handling.memory]
    handling = dataclasses.replace(handling, gradients=attempt.backward, lse=attempt.lse)
    levels = AXES.setting_of(case, handling)
    attempt.remarks["levels"] = levels

    def bind(inputs: Inputs) -> Binding:
        copy = relaid(inputs, layouts, attempt.backend.layout)
        if "mask" not in attempt.backend.keywords_used(case):
            return attempt.bind(copy)
        mask = _narrowed(general_mask(case, attempt.device), mask_axes(case))
        return attempt.bind(copy, mask=layouts.get("mask", plain)(mask))

    def call(inputs: Inputs) -> Evidence:
        if case.dropout:
            return with_its_mask(attempt, inputs, bind)
        return attempt.observe(bind(inputs), inputs)

    odd = []
    if levels["memory"] != "contiguous":
        odd.append(f"{levels['memory']} tensors")
    if "bias" in inputs.tensors:
        odd.append(f"a bias of shape {list(inputs.tensors['bias'].shape)}")
    attempt.activity = f"with {' and '.join(odd)}" if odd else ""
    yield from through_the_lse(attempt, inputs, call)


def _narrowed(tensor: Tensor, axes: tuple[int, ...]) -> Tensor:
    for axis in axes:
        tensor = tensor.narrow(axis, 0, 1)
    return tensor.contiguous()


def generated_trial(case: Case, handling: Handling, scope: Scope) -> Trial:
    # If the kernel has no gradients to vary, the plan decides whether a backward is attempted.
    varies_gradients = len(scope.generator.space.factors[GRADIENTS]) > 1
    return Trial(
        case,
        Values(handling),
        Handled(handling),
        backward=handling.gradients or not varies_gradients,
        lse=handling.lse,
        handling=handling,
    )
