"""Says which launches of a kernel are the same to the compiler, so that one stands for all.

Compiling every specialisation would take longer than all the trials. Launches are of one variant
if they differ only in their sizes and alignment, and take the same branches (see branches.py).
"""

import ast
import contextlib
import functools
import hashlib
import re
from collections.abc import Callable
from types import CodeType
from typing import Any

import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITCallable

from tritonbench_attn.emulator.pickling import definition_of
from tritonbench_attn.emulator.repairs import sending
from tritonbench_attn.emulator.repairs.call import CONSTANT, Argument, Call

_SMALLEST_SIZE = 16  # Smaller integers are often modes, and no tile that small suits every dot.


def exact_key(call: Call) -> str:
    """Returns a key for all that the front end is given, except alignment, which it ignores."""
    return _key(call, call.map(_exactly))


def variant_key(call: Call) -> str:
    """Returns a key for the call's variant, as far as that is known before it runs."""
    return _key(call, call.map(_without_sizes), _foreseen_branches(call))


def tile_key(call: Call) -> str:
    """Returns a key for what decides a call's shared memory: its tiles, switches and tensors.

    It leaves out the scalars, and which float a tensor holds, or few calls would share a compile.
    """
    switches = {
        name: value if _is_tile(value) else _constant(value, _kind_of_number)
        for name, value in _constants(call).items()
        if "constexpr" in str(call.kernel.fn.__annotations__.get(name))
    }
    tensors = [(each.name, layout) for each in call.arguments if (layout := _layout(each))]
    return _key(call, switches, _foreseen_branches(call), tensors, sorted(call.options.items()))


def _layout(argument: Argument) -> Any:
    """Returns what decides whether loads from a tensor are pipelined, and how much they hold."""
    if argument.type.startswith("tensordesc"):
        return argument.type.replace("bf16", "fp16")
    if not argument.type.startswith("*"):
        return None
    strides = argument.value.stride() if hasattr(argument.value, "stride") else ()
    return tl.str_to_ty(argument.type, None).element_ty.itemsize, strides[-1:] in ((), (1,))


def _key(call: Call, *parts: object) -> str:
    options = sorted((name, _validity(name, value)) for name, value in call.options.items())
    text = repr((sending.pack_function(call.kernel).digest, options, parts))
    return hashlib.sha256(text.encode()).hexdigest()


def _validity(option: str, value: Any) -> Any:
    """Returns all that the front end asks of an option."""
    if option == "num_warps" and type(value) is int:
        return value > 0 and value.bit_count() == 1
    return "int" if option == "num_stages" and type(value) is int else value


def _exactly(argument: Argument) -> Any:
    return _constant(argument.value, repr) if argument.type == CONSTANT else argument.type


def _without_sizes(argument: Argument) -> Any:
    if argument.type == CONSTANT:
        return _constant(argument.value, _kind_of_number)
    return re.sub(r"\b\d+\b", "size", argument.type)  # as in tensordesc<bf16[64, 128]>


def _kind_of_number(number: float) -> str:
    if isinstance(number, float):
        return "float"
    if abs(number) < _SMALLEST_SIZE:
        return repr(number)
    return "int32" if abs(number) < 2**31 else "wide int"


def _constant(value: Any, describe_number: Callable[[Any], str]) -> Any:
    if isinstance(value, tl.constexpr):
        return _constant(value.value, describe_number)
    if isinstance(value, tuple):
        items = [_constant(item, describe_number) for item in value]
        return getattr(value, "_fields", None), items
    if type(value) in (int, float):
        return describe_number(value)
    if value is None or type(value) in (bool, str, tl.dtype):
        return repr(value)
    if isinstance(value, InterpretedFunction | JITCallable):
        return sending.pack_function(value).digest
    return sending.pack(value).digest


def _is_tile(value: object) -> bool:
    return type(value) is int and value >= _SMALLEST_SIZE and value.bit_count() == 1


def _constants(call: Call) -> dict[str, Any]:
    types = (kind for kind, _ in call.specialization)
    pairs = zip(call.values.items(), types, strict=True)
    return {name: value for (name, value), kind in pairs if kind == CONSTANT}


def _foreseen_branches(call: Call) -> list[bool | None]:
    """Evaluates the conditions that name only constants, such as `HEAD_DIM > 128`.

    The compiler meets these even inside a loop or a branch that this launch never enters. In a
    helper, a name is taken for the kernel's constant of that name: at worst that adds a variant.
    """
    constants = _constants(call)
    outcomes: list[bool | None] = []
    for condition, scope in _conditions(call.kernel):
        outcomes.append(None)
        with contextlib.suppress(Exception):
            outcomes[-1] = bool(eval(condition, scope, constants))
    return outcomes


@functools.cache
def _conditions(kernel: Any) -> list[tuple[CodeType, dict[str, Any]]]:
    """Compiles each condition that names a parameter and calls nothing, with its constants."""
    conditions = []
    for function in sending.pack_function(kernel).functions:
        scope = {n: v for n, v in function.__globals__.items() if isinstance(v, tl.constexpr)}
        for test in filter(None, map(_test_of, ast.walk(definition_of(function)))):
            nodes = list(ast.walk(test))
            names = {node.id for node in nodes if isinstance(node, ast.Name)} - scope.keys()
            has_call = any(isinstance(node, ast.Call) for node in nodes)
            if names and names <= set(kernel.arg_names) and not has_call:
                conditions.append((compile(ast.Expression(test), "<condition>", "eval"), scope))
    return conditions


def _test_of(node: ast.AST) -> ast.expr | None:
    if isinstance(node, ast.If | ast.IfExp):
        return node.test
    if isinstance(node, ast.Call) and getattr(node.func, "attr", None) == "static_assert":
        return node.args[0] if node.args else None
    return None
