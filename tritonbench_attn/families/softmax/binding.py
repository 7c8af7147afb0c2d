"""Calls a softmax backend: its keywords, its mask and its log-sum-exp."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from tritonbench_attn.backends.binding import BaseBinding, ContractError, checked_tensor
from tritonbench_attn.backends.inputs import Tensors, same_bits
from tritonbench_attn.families.softmax.backend import KEYWORDS, Backend
from tritonbench_attn.families.softmax.inputs import Inputs
from tritonbench_attn.families.softmax.masks import general_mask, general_mask_mod
from tritonbench_attn.user_code.loading import load_function


class NoLseGradientError(ContractError):
    """The backend's log-sum-exp is cut off from autograd."""


class Binding(BaseBinding):
    backend: Backend
    inputs: Inputs

    def changed_inputs(self, pristine: Any) -> list[str]:
        changed = super().changed_inputs(pristine)
        mask = self.keywords.get("mask")
        if mask is not None:
            whole = general_mask(pristine.case, pristine.device)
            if not same_bits(*torch.broadcast_tensors(mask, whole)):
                changed.append("mask")
        return changed

    def _views(self) -> Tensors:
        case = self.inputs.case
        if not case.v_from_k:
            return {}
        with torch.enable_grad():  # so that k gets v's gradient too
            return {"v": self.tensors["k"][..., : case.d_head_v]}

    def _further_results(self, results: Sequence[Any]) -> Tensors:
        if not self.keywords.get("return_lse"):
            return {}
        like = self.inputs.grad_out.new_empty(self.inputs.grad_out.shape[:3]).float()
        return {"lse": checked_tensor("the log-sum-exp", results[0] if results else None, like)}

    def _further_gradients(self, results: Sequence[Any]) -> list[Tensor]:
        if self.inputs.grad_lse is None:
            return []
        if not results[0].requires_grad:
            raise NoLseGradientError("its log-sum-exp does not require grad")
        return [self.inputs.grad_lse.clone()]

    def _keywords(self, given: Collection[str]) -> dict[str, Any]:
        backend, case = self.backend, self.inputs.case
        keywords = {name: KEYWORDS[name] for name in backend.required_keywords}
        # A function whose default is causal=True must still be told when a case is not.
        keywords |= {
            name: KEYWORDS[name]
            for name in ("causal", "dropout_p")
            if backend.defaults.get(name, False)
        }
        keywords |= {
            name: self._value(name) for name in backend.keywords_used(case) if name not in given
        }
        hints = {
            "max_seqlen_q": case.q_lens and case.seq_len,
            "max_seqlen_k": case.packed_kv and case.seq_len_kv,
            "deterministic": case.deterministic,
        }
        return keywords | {n: hint for n, hint in hints.items() if hint and n in backend.keywords}

    def _value(self, keyword: str) -> Any:
        case, device = self.inputs.case, self.inputs.device
        if keyword in self.tensors:
            return self.tensors[keyword]
        if keyword == "mask":
            return general_mask(case, device)
        if keyword == "mask_mod":
            return general_mask_mod(case, device)
        if keyword == "score_mod" and case.score_mod:
            return load_function(case.score_mod.location)
        return case.dropout if keyword == "dropout_p" else getattr(case, keyword)
