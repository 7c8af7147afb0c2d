"""Loads what users name as `path/to/file.py:function` or `package.module:function`."""

import ast
import importlib
import importlib.util
import inspect
import itertools
import linecache
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from tritonbench_attn.errors import VIRTUAL_GPU_HINT, UsageError, summarize, unknown
from tritonbench_attn.problem import Source, digest
from tritonbench_attn.user_code.frames import is_users

FILE_MODULE_PREFIX = "_user_"
_HARNESS = Path(__file__).resolve().parents[1]


def load_module(location: str) -> ModuleType:
    """Imports a file or a module, once in a process."""
    try:
        if is_file(location):
            return _load_file(Path(location).expanduser().resolve())
        allow_imports_from(Path.cwd())
        return importlib.import_module(location)
    except (Exception, SystemExit) as error:
        message = f"cannot import {location}: {summarize(error)}"
        if line := _failing_line(error):
            message += f", at {line}"
        if re.search(r"(?i)\b(lib)?cuda\b(?!/)|NVIDIA driver", str(error)):
            message += f"; without a GPU, {VIRTUAL_GPU_HINT}"
        raise UsageError(message) from error


def load_function(spec: str) -> Callable[..., Any]:
    location, name = split_spec(spec)
    module = load_module(location)
    found: Any = module
    for attribute in name.split("."):
        if not hasattr(found, attribute):
            names = [n for n in dir(found) if not n.startswith("_") and callable(getattr(found, n))]
            raise UsageError(f"{location}: {unknown('function', attribute, names)}")
        found = getattr(found, attribute)
    if not callable(found):
        raise UsageError(f"{spec} is a {type(found).__name__}, not a function")
    function: Callable[..., Any] = found
    return function


def split_spec(spec: str) -> tuple[str, str]:
    location, _, name = spec.rpartition(":")
    if not location or not name:
        raise UsageError(f"expected file.py:function or package.module:function, not {spec!r}")
    return location, name


def name_and_target(spec: str) -> tuple[str | None, str]:
    """Splits a --kernel, `[NAME=]location:function`, at its equals sign."""
    renamed = re.fullmatch(r"(\w[\w.+-]*)=(.+)", spec)
    return (renamed[1], renamed[2]) if renamed else (None, spec)


def kernel_location(spec: str) -> str:
    return split_spec(name_and_target(spec)[1])[0]


def absolute(spec: str) -> str:
    """Gives `file:name` its file's whole path. A module's name is left as it is."""
    location, _, name = spec.rpartition(":")
    path = Path(location).expanduser()
    return f"{path.absolute()}:{name}" if path.is_file() else spec


def portable_location(location: str) -> str:
    """Returns where a loaded file or module can be found from any folder."""
    file = Path(getattr(load_module(location), "__file__", None) or "")
    is_local = file.is_relative_to(Path.cwd()) and not is_installed(file)
    return str(file) if file.suffix == ".py" and (is_file(location) or is_local) else location


def function_source(spec: str) -> Source:
    """Makes a user's mask or score function part of a case, with a digest of its code."""
    load_function(spec)
    location, name = split_spec(spec)
    module = load_module(location)
    try:
        text = inspect.getsource(module)
        helpers = [file.read_bytes() for file in _helper_files(Path(inspect.getfile(module)))]
    except (OSError, TypeError, SyntaxError) as error:
        raise UsageError(f"cannot read the source of {spec}: {summarize(error)}") from error
    return Source(spec, digest(b"\0".join([f"{name}\n{text}".encode(), *helpers])))


def is_file(location: str) -> bool:
    return location.endswith(".py") or "/" in location


def is_installed(path: Path) -> bool:
    """Whether it belongs to a Python environment, which may lie inside a project."""
    in_python = any(path.is_relative_to(Path(p, "lib")) for p in (sys.prefix, sys.base_prefix))
    return in_python or not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


def _load_file(path: Path) -> ModuleType:
    name = f"{FILE_MODULE_PREFIX}{digest(bytes(path))}"
    if name in sys.modules:
        return sys.modules[name]
    if not path.is_file():
        raise FileNotFoundError("no such file")
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise ImportError("not a Python file")
    allow_imports_from(path.parent)
    allow_imports_from(Path.cwd())
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        # Not exec_module: its bytecode cache misses an edit made within the same second.
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    except BaseException as error:
        del sys.modules[name]
        root = _import_root(path)
        if not isinstance(error, ImportError) or root == path.parent:
            raise
        allow_imports_from(root)  # it is part of a package, and imports other parts
        dotted = ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
        module = importlib.import_module(dotted)
        if Path(module.__file__ or "").resolve() != path:
            raise ImportError(f"{dotted} is also installed, at {module.__file__}") from error
        sys.modules[name] = module
    return module


def _import_root(file: Path) -> Path:
    """Returns the folder that holds the file's outermost package, or else the file itself."""
    return next(folder for folder in file.parents if not (folder / "__init__.py").exists())


def _failing_line(error: BaseException) -> str | None:
    """Returns `file:number: code` for the innermost line of the user's that led to the error."""
    places = [
        (Path(frame.f_code.co_filename), number)
        for frame, number in traceback.walk_tb(error.__traceback__)
        if is_users(frame)
    ]
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        places.append((Path(error.filename), error.lineno))  # it never ran, so it has no frame
    places = [(file, number) for file, number in places if file.is_file()]
    if not places:
        return None
    own = [(file, number) for file, number in places if not is_installed(file)]
    file, number = (own or places)[-1]
    linecache.checkcache(str(file))
    code = linecache.getline(str(file), number).strip()
    shown = file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file
    return f"{shown}:{number}: {code[:200]}"


def _helper_files(file: Path) -> list[Path]:
    """Lists the user's files that this one imports, directly or through one another."""
    found = [file.resolve()]
    for importer in found:  # which grows on the way
        for imported in _imported_files(importer):
            is_library = is_installed(imported) or imported.is_relative_to(_HARNESS)
            if imported not in found and not is_library:
                found.append(imported)
    return found[1:]


def _imported_files(file: Path) -> Iterator[Path]:
    """Yields the files near this one that its import statements name, even inside functions."""
    nearby = [file.parent, _import_root(file), Path.cwd()]
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            folders, modules = nearby, [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            folders = list(file.parents[node.level - 1 : node.level]) if node.level else nearby
            package = node.module or ""
            modules = [package, *(f"{package}.{alias.name}" for alias in node.names)]
        else:
            continue
        for folder, module in itertools.product(folders, modules):
            path = folder.joinpath(*module.split("."))
            candidates = (Path(f"{path}.py"), path / "__init__.py")
            yield from (candidate.resolve() for candidate in candidates if candidate.is_file())


def allow_imports_from(folder: Path) -> None:
    # Last, so that a user's triton.py or random.py cannot hide the real one.
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def autograd_class(function: Callable[..., Any]) -> Any:
    """Returns the class of `SomeFunction.apply`, or None for any other function."""
    owner = getattr(function, "__self__", None)
    is_apply = isinstance(owner, type) and getattr(function, "__name__", None) == "apply"
    return owner if is_apply and hasattr(owner, "setup_context") else None


def with_keywords(function: Callable[..., Any]) -> Callable[..., Any]:
    """Lets an autograd function's `apply` take keywords, by its forward's signature."""
    if not (owner := autograd_class(function)):
        return function
    parameters = list(inspect.signature(owner.forward).parameters.values())
    has_ctx = owner.setup_context.__module__.startswith("torch.")  # else it has one of its own
    signature = inspect.Signature(parameters[1:] if has_ctx else parameters)

    def apply(*args: Any, **keywords: Any) -> Any:
        bound = signature.bind(*args, **keywords)
        bound.apply_defaults()  # as its backward returns a gradient for each
        return function(*bound.args, **bound.kwargs)

    vars(apply).update(__signature__=signature, native=owner.forward)
    return apply
