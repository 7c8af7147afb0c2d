"""What a function's code says: which names it uses, which it writes, and what it does."""

import ast
import dis
import functools
import inspect
import sys
import textwrap
import tokenize
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType

_MUTATORS = {"add", "append", "clear", "extend", "insert", "pop", "popitem", "setdefault", "update"}
_PYTEST = "@pytest_ar"  # the name by which a rewritten `assert` calls pytest


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def names_in(code: CodeType) -> set[str]:
    """Returns the code's globals and attributes, and its strings, which `getattr` may be given."""
    names: set[str] = set()
    for part in _nested(code):
        names.update(part.co_names, (text for text in part.co_consts if isinstance(text, str)))
    return names


def imports_something(code: CodeType) -> bool:
    steps = (step for part in _nested(code) for step in dis.get_instructions(part))
    return any(step.opname == "IMPORT_NAME" for step in steps)


def behaviour(code: CodeType) -> tuple[object, ...]:
    """Returns all of the code but its place in its file."""
    arguments = (code.co_argcount, code.co_kwonlyargcount, code.co_varnames, code.co_flags)
    return code.co_code, code.co_consts, code.co_names, code.co_exceptiontable, arguments


def names_written_by(function: FunctionType) -> set[str]:
    """Returns the variables, attributes and keys that a function keeps between calls."""
    if function.__name__ in ("__init__", "__post_init__"):
        return set()
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function.__code__))).body[0]
    except (OSError, SyntaxError, IndexError, tokenize.TokenError):
        return set()
    # The source of a lambda is its whole statement, and an edited file may have other lines there.
    if not (isinstance(tree, ast.FunctionDef) and tree.name == function.__code__.co_name):
        return set()
    names: set[str] = set()
    targets: list[ast.expr] = []
    for node in ast.walk(tree):
        match node:
            case ast.Global() | ast.Nonlocal():
                names.update(node.names)
            case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
                targets.append(node)
            case ast.Call(func=ast.Attribute(value=owner, attr=method)) if method in _MUTATORS:
                targets.append(owner)
    local = set(function.__code__.co_varnames) - {"self", "cls"}
    for target in targets:
        path = _path_of(target)
        if path and path[0] not in local:
            names.add(path[-1])
    return names


def _path_of(node: ast.expr) -> list[str]:
    """Returns a, b and c for `a.b["c"][key]`, or nothing unless it starts with a name."""
    match node:
        case ast.Name(id=name):
            return [name]
        case (
            ast.Attribute(value=owner, attr=name)
            | ast.Subscript(value=owner, slice=ast.Constant(value=str(name)))
        ):
            path = _path_of(owner)
            return [*path, name] if path else []
        case ast.Subscript(value=owner):
            return _path_of(owner)
    return []


def without_pytest(function: FunctionType) -> CodeType:
    """Returns a function's code without pytest's rewriting of its `assert`s."""
    code = function.__code__
    return (_code_in_file(function) or code) if _PYTEST in names_in(code) else code


def is_edited(function: FunctionType) -> bool:
    """Whether its file no longer has it at the same lines. A notebook's cell has no file."""
    return Path(function.__code__.co_filename).is_file() and not _code_in_file(function)


def _code_in_file(function: FunctionType) -> CodeType | None:
    code = function.__code__
    try:
        text = Path(code.co_filename).read_bytes()
        plain = _compiled(text)
    except (OSError, SyntaxError):
        return None
    key = code.co_qualname, code.co_firstlineno
    as_imported = plain
    if _PYTEST in names_in(code):
        as_imported = _compiled(text, getattr(function.__globals__["__loader__"], "config", None))
    return plain[key] if as_imported.get(key) == code else None


@functools.lru_cache(maxsize=16)
def _compiled(text: bytes, pytest_config: object = None) -> dict[tuple[str, int], CodeType]:
    """Compiles a file, and returns each function's code by its name and its first line."""
    tree = ast.parse(text)
    if pytest_config:
        sys.modules["_pytest.assertion.rewrite"].rewrite_asserts(tree, text, None, pytest_config)
    module = compile(tree, "", "exec", dont_inherit=True)
    return {(code.co_qualname, code.co_firstlineno): code for code in _nested(module)}
