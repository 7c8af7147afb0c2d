"""Calls a linear backend: its gates, its final state, and a pool that it updates in place."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from tritonbench_attn.backends.binding import BaseBinding, ContractError, checked_tensor
from tritonbench_attn.backends.inputs import Tensors
from tritonbench_attn.families.linear.backend import LinearBackend, keywords_used
from tritonbench_attn.families.linear.inputs import LinearInputs


class NoStateError(ContractError):
    """The loss depends on the final state, and the backend returned none."""


class LinearBinding(BaseBinding):
    """The backend gets a copy of a pool, so that the inputs keep the states from before a call."""

    backend: LinearBackend
    inputs: LinearInputs

    def reset(self) -> None:
        if self.inputs.case.pool_size:
            self.keywords["initial_state"].data.copy_(self.tensors["initial_state"])

    def _keywords(self, given: Collection[str]) -> dict[str, Any]:
        case = self.inputs.case
        keywords: dict[str, Any] = dict.fromkeys(self.backend.required_keywords)
        for name in keywords_used(case):
            keywords[name] = case.scale if name == "scale" else self.tensors[name]
        if case.pool_size and "initial_state" not in given:
            pool = self.tensors["initial_state"]
            keywords["initial_state"] = pool.new_empty_strided(pool.shape, pool.stride()).copy_(
                pool
            )
        if case.deterministic and "deterministic" in self.backend.keywords:
            keywords["deterministic"] = True
        return keywords

    def _further_results(self, results: Sequence[Any]) -> Tensors:
        case = self.inputs.case
        if case.pool_size:
            return {"pool": self.keywords["initial_state"].detach()}
        state = results[0] if results else None
        if state is None and case.initial_state:
            raise ContractError("it was given initial_state, and returned no final state")
        if state is None:
            return {}
        shape = (case.batch, case.n_heads, case.d_head, case.d_head_v)
        like = self.inputs.grad_out.new_empty((), dtype=torch.float32).expand(shape)
        return {"state": checked_tensor("the final state", state, like)}

    def _further_gradients(self, results: Sequence[Any]) -> list[Tensor]:
        if "grad_state" not in self.tensors:
            return []
        if not self._further_results(results):
            raise NoStateError("it returned no final state")
        if not results[0].requires_grad:
            raise ContractError("its final state does not require grad, so its gradient is lost")
        return [self.tensors["grad_state"]]
