"""One softmax backend on one case in one mode."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import torch

from tritonbench_attn.backends.inputs import BaseInputs, Tensors
from tritonbench_attn.families.softmax.accuracy.dropout_mask import with_its_mask
from tritonbench_attn.families.softmax.accuracy.oracle import confined
from tritonbench_attn.families.softmax.backend import Backend
from tritonbench_attn.families.softmax.binding import Binding
from tritonbench_attn.families.softmax.case import Case
from tritonbench_attn.families.softmax.inputs import Inputs, make_inputs
from tritonbench_attn.verify.attempt import BaseAttempt, Evidence


@dataclass
class Attempt(BaseAttempt):
    backend: Backend
    case: Case
    draw: Callable[[Case, torch.device, int], Inputs] = make_inputs
    lse: bool = False  # each call asks for the log-sum-exp too

    @cached_property
    def inputs(self) -> Inputs:
        return confined(self.draw(self.case, self.device, self.seed))

    def copy(self) -> Inputs:
        return self.inputs.clone(self.backend.layout)

    def bind(
        self,
        inputs: BaseInputs | None = None,
        differentiate: Collection[str] | None = None,
        **keywords: Any,
    ) -> Binding:
        if self.lse:
            keywords["return_lse"] = True
        return cast(Binding, super().bind(inputs, differentiate, **keywords))

    def check_randomness(self, buffers: Any, observe: Callable[[Tensors], Evidence]) -> Evidence:
        yield from observe(self.run(self.bind(buffers, dropout_p=0.0)))
        yield from with_its_mask(self, self.inputs)
