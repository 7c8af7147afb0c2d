"""The libdevice functions and one-line PTX that attention kernels use, computed exactly.

Any other raises NotImplementedError, which says that the kernel needs a GPU.
"""

import importlib
import re
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton.language as tl
from triton.language.extra import libdevice as portable
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from tritonbench_attn.emulator.repairs.floats import Array, handle_of, values_of

_SAME_IN_NUMPY = "tanh exp exp2 expm1 log log2 log10 log1p sqrt sin cos floor ceil rint trunc"
FUNCTIONS: dict[str, Callable[..., Array]] = {
    **{name: getattr(np, name) for name in _SAME_IN_NUMPY.split()},
    "pow": np.power,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "isnan": np.isnan,
    "isinf": np.isinf,
    "fdivide": np.divide,
    "ex2": np.exp2,
    "lg2": np.log2,
    "rcp": np.reciprocal,
}
_APPROXIMATION = re.compile(r"\s*(\w+)\.approx(?:\.ftz)?\.f32\s+\$0,\s*\$1;\s*")


def _compute(name: str, operands: list[TensorHandle], dtype: tl.dtype) -> TensorHandle:
    return handle_of(FUNCTIONS[name](*map(values_of, operands)), dtype.scalar)


def _extern(_: Any, _lib: str, _path: str, symbol: str, operands: Any, dtype: Any, *__: Any) -> Any:
    name = symbol.removeprefix("__nv_").removeprefix("fast_")
    for spelling in (name, name.removesuffix("f"), name.removesuffix("d")):
        if spelling in FUNCTIONS:
            return _compute(spelling, operands, dtype)
    raise NotImplementedError(f"libdevice's {symbol}")


def _inline_asm(_: Any, asm: str, _constraints: str, operands: Any, dtypes: Any, *__: Any) -> Any:
    if asm.startswith("griddepcontrol."):  # It orders launches, and these run in turn anyway.
        return SimpleNamespace(get_result=lambda _: handle_of([0], tl.int32))
    match = _APPROXIMATION.fullmatch(asm)
    if match is None or match[1] not in FUNCTIONS:
        raise NotImplementedError("inline assembly")
    result = _compute(match[1], operands, dtypes[0])
    return SimpleNamespace(get_result=lambda _: result)


def install() -> None:
    InterpreterBuilder.create_extern_elementwise = _extern
    InterpreterBuilder.create_inline_asm = _inline_asm
    # Triton 3.9 has these in place of the assembly `griddepcontrol`.
    InterpreterBuilder.create_grid_dependency_wait = lambda _: None
    InterpreterBuilder.create_grid_dependency_launch_dependents = lambda _: None
    cuda = importlib.import_module("triton.language.extra.cuda.libdevice")
    scope = interpreter._LangPatchScope()
    for module in (cuda, importlib.import_module("triton.language.extra.cuda")):
        interpreter._patch_builtin(module, interpreter.interpreter_builder, scope)
    # The portable module holds empty functions, which the compiler swaps for its target's.
    for name, function in vars(cuda).items():
        if callable(function) and hasattr(portable, name):
            setattr(portable, name, function)
