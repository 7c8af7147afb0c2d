"""Classes made with `@triton.aggregate`, whose `@triton.jit` methods the interpreter drops."""

import inspect
from types import MethodType
from typing import Any

import triton
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction


def _bound(function: Any, instance: Any, owner: Any = None) -> Any:
    """Makes a jitted function a method of Triton's values, and of no other object."""
    return MethodType(function, instance) if isinstance(instance, tl.core.base_value) else function


def _as_field(value: Any) -> Any:
    """Wraps a constant or a tuple as the compiler would have, which a field's type demands."""
    if isinstance(value, tuple | list):
        items = [_as_field(item) for item in value]
        fields = getattr(value, "_fields", None)
        return tl.tuple(items, tl.core.tuple_type([item.type for item in items], fields))
    return value if isinstance(value, tl.core.base_value) else tl.constexpr(value)


def install() -> None:
    make = tl.core._aggregate

    def aggregate(written: type) -> Any:
        made = make(written)
        for name, member in inspect.getmembers(written):
            if isinstance(member, InterpretedFunction) and name != "__init__":
                setattr(made, name, member)
        set_field = made.__setattr__
        made.__setattr__ = lambda self, name, value: set_field(self, name, _as_field(value))
        made.written_class = written  # for sending.py
        return made

    InterpretedFunction.__get__ = _bound
    tl.core._aggregate = aggregate
    if hasattr(triton, "aggregate"):  # Older releases have only the private name.
        triton.aggregate = aggregate
