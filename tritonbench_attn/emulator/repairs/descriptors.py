"""What the interpreter's tensor descriptors lack: atomics, and NaN as padding in bf16 and fp8."""

from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from tritonbench_attn.emulator.repairs import pointers
from tritonbench_attn.emulator.repairs.floats import handle_of, values_of
from tritonbench_attn.emulator.repairs.races import AccessKind

_REDUCTIONS = {
    "ADD": np.add,
    "MIN": np.fmin,
    "MAX": np.fmax,
    "AND": np.bitwise_and,
    "OR": np.bitwise_or,
    "XOR": np.bitwise_xor,
}


def _block(descriptor: Any, offsets: Any) -> tuple[TensorHandle, TensorHandle]:
    """Returns the pointers to a block, and the mask of those that lie inside the tensor."""
    addresses, inside = descriptor.materialize_pointers(offsets)
    is_wrapped = isinstance(inside, TensorHandle)  # from Triton 3.9 on
    return addresses, inside if is_wrapped else TensorHandle(inside, tl.int1)


def _load(builder: Any, descriptor: Any, offsets: Any, *_cache_hints: Any) -> Any:
    addresses, inside = _block(descriptor, offsets)
    is_nan = descriptor.padding == interpreter._ir.PADDING_OPTION.PAD_NAN
    padding = handle_of([np.nan if is_nan else 0], addresses.get_element_ty())
    padding.data = np.full(inside.data.shape, padding.data)
    block = builder.create_masked_load(addresses, inside, padding, is_volatile=False)
    if getattr(descriptor, "round_f32_to_tf32", False) and block.dtype == tl.float32:
        block.data = interpreter._round_f32_to_tf32(block.data)
    return block


def _store(builder: Any, descriptor: Any, value: TensorHandle, offsets: Any) -> None:
    addresses, inside = _block(descriptor, offsets)
    builder.create_masked_store(addresses, value, inside)


def _reduce(_: Any, kind: Any, descriptor: Any, value: TensorHandle, offsets: Any) -> None:
    addresses, inside = _block(descriptor, offsets)
    pointers.check(AccessKind.ATOMIC, addresses, inside)
    old = pointers.held(addresses, inside.data, value)
    new = _REDUCTIONS[kind.name](values_of(old), values_of(value))
    stored = handle_of(new, addresses.get_element_ty())
    interpreter._interpreter.store(addresses.data, stored.data, inside.data)


def install() -> None:
    InterpreterBuilder.create_descriptor_load = _load
    InterpreterBuilder.create_descriptor_store = _store
    InterpreterBuilder.create_descriptor_reduce = _reduce
    # Whether the GPU has the hardware is for the compiler to say.
    type(interpreter.interpreter_semantic)._has_native_tma = lambda _: True
