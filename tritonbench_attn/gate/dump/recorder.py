"""Records the calls that a user's own function gets, in a form that a script can repeat."""

import collections
import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from tritonbench_attn.backends.backend import BaseBackend

_MOST_CALLS = 4  # the earlier ones matter to a kernel that keeps state
_MOST_ELEMENTS = 2**30  # of a tensor that is worth storing


class NotCalled(Exception):
    """Ends an attempt, as the kernel would crash or hang, or its tensors are too large to store."""


@dataclass(frozen=True)
class Snapshot:
    """A tensor as the function was given it."""

    values: Tensor
    stride: tuple[int, ...]
    offset: int
    address: int  # of its storage
    requires_grad: bool
    is_leaf: bool

    @classmethod
    def of(cls, tensor: Tensor) -> "Snapshot":
        values = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        offset, address = int(tensor.storage_offset()), tensor.untyped_storage().data_ptr()
        return cls(values, tensor.stride(), offset, address, tensor.requires_grad, tensor.is_leaf)


@dataclass
class Call:
    """One call. Each tensor among its arguments is a Snapshot."""

    args: list[Any]
    keywords: dict[str, Any]
    is_grad_enabled: bool
    gradients: dict[int, Snapshot] = field(default_factory=dict)  # that each of its results got


class Recorder:
    """`backend` is the given one, with its latest calls kept in `calls`."""

    def __init__(self, backend: BaseBackend, *, makes_calls: bool) -> None:
        self.calls: collections.deque[Call] = collections.deque(maxlen=_MOST_CALLS)
        self._makes_calls = makes_calls
        function: Any = backend.function
        is_adapter = hasattr(function, "convention")  # which calls `native` in another signature
        self.function = function.native if is_adapter else function
        self.prepares = backend.prepares and not is_adapter
        recorded: Any = self._recorded_preparing() if self.prepares else self._recorded()
        if is_adapter:
            adapter = copy.copy(function)
            adapter.native = recorded
            recorded = adapter
        self.backend = dataclasses.replace(backend, function=recorded)

    def _recorded(self) -> Callable[..., Any]:
        @functools.wraps(self.function)
        def record(*args: Any, **keywords: Any) -> Any:
            return self._call(functools.partial(self.function, *args, **keywords), args, keywords)

        return record

    def _recorded_preparing(self) -> Callable[..., Any]:
        @functools.wraps(self.function)
        def prepare(*args: Any, **keywords: Any) -> Any:
            prepared = functools.cache(lambda: self.function(*args, **keywords))
            return lambda *qkv: self._call(lambda: prepared()(*qkv), qkv, keywords)

        return prepare

    def _call(self, run: Callable[[], Any], args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        if hasattr(self.function, "native"):  # an autograd function, whose `apply` has no keywords
            bound = inspect.signature(self.function).bind(*args, **keywords)
            bound.apply_defaults()
            args, keywords = bound.args, bound.kwargs
        tensors = [each for each in (*args, *keywords.values()) if isinstance(each, Tensor)]
        if any(tensor.numel() > _MOST_ELEMENTS for tensor in tensors):
            raise NotCalled
        call = Call(
            [_kept(value) for value in args],
            {name: _kept(value) for name, value in keywords.items()},
            torch.is_grad_enabled(),
        )
        self.calls.append(call)
        if not self._makes_calls:
            raise NotCalled
        returned = run()
        for index, result in enumerate(returned if type(returned) in (tuple, list) else [returned]):
            if isinstance(result, Tensor) and result.requires_grad:
                result.register_hook(functools.partial(_keep_gradient, call, index))
        return returned


def _kept(value: Any) -> Any:
    return Snapshot.of(value) if isinstance(value, Tensor) else value


def _keep_gradient(call: Call, index: int, gradient: Tensor | None) -> None:
    if gradient is not None:
        call.gradients[index] = Snapshot.of(gradient)
