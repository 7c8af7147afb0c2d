"""Takes a fingerprint of each variable that a function can reach, by the names in its code."""

import contextvars
import hashlib
import importlib.util
import inspect
import os
import sys
import threading
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch

import tritonbench_attn
from tritonbench_attn.problem import digest
from tritonbench_attn.process.caller import bytecode
from tritonbench_attn.user_code.loading import is_installed

PLAIN = (type(None), bool, int, float, complex, str, bytes)
_HARNESS = tritonbench_attn.__name__
# Of these, only the functions that the kernel names are watched, in case one was replaced.
_FOUNDATIONS = {*sys.stdlib_module_names, "torch", "triton", "numpy", "pytest", "_pytest", _HARNESS}
_CALLED_BY_TORCH = {"forward", "backward", "setup_context", "jvp", "vmap"}
# Code that uses one of these may reach a variable without naming it. `ops` is `torch.ops`.
_INDIRECT = {"getattr", "globals", "vars", "eval", "exec", "__dict__", "import_module", "ops"}
# What defines a Triton kernel or its autotuner. The rest is what it has compiled and timed.
_OF_A_TRITON_KERNEL = ("fn", "configs", "keys", "values", "early_config_prune")


class Scope(NamedTuple):
    """A module, or a class that can be imported from one."""

    module: str
    qualname: str = ""

    def find(self) -> Any:
        """Returns the module or class, or None if this process does not have it."""
        found: Any = sys.modules.get(self.module)
        for name in filter(None, self.qualname.split(".")):
            found = getattr(found, "__dict__", {}).get(name)
        return found


class Variable(NamedTuple):
    scope: Scope
    name: str

    @property
    def value(self) -> Any:
        return vars(self.scope.find())[self.name]

    def __str__(self) -> str:
        return ".".join(filter(None, (*self.scope, self.name)))


class Fingerprint(NamedTuple):
    whole: str
    settings: str  # without what the kernel itself writes


@dataclass
class Reach:
    """All that a function may use. It errs on the side of too much."""

    files: dict[str, str | None] = field(default_factory=dict)  # of each module, by its name
    scopes: set[Scope] = field(default_factory=set)
    names: set[str] = field(default_factory=_CALLED_BY_TORCH.copy)
    written: set[str] = field(default_factory=set)
    is_indirect: bool = False

    def variables(self) -> Iterator[Variable]:
        for scope in sorted(self.scopes):
            entries = list(getattr(scope.find(), "__dict__", {}).items())
            yield from (Variable(scope, n) for n, value in entries if self._has(scope, n, value))

    def _has(self, scope: Scope, name: str, value: object) -> bool:
        if is_foundation(scope.module):
            is_code = callable(value) or isinstance(value, ModuleType)
            return name in self.names and is_code and not _is_routine_patch(value)
        if name.startswith("__") and name.endswith("__"):
            return bool(scope.qualname) and isinstance(value, FunctionType)
        if name in self.names:
            return True
        is_local = not is_installed(Path(self.files[scope.module] or ""))
        return self.is_indirect and is_local and name.isidentifier()


def is_foundation(module: str) -> bool:
    """Whether it is part of Python, torch or the like, and not a user's file of the same name."""
    package = module.partition(".")[0]
    if package not in sys.stdlib_module_names:
        return package in _FOUNDATIONS
    file = getattr(sys.modules.get(package), "__file__", None)
    return not file or is_installed(Path(file)) or Path(file).is_relative_to(sys.base_prefix)


def is_importable(module: object) -> bool:
    """Whether another process can have this module too."""
    if not isinstance(module, ModuleType) or sys.modules.get(module.__name__) is not module:
        return False
    has_place = bool(vars(module).get("__file__") or vars(module).get("__path__"))
    return module.__name__ != "__main__" and (has_place or is_foundation(module.__name__))


def module_of(function: FunctionType) -> ModuleType | None:
    """Finds the importable module of a function by its globals, as `wraps` alters `__module__`."""
    module = sys.modules.get(function.__globals__.get("__name__", ""))
    return module if is_importable(module) and vars(module) is function.__globals__ else None


def _package_of(value: object) -> str:
    if isinstance(value, FunctionType):
        return str(value.__globals__.get("__name__")).partition(".")[0]
    return type(value).__module__.partition(".")[0]


def _is_routine_patch(value: object) -> bool:
    """Whether Triton, our repairs or torch.compile replaced this function, as they often do."""
    package = _package_of(value)
    if package in ("triton", _HARNESS):
        return True
    if not (isinstance(value, FunctionType) and is_foundation(package)):
        return False
    wrapped = inspect.unwrap(value)
    return "<locals>" in value.__code__.co_qualname and is_foundation(_package_of(wrapped))


def reach_of(function: object, variable: Variable | None) -> Reach:
    """Finds all that a function may use. `variable` holds it, if a module has one."""
    reach = Reach()
    survey = Survey(reach)
    if variable:  # first, as modules are imported in the order in which they are met
        survey.describe(variable.scope.find())
        reach.names.add(variable.name)
    survey.describe((function, torch.Tensor))
    seen: set[Variable] = set()
    while new := set(reach.variables()) - seen:
        seen |= new
        for each in sorted(new):
            if not is_foundation(each.scope.module) or isinstance(each.value, ModuleType):
                survey.describe(each.value)
    return reach


def fingerprints(reach: Reach) -> dict[Variable, Fingerprint]:
    found = {}
    for variable in list(reach.variables()):
        value = variable.value
        if is_foundation(variable.scope.module):
            whole = settings = f"{_package_of(value)} {getattr(value, '__name__', '')}"
        else:
            whole = Survey().describe(value)
            is_written = variable.name in reach.written
            settings = "" if is_written else Survey(ignored=reach.written).describe(value)
        found[variable] = Fingerprint(whole, settings)
    return found


class Survey:
    """Describes values in a way that is the same in every process.

    A module or an importable class is described by its name alone, and is added to `reach`, as are
    the names that a function uses. Attributes and keys that are `ignored` are left out.
    """

    def __init__(self, reach: Reach | None = None, ignored: Collection[str] = ()) -> None:
        self._reach, self._ignored = reach, ignored
        self._known: dict[int, tuple[object, str]] = {}  # holding a value keeps its id unique

    def describe(self, value: object) -> str:
        if type(value) in PLAIN:
            return repr(value)
        if id(value) not in self._known:
            self._known[id(value)] = value, "itself"  # for a value that contains itself
            # A Triton kernel is the same whether it was imported to be compiled or interpreted.
            kind = type(value).__name__.replace("InterpretedFunction", "JITFunction")
            parts = [kind, *map(self.describe, self._parts(value))]
            self._known[id(value)] = value, digest(repr(parts).encode())
        return self._known[id(value)][1]

    def _parts(self, value: Any) -> Collection[object]:
        kind = type(value)
        if kind in (list, tuple):
            return list(value)
        if kind in (set, frozenset):
            return sorted(map(self.describe, value))
        if kind is dict:
            return [item for item in value.items() if item[0] not in self._ignored]
        if isinstance(value, ModuleType):
            self._add_module(value)
            return [value.__name__, is_importable(value)]
        if isinstance(value, type):
            return self._class_parts(value)
        if kind is FunctionType:
            return self._function_parts(value)
        if isinstance(value, torch.Tensor):
            return _tensor_parts(value)
        if _package_of(value) == "triton" and "fn" in getattr(value, "__dict__", {}):
            return [vars(value).get(name) for name in _OF_A_TRITON_KERNEL]
        return self._other_parts(value)

    def _other_parts(self, value: Any) -> Collection[object]:
        match value:
            case CodeType():
                return bytecode.behaviour(value)
            case dict():  # of a subclass
                return [type(value), dict(value), getattr(value, "__dict__", None)]
            case CellType():
                return [] if value == CellType() else [value.cell_contents]
            case MethodType():
                return [value.__func__, value.__self__]
            case BuiltinFunctionType():
                return [value.__qualname__, value.__self__]
            case staticmethod() | classmethod():
                return [value.__func__]
            case property():
                return [value.fget, value.fset]
            case contextvars.ContextVar():
                return [value.get(None)]
            case torch._ops.OperatorBase() | torch._ops.OpOverloadPacket():
                return [str(value)]
        if value is os.environ:  # a worker inherits it
            return []
        try:
            reduced = value.__reduce_ex__(4)  # what pickle would save
        except Exception:
            is_local = isinstance(value, threading.local)
            is_theirs = is_local or not is_foundation(type(value).__module__)
            return [type(value), getattr(value, "__dict__", None) if is_theirs else None]
        if isinstance(reduced, str):  # it is saved by name, as what `functools.cache` wraps is
            return [reduced, getattr(value, "__wrapped__", None)]
        return [list(part) if isinstance(part, Iterator) else part for part in reduced]

    def _class_parts(self, kind: type) -> Collection[object]:
        scope, module = Scope(kind.__module__, kind.__qualname__), sys.modules.get(kind.__module__)
        if is_importable(module) and scope.find() is kind:
            self._add_module(module)
            if self._reach:
                self._reach.scopes.add(scope)
            return [*scope, kind.__bases__]
        if is_foundation(kind.__module__):
            return [*scope]
        members = {
            name: value
            for name, value in vars(kind).items()
            if not name.startswith("__") or isinstance(value, FunctionType)
        }
        return [*scope, kind.__bases__, members]

    def _function_parts(self, function: FunctionType) -> Collection[object]:
        module = module_of(function)
        if module and is_foundation(module.__name__):  # it may be a decorator's wrapper
            return [function.__code__.co_qualname, vars(function).get("__wrapped__")]
        code = bytecode.without_pytest(function)
        names = bytecode.names_in(code)
        self._add_module(module)
        self._add_uses(function, names)
        # A module's globals are variables of their own. Those of a script belong to its functions.
        own_globals = [] if module else sorted(names & function.__globals__.keys())
        return [
            code,
            function.__defaults__,
            function.__kwdefaults__,
            dict(zip(code.co_freevars, function.__closure__ or (), strict=True)),
            vars(function),
            {name: function.__globals__[name] for name in own_globals},
            module,
        ]

    def _add_module(self, module: ModuleType | None) -> None:
        if self._reach and module and is_importable(module):
            self._reach.files[module.__name__] = vars(module).get("__file__")
            self._reach.scopes.add(Scope(module.__name__))

    def _add_uses(self, function: FunctionType, names: set[str]) -> None:
        if not self._reach:
            return
        self._reach.names |= names
        self._reach.written |= bytecode.names_written_by(function)
        is_indirect = not names.isdisjoint(_INDIRECT)
        self._reach.is_indirect |= is_indirect
        if is_indirect or "modules" in names or bytecode.imports_something(function.__code__):
            package = function.__globals__.get("__package__") or ""
            for name in _module_names(names, package):
                self._add_module(sys.modules.get(name))


def _module_names(names: set[str], package: str) -> Iterator[str]:
    """Yields the modules that these names may stand for, in an absolute or a relative import."""
    levels = len(package.split(".")) if package else 0
    for name in names:
        yield name
        yield name.partition(".")[0]
        for level in range(1, levels + 1):
            yield importlib.util.resolve_name("." * level + name.lstrip("."), package)


def _tensor_parts(tensor: torch.Tensor) -> list[object]:
    parts: list[object] = [str(tensor.dtype), str(tensor.device), tuple(tensor.shape)]
    if tensor.is_meta or tensor.is_nested:
        return parts
    flat = tensor.detach().cpu().to_dense().flatten().clone(memory_format=torch.contiguous_format)
    return [*parts, hashlib.sha256(flat.view(torch.uint8).numpy().data).hexdigest()]
