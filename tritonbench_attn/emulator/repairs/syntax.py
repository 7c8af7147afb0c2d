"""Python syntax that the compiler gives a meaning of its own, and the interpreter runs as Python.

A loop's index is a tensor, and `and`, `or`, `min` and `max` act on each element of a block.
"""

import ast
import functools
import inspect
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from tritonbench_attn.emulator.repairs.fast_paths import tensor_of


def _indices(make_range: Callable[..., range], *bounds: Any, **hints: Any) -> Iterator[tl.tensor]:
    wide = any(isinstance(bound, tl.tensor) and bound.dtype.is_int64() for bound in bounds)
    dtype, storage = (tl.int64, np.int64) if wide else (tl.int32, np.int32)
    for index in make_range(*bounds, **hints):
        yield tensor_of(np.array([index], storage), dtype, ())


def _is_block(value: Any) -> bool:
    return isinstance(value, tl.tensor) and bool(value.type.is_block())


def _and(left: Any, right: Callable[[], Any]) -> Any:
    return left.logical_and(right()) if _is_block(left) else left and right()


def _or(left: Any, right: Callable[[], Any]) -> Any:
    return left.logical_or(right()) if _is_block(left) else left or right()


def _extreme(function: Callable[..., Any], *operands: Any) -> Any:
    # A module may have its own `max`, as triton.language does.
    if function not in (min, max) or not any(isinstance(x, tl.tensor) for x in operands):
        return function(*operands)
    return functools.reduce(tl.minimum if function is min else tl.maximum, operands)


def _function(function: Any) -> Any:
    """Makes a builtin callable under another name, as after `exp = tl.exp` at import."""
    if type(function) is FunctionType and tl.core.is_builtin(function):
        return functools.partial(function, _semantic=interpreter.interpreter_semantic)
    return function


def _with_closure(execute: Callable[..., Any]) -> Callable[..., Any]:
    """Lets a kernel that is defined inside a function use that function's variables."""

    def execute_with_closure(rewriter: Any, tree: ast.Module) -> Any:
        kernel, fn = execute(rewriter, tree), rewriter.fn
        if not fn.__closure__:
            return kernel
        scope = kernel.__globals__ | dict(inspect.getclosurevars(fn).nonlocals)
        enclosed = FunctionType(kernel.__code__, scope, kernel.__name__, kernel.__defaults__)
        enclosed.__annotations__ = kernel.__annotations__
        return enclosed

    return execute_with_closure


def _call(helper: Callable[..., Any], args: list[ast.expr], keywords: Any = ()) -> ast.Call:
    return ast.Call(ast.Name(f"_interpreted{helper.__name__}", ast.Load()), args, list(keywords))


class _Rewriter(interpreter.ASTTransformer):  # type: ignore[misc]
    def visit_Assign(self, node: ast.Assign) -> Any:
        node.value = self.visit(node.value)
        return super().visit_Assign(node)

    def visit_For(self, node: ast.For) -> ast.For:
        self.generic_visit(node)
        loop = node.iter
        if isinstance(loop, ast.Call) and ast.unparse(loop.func).split(".")[-1] == "range":
            node.iter = _call(_indices, [loop.func, *loop.args], loop.keywords)
        return node

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        self.generic_visit(node)
        helper = _and if isinstance(node.op, ast.And) else _or
        result, *others = node.values
        for operand in others:
            lazy = ast.Lambda(ast.arguments([], [], None, [], [], None, []), operand)
            result = _call(helper, [result, lazy])
        return result

    def visit_Call(self, node: ast.Call) -> ast.Call:
        self.generic_visit(node)
        if isinstance(node.func, ast.Name) and node.func.id in ("min", "max") and not node.keywords:
            return _call(_extreme, [node.func, *node.args])
        if not ast.unparse(node.func).startswith("tl."):
            node.func = _call(_function, [node.func])
        return node


def install() -> None:
    # The interpreter copies its own globals into those of each kernel that it rewrites.
    for helper in (_indices, _and, _or, _extreme, _function):
        setattr(interpreter, f"_interpreted{helper.__name__}", helper)
    rewriter = interpreter.FunctionRewriter
    rewriter.ast_transformer = _Rewriter()
    rewriter._compile_and_exec = _with_closure(rewriter._compile_and_exec)
