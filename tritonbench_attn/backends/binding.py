"""A backend joined to its inputs: the one place where backends are called."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from tritonbench_attn.backends.backend import KEYWORDS, Backend
from tritonbench_attn.backends.selection import keywords_used
from tritonbench_attn.families.softmax.inputs import QKV, Inputs
from tritonbench_attn.families.softmax.masks import general_mask, general_mask_mod
from tritonbench_attn.user_code.loading import load_function


class ContractError(Exception):
    """The backend returned something that is not an attention result."""


class NoBackwardError(ContractError):
    """The backend's output is cut off from autograd."""


class NoLseGradientError(ContractError):
    """The backend's log-sum-exp is cut off from autograd."""


class Binding:
    """Never copies: the backend sees the inputs' own memory and strides, in its layout.

    `differentiate` names the tensors that require grad. `overrides` replace keywords.
    """

    def __init__(
        self,
        backend: Backend,
        inputs: Inputs,
        differentiate: Collection[str] = (),
        **overrides: Any,
    ) -> None:
        self.backend, self.inputs = backend, inputs
        self.tensors = {
            name: (self.relayout(tensor) if name in QKV else tensor)
            .detach()
            .requires_grad_(name in differentiate)
            for name, tensor in inputs.tensors.items()
        }
        if inputs.case.v_from_k:  # so that k gets v's gradient too
            with torch.enable_grad():
                self.tensors["v"] = self.tensors["k"][..., : inputs.case.d_head_v]
        self.qkv = tuple(self.tensors[name] for name in QKV)
        self.leaves = {name: self.tensors[name] for name in differentiate}
        self.grad_out = self.relayout(inputs.grad_out)
        self.keywords = self._keywords(overrides) | overrides
        self.call: Callable[..., Any]  # of q, k and v
        if backend.prepares:
            with backend.context():
                self.call = backend.function(*self.qkv, **self.keywords)
        else:
            self.call = functools.partial(backend.function, **self.keywords)

    def forward(self) -> Any:
        """Whatever the backend returns, in its layout. The caller enters `backend.context`."""
        return self.call(*self.qkv)

    def backward(self, returned: Any, *, retain: bool = False) -> Sequence[Tensor | None]:
        """Gradients of `leaves`, in the backend's layout. Nothing is accumulated."""
        results = _parts(returned)
        if not results[0].requires_grad:
            raise NoBackwardError("its output does not require grad, so there is no backward")
        given = [self.grad_out]
        if self.inputs.grad_lse is not None:
            if not results[1].requires_grad:
                raise NoLseGradientError("its log-sum-exp does not require grad")
            given.append(self.inputs.grad_lse.clone())
        leaves = list(self.leaves.values())
        return torch.autograd.grad(
            results[: len(given)], leaves, given, retain_graph=retain, allow_unused=True
        )

    def run(self, *, backward: bool) -> dict[str, Tensor]:
        with self.backend.context():
            returned = self.forward()
            answer = self.answer(returned)
            return self.answer(returned, self.backward(returned)) if backward else answer

    def answer(self, returned: Any, gradients: Sequence[Tensor | None] = ()) -> dict[str, Tensor]:
        """`out`, `lse`, `dq`, `dk`, ... in the reference's layout. Raises ContractError."""
        parts = _parts(returned)
        out = _checked("the output", parts[0] if parts else None, self.grad_out)
        answer = {"out": self.relayout(out)}
        if self.keywords.get("return_lse"):
            like = self.inputs.grad_out.new_empty(self.inputs.grad_out.shape[:3]).float()
            answer["lse"] = _checked("the log-sum-exp", parts[1] if parts[1:] else None, like)
        for (name, leaf), gradient in zip(self.leaves.items(), gradients, strict=False):
            # Autograd reports an input that the output does not depend on as None.
            gradient = torch.zeros_like(leaf) if gradient is None else gradient
            gradient = _plain(f"d{name}", gradient)
            answer[f"d{name}"] = self.relayout(gradient) if name in QKV else gradient
        return answer

    def relayout(self, tensor: Tensor) -> Tensor:
        """Between [B, H, S, D] and the backend's layout, either way."""
        return tensor.transpose(1, 2) if self.backend.layout == "bshd" else tensor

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
            name: self._value(name) for name in keywords_used(backend, case) if name not in given
        }
        hints = {
            "max_seqlen_q": case.q_lens and case.seq_len,
            "max_seqlen_k": case.packed_kv and case.seq_len_kv,
            "deterministic": case.deterministic,
        }
        return keywords | {n: hint for n, hint in hints.items() if hint and n in backend.features}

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


def _parts(returned: Any) -> list[Any]:
    """By the built-in iterators, so that no code of the backend's runs after the timer."""
    if isinstance(returned, tuple):
        return list(tuple.__iter__(returned))
    return list.copy(returned) if isinstance(returned, list) else [returned]


def _plain(what: str, found: object) -> Tensor:
    """A subclass could put off its work until it is read."""
    if not isinstance(found, Tensor):
        raise ContractError(f"{what} is {type(found).__name__}, not a tensor")
    if type(found) is not Tensor:
        raise ContractError(f"{what} is the subclass {type(found).__name__}, not a plain tensor")
    return Tensor.detach(found)


def _checked(what: str, found: object, like: Tensor) -> Tensor:
    tensor = _plain(what, found)
    for aspect in ("shape", "dtype", "device"):
        if (got := getattr(tensor, aspect)) != (wanted := getattr(like, aspect)):
            raise ContractError(f"{what} has {aspect} {got}, not {wanted}")
    return tensor
