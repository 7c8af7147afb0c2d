"""Shortcuts for the interpreter's commonest operations. None changes a result.

Most of an interpreted kernel's time goes on type checks, repeated for every operation. Here an
operation takes Triton's own path the first time that it meets a pair of operand types, and
afterwards goes straight to numpy.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

from tritonbench_attn.emulator.repairs import launch
from tritonbench_attn.emulator.repairs.floats import Array


def _truncating_divide(left: Array, right: Array) -> Array:
    quotient: Array = (left - np.fmod(left, right)) // right
    return quotient


_ARITHMETIC: dict[str, Callable[..., Array]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "floordiv": _truncating_divide,
    "mod": np.fmod,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
}
_COMPARISONS = {
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
}
# Mixing these promotes in numpy as in Triton, except integers with floats.
_INTEGERS = {"int32", "int64"}
REPLACED: dict[tuple[Any, str], Callable[..., Any]] = {}  # Triton's own, to hold shortcuts to
_prototypes: dict[tuple[str, tuple[int, ...]], dict[str, Any]] = {}


def tensor_of(data: Array, dtype: tl.dtype, shape: tuple[int, ...]) -> tl.tensor:
    """Makes a tensor of `shape`, or a scalar for (), without the cost of building its type."""
    attributes = _prototypes.get((dtype.name, shape))
    if attributes is None:
        prototype = tl.tensor(None, tl.block_type(dtype, list(shape)) if shape else dtype)
        attributes = _prototypes[dtype.name, shape] = vars(prototype)
    return _like(attributes, data, dtype)


def _like(attributes: dict[str, Any], data: Array, dtype: tl.dtype) -> tl.tensor:
    tensor = object.__new__(tl.tensor)
    tensor.__dict__ = {**attributes, "handle": TensorHandle(data, dtype)}
    return tensor


def _operand(value: Any) -> tuple[Any, Any]:
    """Returns what decides an operand's part in type checking, and its data."""
    kind = type(value)
    if kind is tl.tensor and value.handle.learned is None:  # see learning.py
        return value.type.name, value.handle.data
    if kind is tl.constexpr:
        return _operand(value.value)
    if kind is int and -(2**31) <= value < 2**31:
        return "int", value
    if kind is float and (value == 0 or 1e-37 < abs(value) < 1e38):
        return "float", value
    return None, None


def _numpy_agrees(op: Callable[..., Array], left: Any, right: Any) -> bool:
    """Whether numpy promotes and combines these operands as Triton does."""
    names = {x.dtype.name if isinstance(x, tl.tensor) else _operand(x)[0] for x in (left, right)}
    if names == {"int1"}:
        return op not in (np.add, np.subtract)  # One bit wraps round.
    return names <= {"int", *_INTEGERS} or names <= {"int", "float", "fp32"}


def _shortcut(checked: Callable[..., Any], op: Callable[..., Array]) -> Callable[..., Any]:
    results: dict[tuple[Any, Any], dict[str, Any] | None] = {}

    def operate(*operands: Any, **options: Any) -> Any:
        if len(operands) != 2 or options:
            return checked(*operands, **options)
        left, right = operands
        (left_key, left_data), (right_key, right_data) = _operand(left), _operand(right)
        key = left_key, right_key
        known = results.get(key)
        if known is not None:
            return _like(known, op(left_data, right_data), known["dtype"])
        result = checked(left, right)
        if key not in results and None not in key and isinstance(result, tl.tensor):
            has_tensor = tl.tensor in (type(left), type(right))
            plain = has_tensor and _numpy_agrees(op, left, right)
            plain = plain and op(left_data, right_data).dtype == result.handle.data.dtype
            results[key] = {**vars(result), "handle": None} if plain else None
        return result

    return operate


def _with_pointer_shortcut(add: Callable[..., Any]) -> Callable[..., Any]:
    results: dict[tuple[Any, Any], dict[str, Any]] = {}

    def operate(*operands: Any, **options: Any) -> Any:
        if options or type(operands[0].handle.dtype) is not tl.pointer_type:
            return add(*operands, **options)
        left, right = operands
        pointer = left.handle.dtype
        right_key, offsets = _operand(right)
        key = left.type.name, right_key
        if key in results and left.handle.learned is None:
            step = np.multiply(offsets, pointer.element_ty.itemsize or 1, dtype=np.int64)
            return _like(results[key], left.handle.data + step.view(np.uint64), pointer)
        result = add(left, right)
        signed = right_key == "int" or (type(right) is tl.tensor and right.dtype.name in _INTEGERS)
        if signed and right_key is not None:
            results[key] = {**vars(result), "handle": None}
        return result

    return operate


def _with_new_axis_shortcut(index: Callable[..., Any]) -> Callable[..., Any]:
    column, row = (slice(None), None), (None, slice(None))

    def operate(tensor: Any, slices: Any, **options: Any) -> Any:
        if type(slices) is tuple and len(tensor.shape) == 1 and slices in (column, row):
            data = tensor.handle.data[slices]
            result = tensor_of(data, tensor.dtype, data.shape)
            result.handle.dtype, result.handle.learned = tensor.handle.dtype, tensor.handle.learned
            return result
        return index(tensor, slices, **options)

    return operate


def _with_same_type_shortcut(cast: Callable[..., Any]) -> Callable[..., Any]:
    def operate(self: Any, *args: Any, **named: Any) -> Any:
        if not named and args[0].dtype is args[1] and not any(args[2:]):
            return args[0]
        return cast(self, *args, **named)

    return operate


def _with_remembered_ranges(arange: Callable[..., Any]) -> Callable[..., Any]:
    checked = functools.cache(arange)

    def operate(start: Any, end: Any, **options: Any) -> Any:
        start, end = getattr(start, "value", start), getattr(end, "value", end)
        if type(start) is not int or type(end) is not int or options:
            return arange(start, end, **options)
        known = checked(start, end)
        return _like(vars(known), known.handle.data, tl.int32)

    return operate


def _remember_types() -> None:
    """Has each block type and each tensor's shape built only once."""
    build_block, build_tensor = tl.block_type.__init__, tl.tensor.__init__
    blocks: dict[tuple[Any, ...], dict[str, Any]] = {}
    shapes: dict[str, dict[str, Any]] = {}

    def block(self: Any, element_ty: Any, shape: Any) -> None:
        key = (element_ty.name, *(getattr(size, "value", size) for size in shape))
        if any(type(size) is not int for size in key[1:]):
            build_block(self, element_ty, shape)
        elif key in blocks:
            self.__dict__ = {**blocks[key], "element_ty": element_ty}
        else:
            build_block(self, element_ty, shape)
            blocks[key] = dict(vars(self))

    def tensor(self: Any, handle: Any, type: Any) -> None:
        if type.name not in shapes:
            build_tensor(self, None, type)
            shapes[type.name] = dict(vars(self))
        self.__dict__ = {**shapes[type.name], "handle": handle, "type": type, "dtype": type.scalar}

    tl.block_type.__init__, tl.tensor.__init__ = block, tensor


def _install_operators() -> None:
    def replace(owner: Any, name: str, wrap: Callable[..., Any], *args: Any) -> None:
        REPLACED.setdefault((owner, name), getattr(owner, name))
        setattr(owner, name, wrap(getattr(owner, name), *args))

    for name, op in (_ARITHMETIC | _COMPARISONS).items():
        replace(tl.tensor, f"__{name}__", _shortcut, op)
    for name in ("add", "mul"):
        replace(tl.tensor, f"__r{name}__", _shortcut, _ARITHMETIC[name])
    replace(tl, "maximum", _shortcut, np.fmax)
    replace(tl, "minimum", _shortcut, np.fmin)
    replace(tl.tensor, "__add__", _with_pointer_shortcut)
    replace(tl.tensor, "__getitem__", _with_new_axis_shortcut)
    replace(tl, "arange", _with_remembered_ranges)
    replace(type(interpreter.interpreter_semantic), "cast", _with_same_type_shortcut)


def _install_cheaper_internals() -> None:
    builder = interpreter.interpreter_builder
    # The overflow check computes its condition and then, outside debug mode, discards it.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    def make_unchecked(handle: TensorHandle, data: Array, dtype: tl.dtype) -> None:
        handle.data, handle.dtype, handle.attr = data, dtype, {}

    TensorHandle.__init__ = make_unchecked
    storage_of = interpreter._get_np_dtype
    storage_by_name = functools.cache(lambda name: storage_of(tl.dtype(name)))

    def cached_storage(dtype: tl.dtype) -> Any:
        return np.dtype(np.uint64) if dtype.scalar.is_ptr() else storage_by_name(dtype.scalar.name)

    interpreter._get_np_dtype = cached_storage


def install() -> None:
    _install_cheaper_internals()
    _remember_types()
    launch.before_first_launch.append(_install_operators)
