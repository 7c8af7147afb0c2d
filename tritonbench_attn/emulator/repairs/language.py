"""The functions and types of `triton.language` that the interpreter lacks, or gets wrong."""

import operator
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import min_dot_size
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from tritonbench_attn.emulator.repairs import branches, launch, learning
from tritonbench_attn.emulator.repairs.fast_paths import tensor_of
from tritonbench_attn.emulator.repairs.floats import values_of
from tritonbench_attn.launches.autotuning import StaticAssertionError

_OPERATORS = "add sub mul truediv floordiv mod pow lshift rshift and or xor"
_COMPARISONS = "lt le gt ge eq ne"

# The names of Triton's builtins by their ids, as a module may import one before it is patched.
original_names: dict[int, str] = {}
_originals: list[Any] = []  # This keeps those ids in use.


def plain(value: Any) -> Any:
    """Returns a constant's Python value, and anything else as it is."""
    return value.value if type(value) is tl.constexpr else value


def bounds_of(
    arg1: Any, arg2: Any = None, step: Any = None, *_: Any, **hints: Any
) -> tuple[Any, Any, Any]:
    """Stands in for `tl.range`, whose parameters it has. Returns the start, end and step."""
    start, end = (0, arg1) if arg2 is None else (arg1, arg2)
    return plain(start), plain(end), 1 if step is None else plain(step)


def static_range(arg1: Any, arg2: Any = None, step: Any = None) -> range:
    return range(*bounds_of(arg1, arg2, step))


def _static_assert(condition: Any, msg: str = "") -> None:
    if not condition:
        raise StaticAssertionError(f"static assertion failed. {msg}")


@learning.passing_on
def _map_elementwise(function: Callable[..., Any], *args: tl.tensor, pack: int = 1) -> Any:
    """Calls `function` on `pack` elements of each operand at a time."""
    pack = plain(pack)
    operands = np.broadcast_arrays(*(each.handle.data for each in args))
    shape = operands[0].shape if any(each.type.is_block() for each in args) else ()
    groups = [operand.reshape(-1, pack, 1) for operand in operands]
    rows = []
    for group in zip(*groups, strict=True):
        pairs = zip(args, group, strict=True)
        row = function(*(tensor_of(x, arg.dtype, ()) for arg, xs in pairs for x in xs))
        rows.append((row,) if isinstance(row, tl.tensor) else tuple(row))
    results = []
    for first in range(0, len(rows[0]), pack):
        data = np.concatenate([x.handle.data for row in rows for x in row[first : first + pack]])
        results.append(tensor_of(data.reshape(shape or 1), rows[0][first].dtype, shape))
    return results[0] if len(rows[0]) == 1 else tuple(results)


def _with_plain_operands(reduce_or_scan: Callable[..., Any]) -> Callable[..., Any]:
    """Lets `tl.reduce` or `tl.associative_scan` take a list, a constant and a negative axis."""

    def call(input: Any, axis: Any, combine_fn: Any, *rest: Any, **named: Any) -> Any:
        operands = input if isinstance(input, tl.tensor) else tuple(input)
        first = input if isinstance(input, tl.tensor) else input[0]
        axis = plain(axis)
        if axis is not None and axis < 0:
            axis += len(first.shape)
        return reduce_or_scan(operands, axis, plain(combine_fn), *rest, **named)

    return call


def _with_rewritten_combiner(combine_all: Callable[..., Any]) -> Callable[..., Any]:
    """Has a reduction or scan run its function as a kernel. The interpreter runs it as Python."""

    def call(operation: Any, operands: Any) -> Any:
        operation.combine_fn = SimpleNamespace(fn=operation.combine_fn)
        return combine_all(operation, operands)

    return call


def _install_reductions() -> None:
    for name in ("reduce", "associative_scan"):
        function = _with_plain_operands(getattr(tl, name))
        for owner in (tl, tl.core, tl.tensor):
            setattr(owner, name, function)
    reduce, scan = interpreter.ReduceOps, interpreter.ScanOps
    reduce.generic_reduce = _with_rewritten_combiner(reduce.generic_reduce)
    scan.generic_scan = _with_rewritten_combiner(scan.generic_scan)


def _install_printing() -> None:
    """Prints numbers, where the interpreter prints the bits of bf16 and fp8."""
    print_handles = InterpreterBuilder.create_print

    def print_numbers(builder: Any, prefix: str, hex: bool, handles: Any, *rest: Any) -> None:
        if not hex:
            handles = [TensorHandle(values_of(each), each.dtype) for each in handles]
        print_handles(builder, prefix, hex, handles, *rest)

    InterpreterBuilder.create_print = print_numbers
    tl.tensor.__repr__ = lambda self: repr(values_of(self.handle))
    tl.tensor.__str__ = lambda self: str(values_of(self.handle))


def _install_constants() -> None:
    """Has a `tl.constexpr` leave an operation to a tensor, and work on either side of a number."""

    def yielding(operate: Callable[..., Any]) -> Callable[..., Any]:
        return lambda self, other: (
            NotImplemented if isinstance(other, tl.tensor) else operate(self, other)
        )

    def reflected(operate: Callable[..., Any]) -> Callable[..., Any]:
        return lambda self, other: operate(tl.constexpr(other), self)

    for name in _OPERATORS.split():
        if not hasattr(tl.constexpr, f"__r{name}__"):
            setattr(tl.constexpr, f"__r{name}__", reflected(getattr(tl.constexpr, f"__{name}__")))
    for name in f"{_OPERATORS} {_COMPARISONS}".split():
        setattr(tl.constexpr, f"__{name}__", yielding(getattr(tl.constexpr, f"__{name}__")))
    tl.tuple.__radd__ = lambda self, other: (*other, *self)


def _install_one_bit_arithmetic() -> None:
    """Has a sum of two masks wrap round, as it does in one bit. numpy takes it for `or`."""

    def wrapping(op: Callable[..., Any]) -> Callable[..., Any]:
        return lambda builder, x, y: builder.binary_op(
            x, y, np.logical_xor if x.data.dtype == bool else op
        )

    InterpreterBuilder.create_add = wrapping(np.add)
    InterpreterBuilder.create_sub = wrapping(np.subtract)


def _install_thin_dots() -> None:
    """Counts a dot that is too thin for NVIDIA as a branch, so that the compiler gets to see it."""
    nvidia_minimum = min_dot_size(GPUTarget("cuda", 90, 32))

    def minimum(left: Any, right: Any) -> tuple[int, int, int]:
        sizes = left.shape[-2], right.shape[-1], left.shape[-1]
        if any(map(operator.lt, sizes, nvidia_minimum(left, right))):
            branches.note("a thin dot", sizes)
        return 1, 1, 1

    interpreter.interpreter_builder.codegen_fns["min_dot_size"] = minimum


def _patch_language() -> None:
    """Patches `tl` once and for all. Triton would do it at every call of a helper function."""
    for name, member in vars(tl).items():
        if tl.core.is_builtin(member) or name in ("range", "static_range"):
            original_names[id(member)] = name
            _originals.append(member)
    interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    for module in (tl, tl.core):
        module.range, module.static_range = bounds_of, static_range
        module.static_assert, module.map_elementwise = _static_assert, _map_elementwise
    # Triton 3.6 converts a one-element array with int(), which numpy 2.4 refuses.
    tl.tensor.__index__ = lambda self: int(self.handle.data.item())
    tl.tensor.T = property(learning.passing_on(tl.tensor.T.fget))
    interpreter.InterpretedFunction.__call__ = lambda self, /, *a, **k: self.rewrite()(*a, **k)
    _install_reductions()
    _install_printing()


def install() -> None:
    launch.before_first_launch.append(_patch_language)
    _install_constants()
    _install_one_bit_arithmetic()
    _install_thin_dots()
