"""What Python's statements and operators mean in a kernel. syntax.py has kernels call these.

A constant is a plain Python value here, or a `tl.constexpr` if the user or Triton made it one.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from types import FrameType, FunctionType, MethodType
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import ConstexprFunction

from tritonbench_attn.emulator.repairs import branches, language, learning
from tritonbench_attn.emulator.repairs.call import tuple_like
from tritonbench_attn.emulator.repairs.fast_paths import tensor_of
from tritonbench_attn.emulator.repairs.language import plain
from tritonbench_attn.tracing import recorder

Lazy = Callable[[], Any]

_semantic = interpreter.interpreter_semantic
_TAKING_PLAIN_VALUES = {id(each) for each in (float, int, len, isinstance, getattr, hasattr)}


def assigned(value: Any) -> Any:
    """Returns what a variable holds once it is assigned `value`: numbers become tensors."""
    kind = type(value)
    if kind is tl.tensor:
        return value
    if kind is int and -(2**31) <= value < 2**31:
        return tensor_of(np.array([value], np.int32), tl.int32, ())
    if kind is tl.constexpr:
        return assigned(value.value)
    if kind is tuple:
        return tuple([item if type(item) is tl.tensor else assigned(item) for item in value])
    if isinstance(value, tuple):
        return tuple_like(value, map(assigned, value))
    if kind is list:
        return [assigned(item) for item in value]
    if kind is tl.tuple and not value.type.fields:
        return tuple(map(assigned, value))
    return _semantic.to_tensor(value) if isinstance(value, int | float) else value


def holds(condition: Any, place: str, is_enclosed: bool = False) -> bool:
    """Decides an `if` or a `while`. Nothing outside an enclosed `if` depends on its outcome."""
    if type(condition) is tl.tensor:
        learning.decide(condition, place if is_enclosed else None)
        return bool(condition.handle.data.item())
    if type(condition) is tl.core.condition:
        return holds(condition.condition, place)
    outcome = bool(condition)
    branches.note(place, outcome)
    return outcome


leave = learning.leave
at_line = recorder.at_line


def as_python(value: Any) -> Any:
    """Returns a constant's or a scalar's value as Python's, for the recorder to compare."""
    if type(value) is tl.tensor and not value.shape and value.dtype.is_int():
        return value.handle.data.item()
    return language.plain(value)


def kept_in(conditions: list[Any], condition: Any) -> Any:
    conditions.append(condition)
    return condition


def returned(conditions: list[Any], value: Any) -> Any:
    """Gives a function's result, which is no constant if a tensor chose among its returns."""
    return assigned(value) if any(type(each) is tl.tensor for each in conditions) else value


def choose(condition: Any, place: str, first: Lazy, second: Lazy) -> Any:
    """Evaluates `first() if condition else second()`."""
    chosen = first() if holds(condition, place) else second()
    return _semantic.to_tensor(chosen) if type(condition) is tl.tensor else chosen


def indices(place: str, make_range: Any, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
    """Gives a loop's indices, which are tensors unless the compiler unrolls it."""
    if make_range is language.static_range:
        unrolled = language.static_range(*args, **kwargs)
        branches.note(place, min(len(unrolled), 2))
        yield from unrolled
        return
    if make_range is not range and make_range is not language.bounds_of:
        raise TypeError("a kernel can loop only over a range")
    bounds = language.bounds_of(*args, **kwargs)
    tensors = assigned(bounds)
    for bound in tensors:
        learning.decide(bound)
    dtype = functools.reduce(_semantic.integer_promote_impl, (each.dtype for each in tensors))
    storage = interpreter._get_np_dtype(dtype)
    start, end, step = (each.handle.data.item() for each in tensors)
    if step < 0 and type(bounds[2]) is tl.tensor and start >= end:
        return  # The compiler counts down only if it can see that the step is negative.
    steps = range(start, end, step)
    if not steps:
        return
    kernel = sys._getframe(1)
    shapes = _shapes(kernel)
    for index in steps:
        yield tensor_of(np.array([index], storage), dtype, ())
    # The compiler refuses a variable that changes its shape, which some tile sizes hide.
    for name, shape in _shapes(kernel).items():
        if shapes.get(name, shape) != shape:
            branches.note(place, f"{name} changes")


def _shapes(frame: FrameType) -> dict[str, tuple[int, ...]]:
    variables = frame.f_locals.items()
    return {name: x.handle.data.shape for name, x in variables if type(x) is tl.tensor}


def both(left: Any, right: Lazy) -> Any:
    """Evaluates `and`, which stops early only at a constant."""
    if type(left) is not tl.tensor:
        return right() if left else left
    other = right()
    if type(other) is not tl.tensor:
        return left if other else other
    return left.logical_and(other)


def either(left: Any, right: Lazy) -> Any:
    """Evaluates `or`, which stops early only at a constant."""
    if type(left) is not tl.tensor:
        return left if left else right()
    other = right()
    if type(other) is not tl.tensor:
        return other if other else left
    return left.logical_or(other)


def negated(value: Any) -> Any:
    return value.__not__() if type(value) is tl.tensor else not value


def require(condition: Any, message: Any = "") -> None:
    """Evaluates `assert`, which the compiler keeps only if the launch has `debug` on."""
    tl.device_assert(condition, message)


def value_of(owner: Any) -> Any:
    """Evaluates `owner.value`, whether or not a constant is wrapped in a `tl.constexpr`."""
    return getattr(owner, "value", owner)


def callee(function: Any) -> Any:
    """Returns what the compiler would call for `function`."""
    kind = type(function)
    is_tensors_method = kind is MethodType and type(function.__self__) is tl.tensor
    if is_tensors_method or kind in (interpreter.InterpretedFunction, ConstexprFunction):
        return function
    function = plain(function)
    if name := language.original_names.get(id(function)):  # as after `exp = tl.exp` at import
        return getattr(tl, name)
    if function is min or function is max:
        return functools.partial(_extreme, function)
    if id(function) in _TAKING_PLAIN_VALUES:
        return lambda *args: function(*map(plain, args))
    if _takes_semantic(function):
        return functools.partial(function, _semantic=_semantic)
    return function


def _extreme(builtin: Callable[..., Any], *operands: Any, **options: Any) -> Any:
    if not any(type(operand) is tl.tensor for operand in operands):
        return builtin(*map(plain, operands))
    pairwise = functools.partial(tl.minimum if builtin is min else tl.maximum, **options)
    return functools.reduce(pairwise, operands)


def _takes_semantic(function: Any) -> bool:
    """Whether it is a builtin that the interpreter has not patched, such as the user's own."""
    if isinstance(function, type):
        return bool(tl.core.is_builtin(function))
    function = function.__func__ if type(function) is MethodType else function
    return type(function) is FunctionType and _names_semantic(function)


@functools.cache
def _names_semantic(function: FunctionType) -> bool:
    return "_semantic" in inspect.signature(function).parameters
