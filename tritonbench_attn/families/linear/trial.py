"""A linear trial, the attempt that it makes, and the small cases that the probes start from."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from tritonbench_attn.families.linear.backend import LinearBackend
from tritonbench_attn.families.linear.case import LinearCase
from tritonbench_attn.families.linear.inputs import LinearInputs, make_inputs
from tritonbench_attn.families.linear.values import Values
from tritonbench_attn.gate.trial import BaseScope, BaseTrial, kind_of
from tritonbench_attn.launches.launch_log import LaunchLog
from tritonbench_attn.problem import Mode
from tritonbench_attn.verify.attempt import BaseAttempt, Evidence, call_once

Scope = BaseScope[LinearBackend]
Recipe = Callable[[LinearInputs], None]  # changes values in place, after they have been drawn


@dataclass
class Attempt(BaseAttempt):
    backend: LinearBackend
    case: LinearCase
    values: Values = field(default_factory=Values)
    recipe: Recipe | None = None

    @cached_property
    def inputs(self) -> LinearInputs:
        inputs = make_inputs(self.case, self.device, self.seed, self.values)
        if self.recipe:
            self.recipe(inputs)
        return inputs


@dataclass(frozen=True)
class Trial(BaseTrial):
    """A case, with the regime and the recipe of its values, and a way to call the kernel."""

    case: LinearCase
    values: Values = field(default_factory=Values)
    recipe: Recipe | None = None
    procedure: Callable[[Attempt], Evidence] = call_once

    @property
    def method(self) -> Hashable:
        return self.values, kind_of(self.recipe), kind_of(self.procedure)

    def start(
        self,
        backend: LinearBackend,
        case: LinearCase,
        mode: Mode,
        device: torch.device,
        seed: int,
        launches: LaunchLog,
    ) -> tuple[Attempt, Evidence]:
        attempt = Attempt(
            backend, case, mode, device, seed, launches, values=self.values, recipe=self.recipe
        )
        return attempt, self.procedure(attempt)


def shape(variant: str, *lens: int, **fields: Any) -> LinearCase:
    """Makes a small case. With several lengths it is packed.

    Besides a case's fields it takes `heads`, as (heads of v, heads of k), and `dims`.
    """
    heads, dims = fields.pop("heads", (2, 2)), fields.pop("dims", (32, 32))
    if len(lens) > 1:
        fields |= {"batch": len(lens), "q_lens": lens}
    batch = fields.pop("batch", 1)
    return LinearCase(variant, batch, heads[0], heads[1], max(lens), dims[0], dims[1], **fields)
