"""Pickles the caller's values for a worker that has imported the same modules."""

import contextlib
import functools
import importlib
import io
import pickle
from collections.abc import Callable
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from tritonbench_attn.backends.backend import BACKENDS, BaseBackend, add_backend
from tritonbench_attn.emulator.pickling import reduce_kernel
from tritonbench_attn.errors import UsageError, summarize
from tritonbench_attn.process.caller.bytecode import is_edited, without_pytest
from tritonbench_attn.process.caller.changes import Changes, import_module
from tritonbench_attn.process.caller.survey import (
    PLAIN,
    Scope,
    Variable,
    is_importable,
    module_of,
)

_CACHED_FUNCTION = type(functools.cache(print))
_OF_A_FUNCTION = ("__name__", "__qualname__", "__module__", "__doc__", "__annotations__")
_ITS_VALUES = ("__defaults__", "__kwdefaults__", "__dict__")


def pack(function: Callable[..., Any], declared: BaseBackend | None, changes: Changes) -> bytes:
    """Pickles a function with the caller's changes. Raises UsageError if one cannot be sent."""
    values = {variable: variable.value for variable in changes.settings}
    for name, value in [*values.items(), (repr(function), (function, declared))]:
        if why := _obstacle(value, changes):
            raise UsageError(
                f"{name}, as it is in this process, cannot be sent to a worker: {why.rstrip('.')}. "
                "To run what is in a file, give 'file.py:function'"
            )
    for variable in changes.caches:  # the kernel makes again what cannot be sent
        cache = variable.value
        if not _obstacle(cache, changes):
            values[variable] = cache
        elif type(cache) is dict:
            values[variable] = dict(item for item in cache.items() if not _obstacle(item, changes))
    content = _dumps((function, declared, values), changes)
    return pickle.dumps((changes.modules, changes.deleted, changes.switches, content))


def unpack(packed: bytes) -> Any:
    """Gives this process the caller's changes, and returns the function."""
    modules, deleted, switches, content = pickle.loads(packed)
    installed = set(BACKENDS)
    for name, file in modules.items():
        import_module(name, file)
    function, declared, values = _Unpickler(io.BytesIO(content)).load()
    for (scope, name), value in values.items():
        setattr(scope.find(), name, value)
    for scope, name in deleted:
        with contextlib.suppress(AttributeError):  # it may exist only on another device
            delattr(scope.find(), name)
    if switches:
        switches.apply()
    if declared and not any(each.function is function for each in BACKENDS.values()):
        if declared.name not in installed:  # its module has registered the file's version of it
            BACKENDS.pop(declared.name, None)
        add_backend(declared)
    return function


def _obstacle(value: object, changes: Changes) -> str | None:
    try:
        _dumps(value, changes)
    except Exception as error:
        return summarize(error)
    return None


def _dumps(value: object, changes: Changes) -> bytes:
    content = io.BytesIO()
    _Pickler(content, changes).dump(value)
    return content.getvalue()


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, reference: tuple[str, str, str]) -> Any:
        module, qualname, name = reference
        return Variable(Scope(module, qualname), name).value


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends the name of a value that the worker has too, and a copy of any other."""

    def __init__(self, file: io.BytesIO, changes: Changes) -> None:
        super().__init__(file)
        self._unchanged = {
            id(each.value): (*each.scope, each.name)
            for each in changes.unchanged
            if type(each.value) not in (*PLAIN, tuple)
        }
        self._changed = {str(each) for each in (*changes.settings, *changes.caches)}
        self._modules = changes.modules
        self._copies: dict[FunctionType, FunctionType] = {}

    def persistent_id(self, value: object) -> tuple[str, ...] | None:
        return self._unchanged.get(id(value))

    def reducer_override(self, value: Any) -> Any:
        if kernel := _reduce_unedited_kernel(value):
            return kernel
        if type(value).__name__ == "CompiledKernel":
            raise pickle.PicklingError("a compiled Triton kernel belongs to one process")
        if isinstance(value, ModuleType) and not is_importable(value):
            return cloudpickle.cloudpickle.dynamic_subimport, (value.__name__, _public(value))
        if isinstance(value, FunctionType):
            module = module_of(value)
            if module and module.__name__ in self._modules:
                return _reduce_function(value, module)
        if isinstance(value, _CACHED_FUNCTION) and value.__module__ in self._modules:
            return _cached, (value.__wrapped__, value.cache_parameters())
        if callable(value) and self._name_leads_elsewhere(value):
            return self._reduce_without_name(value)
        return super().reducer_override(value)

    def _name_leads_elsewhere(self, value: Any) -> bool:
        """Whether pickle would send its name, under which the worker has something else."""
        scope = Scope(str(getattr(value, "__module__", "")), getattr(value, "__qualname__", ""))
        return ".".join(scope) in self._changed and scope.find() is value

    def _reduce_without_name(self, value: Any) -> tuple[Any, ...]:
        if not isinstance(value, FunctionType):
            raise pickle.PicklingError(f"it is not the {value.__qualname__} that an import gives")
        if value not in self._copies:
            copy = FunctionType(value.__code__, value.__globals__, closure=value.__closure__)
            for name in (*_OF_A_FUNCTION, *_ITS_VALUES):
                setattr(copy, name, getattr(value, name))
            self._copies[value] = copy
        return _itself, (self._copies[value],)


def _reduce_unedited_kernel(value: Any) -> tuple[Any, ...] | None:
    """Pickles a Triton kernel, unless the file that Triton will compile was edited since."""
    is_tritons = type(value).__module__.startswith("triton.")
    function = getattr(value, "fn", None) if is_tritons else None
    if isinstance(function, FunctionType) and is_edited(function):
        raise pickle.PicklingError(
            f"{function.__code__.co_filename} was edited since the Triton kernel "
            f"{function.__name__} was imported from it"
        )
    return reduce_kernel(value)


def _public(module: ModuleType) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if not name.startswith("__")}


def _reduce_function(function: FunctionType, module: ModuleType) -> tuple[Any, ...]:
    """Pickles a function with the caller's code, and the globals of the worker's module."""
    cells = {}
    for index, cell in enumerate(function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # it is empty
            cells[index] = cell.cell_contents
    attributes = {name: getattr(function, name) for name in (*_OF_A_FUNCTION, *_ITS_VALUES)}
    arguments = (without_pytest(function), module.__name__)
    return _new_function, arguments, (cells, attributes), None, None, _fill_function


def _new_function(code: CodeType, module: str) -> FunctionType:
    closure = tuple(CellType() for _ in code.co_freevars)
    return FunctionType(code, vars(importlib.import_module(module)), closure=closure)


def _fill_function(function: Any, state: tuple[dict[int, Any], dict[str, Any]]) -> None:
    """Completes a function in a second step, as it may refer to itself."""
    cells, attributes = state
    for index, value in cells.items():
        function.__closure__[index].cell_contents = value
    for name, value in attributes.items():
        setattr(function, name, value)


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _itself(value: object) -> object:
    return value
