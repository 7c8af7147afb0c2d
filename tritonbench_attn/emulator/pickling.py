"""Sends `@triton.jit` functions by value, to a process that may compile or interpret them."""

import ast
import functools
import inspect
import linecache
import textwrap
from types import FunctionType
from typing import Any

_KERNELS = ("JITFunction", "InterpretedFunction")
_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "noinline")


def reduce_kernel(value: Any) -> tuple[Any, ...] | None:
    """Reduces a kernel for a pickler's `reducer_override`. Returns None for other values."""
    kind = type(value)
    if kind.__module__ == "torch" and kind.__name__ in ("finfo", "iinfo"):  # as in a default
        return _limits, (kind.__name__, value.dtype)
    is_kernel = kind.__name__ in _KERNELS
    if not kind.__module__.startswith("triton.") or not (
        is_kernel or kind.__name__ == "ConstexprFunction"
    ):
        return None
    fn, given = value.fn, getattr(value, "kwargs", None) or vars(value)
    # A copy has no name to be imported by.
    copy = FunctionType(fn.__code__, fn.__globals__, fn.__name__, fn.__defaults__, fn.__closure__)
    copy.__annotations__ = fn.__annotations__
    options = {name: given[name] for name in _OPTIONS} if is_kernel else None
    file = fn.__code__.co_filename
    return _decorated, (copy, _scope(fn), file, linecache.getlines(file), options)


def _limits(kind: str, dtype: str) -> Any:
    import torch

    return getattr(torch, kind)(getattr(torch, dtype))


@functools.cache
def definition_of(fn: Any) -> ast.FunctionDef:
    """Parses a function's source, without its decorators. Callers must not change the tree."""
    definition = ast.parse(textwrap.dedent(inspect.getsource(fn))).body[0]
    assert isinstance(definition, ast.FunctionDef)
    definition.decorator_list = []
    return definition


def _scope(fn: Any) -> dict[str, Any]:
    """Returns the globals that a kernel's source names, as annotations are not in its bytecode."""
    names = {node.id for node in ast.walk(definition_of(fn)) if isinstance(node, ast.Name)}
    names -= set(fn.__code__.co_varnames)
    return {name: fn.__globals__[name] for name in sorted(names & fn.__globals__.keys())}


def _decorated(
    fn: Any, scope: dict[str, Any], file: str, lines: list[str], options: dict[str, Any] | None
) -> Any:
    import triton

    fn.__globals__.update(scope)
    fn.__code__ = fn.__code__.replace(co_filename=file)  # which cloudpickle may have dropped
    linecache.cache[file] = (len(lines), None, lines, file)  # Triton reads a kernel's source
    return triton.constexpr_function(fn) if options is None else triton.jit(fn, **options)
