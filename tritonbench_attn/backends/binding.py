"""A backend joined to its inputs: the one place where backends are called."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from tritonbench_attn.backends.backend import BaseBackend
from tritonbench_attn.backends.inputs import QKV, BaseInputs, Tensors
from tritonbench_attn.tracing.recorder import follow_backward


class ContractError(Exception):
    """The backend returned something that is not an attention result."""


class NoBackwardError(ContractError):
    """The backend's output is cut off from autograd."""


class BaseBinding(ABC):
    """Calls a backend on the inputs' own memory and strides, in its layout, without a copy.

    `differentiate` names the tensors that require grad. `overrides` replace keywords.
    """

    def __init__(
        self,
        backend: BaseBackend,
        inputs: BaseInputs,
        differentiate: Collection[str] = (),
        **overrides: Any,
    ) -> None:
        self.backend, self.inputs = backend, inputs
        self.tensors = {
            name: (self.relayout(tensor) if name in inputs.by_token else tensor)
            .detach()
            .requires_grad_(name in differentiate)
            for name, tensor in inputs.tensors.items()
        }
        self.tensors |= self._views()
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

    def reset(self) -> None:  # noqa: B027
        """Restores whatever a call updates in place. It comes before each call, untimed."""

    def forward(self) -> Any:
        """Returns what the backend does, in its layout. The caller enters `backend.context`."""
        return self.call(*self.qkv)

    def backward(self, returned: Any, *, retain: bool = False) -> Sequence[Tensor | None]:
        """Returns the gradients of `leaves`, in the backend's layout, and accumulates nothing."""
        results = _parts(returned)
        if not results[0].requires_grad:
            raise NoBackwardError("its output does not require grad, so there is no backward")
        given = [self.grad_out, *self._further_gradients(results[1:])]
        leaves = list(self.leaves.values())
        follow_backward(results[0])
        return torch.autograd.grad(
            results[: len(given)], leaves, given, retain_graph=retain, allow_unused=True
        )

    def run(self, *, backward: bool) -> dict[str, Tensor]:
        self.reset()
        with self.backend.context():
            returned = self.forward()
            answer = self.answer(returned)
            return self.answer(returned, self.backward(returned)) if backward else answer

    def answer(self, returned: Any, gradients: Sequence[Tensor | None] = ()) -> dict[str, Tensor]:
        """Names the results and gradients (`out`, `dq`, ...), in the reference's layout.

        Raises ContractError if they are not what the calling convention asks for.
        """
        parts = _parts(returned)
        out = checked_tensor("the output", parts[0] if parts else None, self.grad_out)
        answer = {"out": self.relayout(out), **self._further_results(parts[1:])}
        for (name, leaf), gradient in zip(self.leaves.items(), gradients, strict=False):
            # Autograd reports an input that the output does not depend on as None.
            gradient = torch.zeros_like(leaf) if gradient is None else gradient
            gradient = _plain(f"d{name}", gradient)
            is_by_token = name in self.inputs.by_token
            answer[f"d{name}"] = self.relayout(gradient) if is_by_token else gradient
        return answer

    def relayout(self, tensor: Tensor) -> Tensor:
        """Converts between [B, H, S, D] and the backend's layout, in either direction."""
        return tensor.transpose(1, 2) if self.backend.layout == "bshd" else tensor

    def changed_inputs(self, pristine: BaseInputs) -> list[str]:
        """Returns the names of the inputs that no longer hold the values of `pristine`."""
        return self.inputs.differing(pristine)

    @abstractmethod
    def _keywords(self, given: Collection[str]) -> dict[str, Any]:
        """Returns the keywords that express the case, without those that are `given` already."""

    def _views(self) -> Tensors:
        """Returns the tensors that must be views of others."""
        return {}

    @abstractmethod
    def _further_results(self, results: Sequence[Any]) -> Tensors:
        """Names and checks what the backend returned after its output."""

    @abstractmethod
    def _further_gradients(self, results: Sequence[Any]) -> list[Tensor]:
        """Returns the loss's gradient for each of those results that it depends on."""


def _parts(returned: Any) -> list[Any]:
    """Lists what was returned by the built-in iterators, so no backend code runs untimed."""
    if isinstance(returned, tuple):
        return list(tuple.__iter__(returned))
    return list.copy(returned) if isinstance(returned, list) else [returned]


def _plain(what: str, found: object) -> Tensor:
    """Requires a plain tensor, as a subclass could put off its work until it is read."""
    if not isinstance(found, Tensor):
        raise ContractError(f"{what} is {type(found).__name__}, not a tensor")
    if type(found) is not Tensor:
        raise ContractError(f"{what} is the subclass {type(found).__name__}, not a plain tensor")
    return Tensor.detach(found)


def checked_tensor(what: str, found: object, like: Tensor) -> Tensor:
    tensor = _plain(what, found)
    for aspect in ("shape", "dtype", "device"):
        if (got := getattr(tensor, aspect)) != (wanted := getattr(like, aspect)):
            raise ContractError(f"{what} has {aspect} {got}, not {wanted}")
    return tensor
