"""Runs Triton's front end alone, which turns a kernel into IR and makes most of its errors.

The variants of a kernel call mostly the same helpers with the same types. A helper that has been
accepted once is not generated again, since only the type of its result matters to its caller.
"""

import contextlib
import dataclasses
from collections.abc import Hashable
from typing import Any
from unittest import mock

import triton.language as tl
from triton._C.libtriton import ir
from triton.compiler.code_generator import CodeGenerator

_call_helper = CodeGenerator.call_JitFunction
_result_types: dict[Hashable, Any] = {}  # of the calls that have been accepted


def require_accepted(source: Any, backend: Any, options: Any) -> None:
    """Raises what the front end raises. An error is never the work of a shortcut."""
    with contextlib.suppress(Exception):
        _generate_with_shortcuts(source, backend, options)
        return
    _generate(source, backend, options)


def _generate(source: Any, backend: Any, options: Any) -> None:
    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    functions = backend.get_codegen_implementation(options)
    source.make_ir(backend.target, options, functions, backend.get_module_map(), context)


def _generate_with_shortcuts(source: Any, backend: Any, options: Any) -> None:
    # The checks for overflow take a seventh of the time, and cannot fail to compile.
    options = dataclasses.replace(options, sanitize_overflow=False)
    setting = repr(dataclasses.replace(options, num_warps=1, num_stages=1))
    generated: dict[Hashable, Any] = {}

    def call(generator: Any, helper: Any, args: Any, kwargs: Any, **rest: Any) -> Any:
        key = (setting, helper, _key(list(args)), tuple(kwargs), _key(list(kwargs.values())))
        if key in _result_types:
            return _any_value(_result_types[key], generator.builder)
        result = _call_helper(generator, helper, args, kwargs, **rest)
        if isinstance(result, tl.core.base_value):
            generated[key] = result.type
        return result

    with mock.patch.object(CodeGenerator, "call_JitFunction", call):
        _generate(source, backend, options)
    _result_types.update(generated)  # only now, as the whole module is verified last


def _key(value: Any) -> tuple[Any, ...]:
    """Returns all that a helper can see of an argument."""
    if isinstance(value, tl.constexpr):
        return _key(value.value)
    if isinstance(value, tl.tuple):
        return tuple(value.type.fields or ()), *map(_key, value.values)
    if isinstance(value, tuple | list):
        return getattr(value, "_fields", ()), *map(_key, value)
    if isinstance(value, tl.tensor):
        return tl.tensor, value.type.name
    if isinstance(value, tl.core.tensor_descriptor_base):
        return type(value), value.block_type.name
    if isinstance(value, tl.dtype):
        return tl.dtype, value.name
    return type(value), value  # An aggregate equals only itself, so it is never found again.


def _any_value(kind: Any, builder: Any) -> Any:
    types: list[Any] = []
    kind._flatten_ir_types(builder, types)
    return kind._unflatten_ir([builder.create_poison(each) for each in types], 0)[0]
