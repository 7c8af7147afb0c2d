"""Rewrites a kernel's Python, so that it has the meaning that the compiler gives it.

The interpreter would run it as Python. Here each construct whose meaning differs becomes a call
of a function in meanings.py.
"""

import ast
import inspect
import textwrap
from collections import Counter
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

from triton.runtime import interpreter

from tritonbench_attn.emulator.repairs import meanings
from tritonbench_attn.emulator.repairs.language import plain

_MEANINGS = "_meanings_in_triton"  # the name by which a rewritten kernel finds that module
_CONDITIONS = "_conditions_of_returns"  # a variable of a function that returns inside an `if`


def _call(helper: Callable[..., Any], *args: ast.expr) -> ast.Call:
    function = ast.Attribute(ast.Name(_MEANINGS, ast.Load()), helper.__name__, ast.Load())
    return ast.Call(function, list(args), [])


def _lazy(expression: ast.expr) -> ast.Lambda:
    return ast.Lambda(ast.arguments([], [], None, [], [], None, []), expression)


def _announcement(node: ast.stmt, place: ast.Constant) -> ast.stmt:
    """Returns a statement that tells the recorder that this one is about to run."""
    as_python = ast.Attribute(ast.Name(_MEANINGS, ast.Load()), "as_python", ast.Load())
    call = _call(meanings.at_line, place, as_python)
    return ast.Expr(
        call, lineno=node.lineno, end_lineno=node.lineno, col_offset=0, end_col_offset=0
    )


def _is_in_tl(node: ast.expr) -> bool:
    """Whether it is a name such as `tl.load`, which needs no help."""
    owner = node.value if isinstance(node, ast.Attribute) else None
    return isinstance(owner, ast.Name) and owner.id == "tl"


def _names(tree: ast.AST, context: type) -> Counter[str]:
    nodes = (node for node in ast.walk(tree) if isinstance(node, ast.Name))
    return Counter(node.id for node in nodes if isinstance(node.ctx, context))


def _is_if_with_return(node: ast.AST) -> bool:
    return isinstance(node, ast.If) and any(isinstance(x, ast.Return) for x in ast.walk(node))


class _Rewriter(ast.NodeTransformer):
    """Rewrites the body of one function."""

    def __init__(self, definition: ast.FunctionDef, function: FunctionType) -> None:
        self._function = f"{function.__module__}.{function.__qualname__}"
        self._file = function.__code__.co_filename
        self._reads = _names(definition, ast.Load)
        self._constants: set[str] = set()  # declared with a bare `name: tl.constexpr`
        self._has_early_return = any(map(_is_if_with_return, ast.walk(definition)))

    def rewrite(self, body: list[ast.stmt]) -> list[ast.stmt]:
        rewritten = [each for statement in body for each in self.visit(statement)]
        if self._has_early_return:
            start = ast.Assign([ast.Name(_CONDITIONS, ast.Store())], ast.List([], ast.Load()))
            rewritten.insert(0, ast.copy_location(start, body[0]))
        return rewritten

    def visit(self, node: Any) -> Any:
        rewritten = super().visit(node)
        if rewritten is not node:
            ast.copy_location(rewritten, node)
        if isinstance(node, ast.stmt):
            place = ast.Constant(f"{self._file}:{node.lineno}")
            return [_announcement(node, place), rewritten]
        return rewritten

    def _place(self, node: ast.stmt | ast.expr) -> ast.Constant:
        return ast.Constant(f"{self._function}:{node.lineno}:{node.col_offset}")

    def _assigned(self, target: ast.expr, value: ast.expr) -> ast.expr:
        if isinstance(target, ast.Name) and target.id in self._constants:
            return value
        if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple) and self._constants:
            pairs = zip(target.elts, value.elts, strict=False)
            return ast.Tuple([self._assigned(*pair) for pair in pairs], ast.Load())
        return _call(meanings.assigned, value)

    def visit_Assign(self, node: ast.Assign) -> ast.stmt:
        node.value = self._assigned(node.targets[0], self.visit(node.value))
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.stmt:
        is_constant = ast.unparse(node.annotation).endswith("constexpr")
        if node.value is None:
            if is_constant:
                self._constants.add(ast.unparse(node.target))
        elif is_constant:
            node.value = self.visit(node.value)
        else:
            node.value = self._assigned(node.target, self.visit(node.value))
        return node

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.stmt:
        if not isinstance(node.target, ast.Name):
            return node
        value = ast.BinOp(ast.Name(node.target.id, ast.Load()), node.op, self.visit(node.value))
        return ast.Assign([node.target], _call(meanings.assigned, value))

    def visit_NamedExpr(self, node: ast.NamedExpr) -> ast.expr:
        node.value = self._assigned(node.target, self.visit(node.value))
        return node

    def visit_If(self, node: ast.If) -> ast.stmt:
        is_enclosed, place = self._is_enclosed(node), self._place(node)
        self.generic_visit(node)
        if _is_if_with_return(node):
            node.test = _call(meanings.kept_in, ast.Name(_CONDITIONS, ast.Load()), node.test)
        node.test = _call(meanings.holds, node.test, place, ast.Constant(is_enclosed))
        if is_enclosed:
            for block in (node.body, node.orelse):
                leave = ast.Expr(_call(meanings.leave, place))
                block.append(ast.copy_location(leave, block[-1] if block else node))
        return node

    def _is_enclosed(self, node: ast.If) -> bool:
        """Whether the code after an `if` is the same whichever way it went, and never waits."""
        for each in ast.walk(node):
            is_helper_call = isinstance(each, ast.Call) and not _is_in_tl(each.func)
            if is_helper_call or isinstance(each, ast.Return | ast.While):
                return False
        reads_outside = self._reads - _names(node, ast.Load)
        return not reads_outside.keys() & _names(node, ast.Store).keys()

    def visit_Return(self, node: ast.Return) -> ast.stmt:
        self.generic_visit(node)
        if self._has_early_return and node.value:
            node.value = _call(meanings.returned, ast.Name(_CONDITIONS, ast.Load()), node.value)
        return node

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        self.generic_visit(node)
        sides = _lazy(node.body), _lazy(node.orelse)
        return _call(meanings.choose, node.test, self._place(node), *sides)

    def visit_While(self, node: ast.While) -> ast.stmt:
        self.generic_visit(node)
        node.test = _call(meanings.holds, node.test, self._place(node))
        return node

    def visit_For(self, node: ast.For) -> ast.stmt:
        self.generic_visit(node)
        if isinstance(loop := node.iter, ast.Call):
            node.iter = _call(meanings.indices, self._place(node), loop.func, *loop.args)
            node.iter.keywords = loop.keywords
            ast.copy_location(node.iter, loop)
        return node

    def visit_Assert(self, node: ast.Assert) -> ast.stmt:
        self.generic_visit(node)
        return ast.Expr(_call(meanings.require, node.test, node.msg or ast.Constant("")))

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        self.generic_visit(node)
        helper = meanings.both if isinstance(node.op, ast.And) else meanings.either
        result, *others = node.values
        for operand in others:
            result = _call(helper, result, _lazy(operand))
        return result

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        self.generic_visit(node)
        return _call(meanings.negated, node.operand) if isinstance(node.op, ast.Not) else node

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        self.generic_visit(node)
        if isinstance(node.ops[0], ast.Is | ast.IsNot):
            node.left = _call(plain, node.left)
            node.comparators = [_call(plain, each) for each in node.comparators]
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        if _is_in_tl(node) or not isinstance(node.ctx, ast.Load):
            return node
        self.generic_visit(node)
        if node.attr == "value":
            return _call(meanings.value_of, node.value)
        if node.attr != "type":
            node.value = _call(plain, node.value)
        return node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        if not _is_in_tl(node.func):
            node.func = _call(meanings.callee, node.func)
        return node


def _rewritten(rewriter: Any) -> FunctionType:
    """Returns a kernel's function, rewritten. Its lines keep their file and their numbers."""
    function = rewriter.fn
    lines, first_line = inspect.getsourcelines(function)
    definition: Any = ast.parse(textwrap.dedent("".join(lines))).body[0]
    ast.increment_lineno(definition, first_line - 1)
    definition.decorator_list = []
    definition.body = _Rewriter(definition, function).rewrite(definition.body)
    module = ast.fix_missing_locations(ast.Module([definition], []))
    constants = compile(module, function.__code__.co_filename, "exec").co_consts
    code = next(c for c in constants if isinstance(c, CodeType) and c.co_name == definition.name)

    scope = function.__globals__
    scope[_MEANINGS] = meanings
    if function.__closure__:
        scope = scope | dict(inspect.getclosurevars(function).nonlocals)
    rewritten = FunctionType(code, scope, function.__name__, function.__defaults__)
    rewritten.__kwdefaults__ = function.__kwdefaults__
    return rewritten


def install() -> None:
    interpreter.FunctionRewriter.rewrite_ast = _rewritten
