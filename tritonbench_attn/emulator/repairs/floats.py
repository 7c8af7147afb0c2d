"""Floating point as a GPU does it.

The interpreter holds bf16 and fp8 as unsigned integers, and then does arithmetic on those
integers. Its casts truncate, its `fma` rounds twice, and its `dot` ignores tf32.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from numpy.typing import NDArray
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

Array = NDArray[Any]

# Triton's name for each type that numpy lacks, and torch's.
HELD_AS_BITS = {
    "bf16": "bfloat16",
    "fp8e4nv": "float8_e4m3fn",
    "fp8e5": "float8_e5m2",
    "fp8e4b8": "float8_e4m3fnuz",
    "fp8e5b16": "float8_e5m2fnuz",
}
TF32_BITS = np.uint32(0xFFFFE000)


def values_of(handle: TensorHandle) -> Array:
    """Returns the numbers in a handle, as float32 if numpy lacks its type."""
    data: Array = handle.data
    name = handle.dtype.scalar.name
    if name not in HELD_AS_BITS:
        return data
    if name == "bf16":
        return (data.astype(np.uint32) << 16).view(np.float32)
    return _every_value(name).take(data)


def handle_of(values: Any, dtype: tl.dtype) -> TensorHandle:
    """Rounds numbers to the nearest even value of `dtype`."""
    storage = interpreter._get_np_dtype(dtype)
    if dtype.name not in HELD_AS_BITS:
        return TensorHandle(np.asarray(values).astype(storage, copy=False), dtype)
    import torch

    narrow = getattr(torch, HELD_AS_BITS[dtype.name])
    wide = torch.from_numpy(np.array(values, dtype=np.float32))
    if dtype.is_fp8():  # A GPU saturates where torch overflows.
        wide = wide.clamp(torch.finfo(narrow).min, torch.finfo(narrow).max)
    return TensorHandle(wide.to(narrow).view(getattr(torch, storage.name)).numpy(), dtype)


@functools.cache
def _every_value(name: str) -> Array:
    import torch

    bits = torch.from_numpy(np.arange(256, dtype=np.uint8))
    return bits.view(getattr(torch, HELD_AS_BITS[name])).float().numpy()


def _elementwise(op: Callable[..., Array], *operands: TensorHandle) -> TensorHandle:
    result = op(*map(values_of, operands))
    return handle_of(result, tl.int1 if result.dtype == bool else operands[0].dtype.scalar)


def _fma(x: Array, y: Array, z: Array) -> Array:
    result: Array = np.multiply(x, y, dtype=np.float64) + z
    return result


def _dot(
    _: Any, a: TensorHandle, b: TensorHandle, acc: TensorHandle, precision: Any, *__: Any
) -> Any:
    left, right = values_of(a), values_of(b)
    if a.dtype.is_fp32() and precision == interpreter._ir.INPUT_PRECISION.TF32:
        # Tensor cores ignore the low bits; they do not round.
        left, right = ((x.view(np.uint32) & TF32_BITS).view(np.float32) for x in (left, right))
    # In float32, BLAS rounds a row by its place in the tile. On a GPU, equal rows get equal bits.
    wide = np.float64 if acc.dtype.is_floating() else np.int32
    product = left.astype(wide, copy=False) @ right.astype(wide, copy=False)
    if a.dtype.is_fp32() and precision.name == "BF16x3":
        product -= _lost_in_three_products(left, right)
    product += acc.data
    return handle_of(product, acc.dtype.scalar)


def _lost_in_three_products(left: Array, right: Array) -> Array:
    """Returns what bf16x3 leaves out of a product.

    It splits each number into a high and a low bf16, and does not multiply the two low ones.
    """

    def high_and_low(x: Array) -> tuple[Array, Array]:
        high = values_of(handle_of(x, tl.bfloat16))
        return high.astype(np.float64), values_of(handle_of(x - high, tl.bfloat16))

    (a_high, a_low), (b_high, b_low) = high_and_low(left), high_and_low(right)
    kept = a_high @ b_high + a_high @ b_low + a_low @ b_high
    lost: Array = np.nan_to_num(left.astype(np.float64) @ right - kept, posinf=0, neginf=0)
    return lost


def _install_casts() -> None:
    truncate = InterpreterBuilder.create_fp_to_fp

    def cast(_: Any, source: TensorHandle, dtype: tl.dtype) -> TensorHandle:
        return handle_of(values_of(source), dtype.scalar)

    def cast_with_mode(self: Any, source: TensorHandle, dtype: tl.dtype, mode: Any) -> Any:
        unknown_to_torch = source.dtype.is_fp8e4b15() or dtype.scalar.is_fp8e4b15()
        if unknown_to_torch or mode == interpreter._ir.ROUNDING_MODE.RTZ:
            return truncate(self, source, dtype, mode)
        return cast(self, source, dtype)

    InterpreterBuilder.cast_impl = cast
    InterpreterBuilder.create_fp_to_fp = cast_with_mode
    for name in HELD_AS_BITS:
        constant = functools.partial(lambda dtype, value: handle_of([value], dtype), tl.dtype(name))
        setattr(InterpreterBuilder, f"get_{name}", staticmethod(constant))


def _install_arithmetic() -> None:
    builder = InterpreterBuilder
    builder.unary_op = lambda _, x, op: _elementwise(op, x)
    builder.binary_op = lambda _, x, y, op: _elementwise(op, x, y)
    builder.create_fma = lambda _, x, y, z: _elementwise(_fma, x, y, z)
    builder.create_dot = _dot
    options = interpreter.interpreter_builder.options
    precisions = (*options.allowed_dot_input_precisions, "bf16x3", "bf16x6")
    interpreter.interpreter_builder.options = dataclasses.replace(
        options, allowed_dot_input_precisions=precisions
    )
    # These return the operand that is a number; before 3.8 the interpreter returned the NaN.
    builder.create_maxnumf = lambda _, x, y: _elementwise(np.fmax, x, y)
    builder.create_minnumf = lambda _, x, y: _elementwise(np.fmin, x, y)


def _install_reductions() -> None:
    reduce_or_scan = interpreter.ReduceScanOpInterface.apply

    def in_float32(self: Any, operands: Any) -> Any:
        if isinstance(operands, tuple) or operands.dtype.name not in HELD_AS_BITS:
            return reduce_or_scan(self, operands)
        return reduce_or_scan(self, operands.to(tl.float32)).to(operands.dtype)

    interpreter.ReduceScanOpInterface.apply = in_float32


def install() -> None:
    _install_casts()
    _install_arithmetic()
    _install_reductions()
