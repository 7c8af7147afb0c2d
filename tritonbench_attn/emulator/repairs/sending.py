"""Pickles kernels and their constants for the compiling process.

All that is the user's goes by value, as their modules may need torch or a GPU to be imported.
So the bytes change with every edit that the compiler could see, and can key a cache.
"""

import ast
import functools
import hashlib
import io
import sys
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import triton.language as tl
from triton.language.extra import cuda, libdevice
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITCallable

from tritonbench_attn.emulator import receiving
from tritonbench_attn.emulator.pickling import definition_of, reduce_kernel
from tritonbench_attn.emulator.repairs import language
from tritonbench_attn.errors import summarize

_IMPORTED_BY_NAME = ("triton", "torch", "numpy", "cloudpickle", "tritonbench_attn")


class CannotSendError(Exception):
    """A launch holds something that cannot be pickled, which is no fault of its."""


@dataclass(frozen=True)
class Parcel:
    """A pickled value."""

    pickled: bytes
    digest: str
    functions: tuple[FunctionType, ...]  # the user's kernels and helpers that it holds


def pack(value: Any) -> Parcel:
    """Pickles a value, with those attributes of the user's modules that its kernels name."""
    attributes: set[str] = set()
    while True:
        pickled = io.BytesIO()
        pickler = _Pickler(pickled, attributes)
        try:
            pickler.dump(value)
        except Exception as error:
            raise CannotSendError(summarize(error)) from error
        named = {name for function in pickler.functions for name in _attributes_in(function)}
        if not pickler.has_module or named <= attributes:
            digest = hashlib.sha256(pickled.getvalue()).hexdigest()
            return Parcel(pickled.getvalue(), digest, tuple(pickler.functions))
        attributes |= named  # These may bring in more kernels, which name more.


_packed_functions: dict[Any, Parcel] = {}


def pack_function(function: Any) -> Parcel:
    """Pickles a `@triton.jit` or `@triton.constexpr_function` once, as Triton reads it once."""
    if function.fn not in _packed_functions:
        _packed_functions[function.fn] = pack(function)
    return _packed_functions[function.fn]


def _attributes_in(function: FunctionType) -> set[str]:
    nodes = ast.walk(definition_of(function))
    return {node.attr for node in nodes if isinstance(node, ast.Attribute)}


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, attributes: set[str]) -> None:
        super().__init__(file)
        self._attributes = attributes
        self.functions: list[FunctionType] = []
        self.has_module = False

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ModuleType) and _is_users(value.__name__):
            self.has_module = True
            names = sorted(self._attributes & vars(value).keys())
            return ModuleType, (value.__name__,), {name: vars(value)[name] for name in names}
        if isinstance(value, InterpretedFunction | JITCallable) and _is_users(value.fn.__module__):
            self.functions.append(value.fn)
            return _reduce_kernel_before_globals(value)
        if name := _name_in_triton(value):
            return receiving.find, name
        if isinstance(value, type) and _is_users(value.__module__):
            if issubclass(value, tuple) and hasattr(value, "_fields"):
                return _reduce_named_tuple(value)
            if getattr(value, "__triton_aggregate__", False):
                return _reduce_aggregate(value)
        if isinstance(value, type | FunctionType) and _is_users(value.__module__):
            return self._reduce_by_value(value)
        return reduce_kernel(value) or super().reducer_override(value)

    def _reduce_by_value(self, value: Any) -> Any:
        module = sys.modules.get(value.__module__)
        if module is None or module.__name__ in cloudpickle.list_registry_pickle_by_value():
            return super().reducer_override(value)
        cloudpickle.register_pickle_by_value(module)
        try:
            return super().reducer_override(value)
        finally:
            cloudpickle.unregister_pickle_by_value(module)


def _is_users(module: str | None) -> bool:
    package = str(module).partition(".")[0]
    return package not in _IMPORTED_BY_NAME and package not in sys.stdlib_module_names


def _name_in_triton(value: Any) -> tuple[str, str] | None:
    """Returns the module and name of one of Triton's functions, or of our stand-in for one."""
    if name := language.original_names.get(id(value)):
        return tl.__name__, name
    if not isinstance(value, FunctionType | functools.partial | InterpretedFunction | JITCallable):
        return None
    for module in (tl, tl.core, tl.math, libdevice, cuda):
        if name := next((name for name, each in vars(module).items() if each is value), None):
            return module.__name__, name
    function = getattr(value, "fn", value)
    name = getattr(function, "__qualname__", "<unnamed>")
    if str(function.__module__).startswith("triton.") and "<" not in name:
        return function.__module__, name
    return None


def _reduce_kernel_before_globals(kernel: Any) -> tuple[Any, ...]:
    """Sends a kernel before the globals that it names, which may name it in turn."""
    reduced = reduce_kernel(kernel)
    assert reduced is not None
    rebuild, (copy, scope, *rest) = reduced
    no_globals = {"__name__": copy.__module__}
    bare = FunctionType(
        copy.__code__, no_globals, copy.__name__, copy.__defaults__, copy.__closure__
    )
    bare.__annotations__ = copy.__annotations__
    return rebuild, (bare, {}, *rest), scope, None, None, receiving.add_globals


def _reduce_named_tuple(kind: Any) -> tuple[Any, ...]:
    """Keeps a named tuple's fields, which are all that a kernel sees of it."""
    return receiving.named_tuple, (
        kind.__name__,
        kind._fields,
        tuple(kind._field_defaults.values()),
    )


def _reduce_aggregate(made: Any) -> tuple[Any, ...]:
    """Sends the class before its methods, which may name it."""
    written = vars(made.written_class)
    methods = {
        name: member
        for name, member in vars(made).items()
        if isinstance(member, InterpretedFunction | JITCallable)
        or (isinstance(member, FunctionType) and _is_users(member.__module__))
    }
    body = {
        "__module__": made.__module__,
        "__annotations__": made.__annotations__ or made.written_class.__annotations__,
        **getattr(made, "__aggregate_defaults__", {}),
    }
    if "__init__" in written:
        body["__init__"] = written["__init__"]
    return receiving.aggregate, (made.__name__, body), methods, None, None, receiving.add_methods
