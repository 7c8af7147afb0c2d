"""Reads the terms of a condition in a running frame, without running any of the kernel's code.

Python's `eval` would call properties and tensor operators, which could change a trial's result.
"""

import ast
import inspect
import operator
from collections.abc import Callable
from types import FrameType, MemberDescriptorType
from typing import Any

import torch

from tritonbench_attn.tracing.statements import TermSource, Tiling
from tritonbench_attn.tracing.trace import IN_TILES, OPERATORS, Comparison, Term

_SIGNS = {ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.Eq: "==", ast.NotEq: "!="}
_ARITHMETIC: dict[type, Callable[[int, int], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "min": min,
    "max": max,
    "int": int,
    "cdiv": lambda size, tile: -(-size // tile),
}
_PLAIN = (int, float, str, type(None), torch.dtype)
_OF_A_TENSOR = ("shape", "ndim", "dtype", "requires_grad", "is_cuda")
_TENSOR_METHODS = ("size", "dim", "numel", "is_contiguous")


class _UnreadableError(Exception):
    pass


class Peeker:
    """`plain` turns the values of another language, such as Triton's constants, into Python's."""

    def __init__(self, frame: FrameType, plain: Callable[[Any], Any]) -> None:
        self._scopes, self._plain = (frame.f_locals, frame.f_globals), plain

    def term(self, source: TermSource) -> Term:
        try:
            with torch._C.DisableTorchFunction():
                return self._term(source)
        except (
            _UnreadableError,
            LookupError,
            AttributeError,
            ArithmeticError,
            TypeError,
            ValueError,
        ):
            return None  # as when an earlier term of the condition guards this one

    def _term(self, source: TermSource) -> Term:
        match source:
            case Tiling(size, tile):
                return Comparison(self._number(size), IN_TILES, self._number(tile))
            case ast.Compare(left, [ast.Is() | ast.IsNot() as op], [right]):
                return (self._value(left) is self._value(right)) == isinstance(op, ast.Is)
            case ast.Compare(left, [ast.In()], [right]):
                choices = _of_type(self._value(right), tuple, list, set, frozenset, dict, range)
                return _of_type(self._value(left), *_PLAIN) in choices
            case ast.Compare(left, [op], [right]):
                return self._compared(left, _SIGNS[type(op)], self._value(right))
        value = _of_type(self._value(source), *_PLAIN, tuple, list)
        return self._compared(source, "!=", 0) if type(value) is int else bool(value)

    def _compared(self, node: ast.expr, sign: str, right: Any) -> Term:
        left = _of_type(self._value(node), *_PLAIN)
        if type(left) is not int or type(right) is not int:
            return bool(OPERATORS[sign](left, _of_type(right, *_PLAIN)))
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod):
            return Comparison(self._number(node.left), sign, right, self._number(node.right))
        return Comparison(left, sign, right)

    def _number(self, node: ast.expr) -> int:
        number: int = _of_type(self._value(node), int)
        return number

    def _value(self, node: ast.expr) -> Any:
        return self._plain(self._raw_value(node))

    def _raw_value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                own, shared = self._scopes
                return own[name] if name in own else shared[name]
            case ast.Attribute(owner, name):
                return _attribute(self._value(owner), name)
            case ast.Subscript(owner, index):
                items = _of_type(self._value(owner), tuple, list, dict)
                key = _of_type(self._value(index), int, str)
                return items.get(key) if isinstance(items, dict) else items[key]
            case ast.UnaryOp(ast.USub(), operand):
                return -self._number(operand)
            case ast.BinOp(left, op, right):
                return _ARITHMETIC[type(op)](self._number(left), self._number(right))
            case ast.Call(ast.Name("len"), [items]):
                return len(_of_type(self._value(items), tuple, list, torch.Tensor))
            case ast.Call(ast.Attribute(owner, name), args, []) if name in _TENSOR_METHODS:
                tensor = _of_type(self._value(owner), torch.Tensor)
                return getattr(torch.Tensor, name)(tensor, *map(self._number, args))
            case ast.Call(ast.Name(name) | ast.Attribute(attr=name), args, []):
                return _FUNCTIONS[name](*map(self._number, args))
        raise _UnreadableError


def _attribute(owner: Any, name: str) -> Any:
    if isinstance(owner, torch.Tensor) and name in _OF_A_TENSOR:
        return getattr(owner, name)
    stored = inspect.getattr_static(owner, name)
    if isinstance(stored, MemberDescriptorType) or name in getattr(type(owner), "_fields", ()):
        return getattr(owner, name)
    if hasattr(type(stored), "__get__"):  # a property or a method
        raise _UnreadableError
    return stored


def _of_type(value: Any, *types: type) -> Any:
    if not isinstance(value, types):
        raise _UnreadableError
    return value
