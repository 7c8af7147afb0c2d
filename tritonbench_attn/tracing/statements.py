"""Reads a source file's statements, and the conditions in each of them."""

import ast
import functools
import linecache
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tritonbench_attn.tracing.trace import Block, Condition, Formula, Line

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_OWN_SCOPES = (ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_TILING_FUNCTIONS = ("cdiv", "ceil_div", "ceildiv")


@dataclass(frozen=True)
class Tiling:
    """A term that cuts a size into tiles, as `cdiv(size, tile)` does."""

    size: ast.expr
    tile: ast.expr


TermSource = ast.expr | Tiling


@dataclass(frozen=True, eq=False)
class Statement:
    line: Line
    followers: tuple[Block, ...]  # where the code can go on from it
    conditions: dict[Condition, list[TermSource]]


@functools.cache
def statements_in(file: str) -> dict[int, Statement]:
    """Returns the statement that each line of a function belongs to."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:  # it has been edited since it was imported
        return {}
    by_line: dict[int, Statement] = {}
    for function in ast.walk(tree):
        if isinstance(function, ast.FunctionDef):
            # A remembered function runs in whichever trial comes first, which must steer nothing.
            is_remembered = any("cache" in ast.unparse(each) for each in function.decorator_list)
            _add_block(function.body, file, by_line, has_conditions=not is_remembered)
    return by_line


def _add_block(
    block: Sequence[ast.stmt], file: str, by_line: dict[int, Statement], *, has_conditions: bool
) -> None:
    nodes = list(filter(_does_something, block))
    for index, node in enumerate(nodes):
        line, inner = Line(file, _first_line(node)), _blocks_in(node)
        followers = filter(None, (_block_of(each, file) for each in (*inner, nodes[index + 1 :])))
        is_check = isinstance(node, ast.Assert) or (isinstance(node, ast.If) and _raises(node.body))
        conditions = dict(_conditions_in(node, line)) if has_conditions and not is_check else {}
        statement = Statement(line, tuple(followers), conditions)
        for number in range(line.number, _end_of_header(node) + 1):
            by_line.setdefault(number, statement)
        for each in inner:
            _add_block(each, file, by_line, has_conditions=has_conditions)


def _does_something(node: ast.stmt) -> bool:
    is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    is_declaration = isinstance(node, ast.AnnAssign) and node.value is None
    return not (
        is_docstring or is_declaration or isinstance(node, ast.Pass | ast.Global | ast.Nonlocal)
    )


def _first_line(node: ast.stmt) -> int:
    return min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))


def _end_of_header(node: ast.stmt) -> int:
    """Returns the last line of a statement, less the blocks inside it."""
    if body := node.cases[0].body if isinstance(node, ast.Match) else getattr(node, "body", None):
        return max(node.lineno, _first_line(body[0]) - 1)
    return node.end_lineno or node.lineno


def _blocks_in(node: ast.stmt) -> list[list[ast.stmt]]:
    if isinstance(node, _DEFINITIONS):  # a function's body is read on its own
        return []
    blocks = [getattr(node, name, []) for name in ("body", "orelse", "finalbody")]
    clauses = [*getattr(node, "handlers", ()), *getattr(node, "cases", ())]
    return [*blocks, *(clause.body for clause in clauses)]


def _block_of(block: Sequence[ast.stmt], file: str) -> Block | None:
    """Returns the lines of these statements, unless they do nothing but refuse a call."""
    nodes = list(filter(_does_something, block))
    if not nodes or _raises(nodes):
        return None
    return Block(Line(file, _first_line(nodes[0])), nodes[-1].end_lineno or nodes[-1].lineno)


def _raises(block: Sequence[ast.stmt]) -> bool:
    return isinstance(block[-1], ast.Raise)


def _conditions_in(node: ast.stmt, line: Line) -> Iterator[tuple[Condition, list[TermSource]]]:
    tests = [node.test] if isinstance(node, ast.If | ast.While) else []
    pending = [] if isinstance(node, _DEFINITIONS) else list(ast.iter_child_nodes(node))
    while pending:
        each = pending.pop()
        if isinstance(each, (ast.stmt, ast.excepthandler, ast.match_case, *_OWN_SCOPES)):
            continue
        if isinstance(each, ast.IfExp):
            tests.append(each.test)
        if isinstance(each, ast.BoolOp | ast.Compare) or each in tests:
            terms: list[TermSource] = []
            formula = Formula("and", (_formula_of(each, terms),))
            yield Condition(line, ast.unparse(each), formula), terms
            continue
        if tiling := _tiling_of(each):
            yield Condition(line, ast.unparse(each), Formula("and", (0,))), [tiling]
        pending += ast.iter_child_nodes(each)


def _formula_of(node: ast.AST, terms: list[TermSource]) -> Formula | int:
    """Returns how an expression joins its terms, and adds those to the list."""
    match node:
        case ast.BoolOp(op, values):
            parts = tuple(_formula_of(value, terms) for value in values)
            return Formula("and" if isinstance(op, ast.And) else "or", parts)
        case ast.UnaryOp(ast.Not(), operand):
            return Formula("not", (_formula_of(operand, terms),))
        case ast.Compare(left, [_, _, *_] as ops, rights):  # a < b < c
            links = zip([left, *rights], ops, rights, strict=False)
            chain = [ast.Compare(a, [op], [b]) for a, op, b in links]
            return Formula("and", tuple(_formula_of(link, terms) for link in chain))
        case ast.Compare(left, [ast.NotIn()], rights):
            return Formula("not", (_formula_of(ast.Compare(left, [ast.In()], rights), terms),))
        case ast.Compare(left, [ast.In()], [ast.Tuple(items) | ast.List(items) | ast.Set(items)]):
            tests = [ast.Compare(left, [ast.Eq()], [item]) for item in items]
            return Formula("or", tuple(_formula_of(test, terms) for test in tests))
        case ast.Compare(ast.Tuple(lefts), [ast.Eq()], [ast.Tuple(rights)]):
            tests = [ast.Compare(a, [ast.Eq()], [b]) for a, b in zip(lefts, rights, strict=False)]
            return Formula("and", tuple(_formula_of(test, terms) for test in tests))
    assert isinstance(node, ast.expr)
    terms.append(node)
    return len(terms) - 1


def _tiling_of(node: ast.AST) -> Tiling | None:
    match node:
        case ast.BinOp(size, ast.FloorDiv() | ast.Mod(), tile):
            return Tiling(size, tile)
        case ast.Call(ast.Name(name) | ast.Attribute(attr=name), [size, tile]):
            return Tiling(size, tile) if name in _TILING_FUNCTIONS else None
        case ast.Call(ast.Name("range") | ast.Attribute(attr="range"), [_, size, tile]):
            return Tiling(size, tile)
    return None
