"""A second device for machines that have none.

The inputs claim to be on "cpu:1". What is made without that device is a stray, and so is all that
is computed from strays. As between a GPU and its host, a stray may be copied over, read, or used as
an index or a scalar; any other meeting with a tensor of the inputs' device is an error.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

HOME = torch.device("cpu", 1)
_COPIES = ("copy_", "__setitem__")  # from any device
_FOLLOW_FIRST = ("__getitem__", "expand_as", "view_as", "reshape_as", "index_put", "index_put_")
_FOLLOW_SECOND = ("type_as", "to")
_FACTORIES = (
    *("arange", "linspace", "logspace", "eye", "tensor", "as_tensor", "asarray", "scalar_tensor"),
    *("empty", "empty_strided", "zeros", "ones", "full", "rand", "randn", "randint", "randperm"),
    *("tril_indices", "triu_indices"),
)
_LIBRARIES = (str(Path(torch.__file__).parent), __file__)


class SecondDevice(TorchFunctionMode):
    """Simulates the device. It keeps each error in `faults`, as a kernel might catch one."""

    def __init__(self, constants: Iterable[tuple[str, Tensor]] = ()) -> None:
        super().__init__()
        self.faults: list[str] = []
        self._strays: dict[int, tuple[Tensor, str]] = {}  # by storage: keeps it alive; its origin
        for name, tensor in constants:
            self._mark(tensor, f"the global {name} lives")

    def origin(self, tensor: Tensor) -> str | None:
        """Says where a stray came from, or returns None for a tensor on the inputs' device."""
        return self._strays.get(_storage(tensor), (None, None))[1]

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if name == "__get__" and getattr(func.__self__, "__name__", "") == "device":  # type: ignore[attr-defined]
            device = func(*args)
            return HOME if device.type == "cpu" and not self.origin(args[0]) else device
        origin = self._origin_of_result(name, args, kwargs)
        if name == "cpu" or name in _FOLLOW_SECOND:
            # Here these return the very same tensor; a copy can be marked on its own.
            result = func(*args, **kwargs)
            is_moved = bool(origin) != bool(self.origin(result))
            result = result.clone() if is_moved else result
        else:
            result = func(*args, **kwargs)
        if origin:
            given = {_storage(tensor) for tensor in _tensors((args, kwargs))}
            for tensor in _tensors(result):
                if _storage(tensor) not in given:
                    self._mark(tensor, origin)
        elif name in ("as_tensor", "asarray") and self.origin(result):
            result = result.clone()
        return result

    def _origin_of_result(self, name: str, args: Any, kwargs: Any) -> str | None:
        tensors = list(_tensors((args, kwargs)))
        named = [a for a in args if isinstance(a, torch.device | str)] if name == "to" else []
        if (device := named[0] if named else kwargs.get("device")) is not None:
            return None if torch.device(device) == HOME else _made_by(name)
        if name == "cpu" or (name in _FACTORIES and not tensors):
            return _made_by(name)
        if name in _FOLLOW_SECOND:
            return self.origin(tensors[-1])
        if name == "data_ptr" and _is_launching() and (origin := self.origin(args[0])):
            self.faults.append(f"{origin} on the default device, and a Triton kernel is given it")
        if name in _COPIES or (name in _FOLLOW_FIRST and not self.origin(tensors[0])):
            return None
        at_home = [tensor for tensor in tensors if not self.origin(tensor)]
        strays = [tensor for tensor in tensors if self.origin(tensor)]
        if not at_home:
            return self.origin(strays[0]) if strays else None
        if sized := [tensor for tensor in strays if tensor.dim()]:
            self.faults.append(
                f"{self.origin(sized[0])} on the default device, and {name.strip('_')} at "
                f"{_caller()} uses it with a tensor on q's device"
            )
        return None

    def _mark(self, tensor: Tensor, origin: str) -> None:
        self._strays[_storage(tensor)] = tensor, origin


def _storage(tensor: Tensor) -> int:
    try:
        with torch._C.DisableTorchFunction():
            return int(tensor.untyped_storage()._cdata)
    except RuntimeError:  # a wrapper, such as vmap's, has none
        return id(tensor)


def _tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)


def _made_by(name: str) -> str:
    return f"{name} at {_caller()} makes a tensor"


def _files() -> Iterator[tuple[str, int]]:
    frame: Any = sys._getframe(1)
    while frame:
        yield frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back


def _caller() -> str:
    file, line = next(place for place in _files() if not place[0].startswith(_LIBRARIES))
    return f"{Path(file).name}:{line}"


def _is_launching() -> bool:
    return any(
        file.endswith(("runtime/interpreter.py", "repairs/launch.py")) for file, _ in _files()
    )
