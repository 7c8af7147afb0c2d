"""Loads backends and operators from entry points, --plugin and --kernel."""

import dataclasses
import functools
import importlib.metadata
import inspect
from collections.abc import Callable
from typing import Any

from tritonbench_attn.backends.backend import BACKENDS, BaseBackend, add_backend
from tritonbench_attn.errors import UsageError, summarize
from tritonbench_attn.family import family_of_function
from tritonbench_attn.user_code.loading import load_function, name_and_target, split_spec

ENTRY_POINT_GROUP = "tritonbench_attn.plugins"


@functools.cache
def load_installed_plugins() -> tuple[str, ...]:
    """Loads every entry point, ours first. Returns a warning for each that is broken."""
    found = importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)
    warnings = []
    for entry in sorted(found, key=lambda entry: (entry.name != "builtin", entry.name)):
        try:
            entry.load()
        except Exception as error:
            warnings.append(f"the plugin {entry.value} did not load: {summarize(error)}")
    return tuple(warnings)


def has_installed_plugins() -> bool:
    """Whether any is installed besides our own."""
    return len(importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)) > 1


def load_kernel(spec: str) -> str:
    """Registers `[NAME=]file.py:function` as a backend, and returns its name."""
    name, target = name_and_target(spec)
    function = load_function(target)
    backend = backend_for(function, split_spec(target)[1].removesuffix(".apply").rpartition(".")[2])
    if name and name != backend.name:
        backend = dataclasses.replace(backend, name=name)
    if BACKENDS.get(backend.name) is not backend:
        if backend.name in BACKENDS:
            raise UsageError(
                f"there is already a backend named {backend.name!r}: "
                f"give this one another name with --kernel NAME={target}"
            )
        add_backend(backend)
    return backend.name


def origin_of(backend: BaseBackend) -> str:
    """Returns the file and line of its function, which identify that in any process."""
    function = inspect.unwrap(getattr(backend.function, "native", backend.function))
    code = getattr(function, "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else repr(function)


def backend_for(function: Callable[..., Any], name: str) -> BaseBackend:
    """Returns the function's registered declaration, or else what its signature claims."""
    for backend in BACKENDS.values():
        if backend.function is function:
            return backend
    return family_of_function(function).backend_for(function, name)
