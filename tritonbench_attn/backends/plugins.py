"""Loads backends and operators from entry points, --plugin and --kernel."""

import dataclasses
import functools
import importlib.metadata
import inspect
from collections.abc import Callable
from typing import Any

from tritonbench_attn.backends.backend import BACKENDS, Backend, add_backend
from tritonbench_attn.errors import UsageError, summarize
from tritonbench_attn.families.softmax.signatures import backend_for_signature
from tritonbench_attn.user_code.loading import load_function, name_and_target, split_spec

ENTRY_POINT_GROUP = "tritonbench_attn.plugins"


@functools.cache
def load_installed_plugins() -> tuple[str, ...]:
    """Load every entry point, ours first. Returns a warning for each that is broken."""
    found = importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)
    warnings = []
    for entry in sorted(found, key=lambda entry: (entry.name != "builtin", entry.name)):
        try:
            entry.load()
        except Exception as error:
            warnings.append(f"the plugin {entry.value} did not load: {summarize(error)}")
    return tuple(warnings)


def load_kernel(spec: str) -> str:
    """Register `[NAME=]file.py:function` as a backend, and return its name."""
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


def origin_of(backend: Backend) -> str:
    """Where its function is defined: in two processes, the same origin is the same function."""
    function = inspect.unwrap(getattr(backend.function, "native", backend.function))
    code = getattr(function, "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else repr(function)


def backend_for(function: Callable[..., Any], name: str) -> Backend:
    """The declaration that the function was registered with, or else what its signature claims."""
    for backend in BACKENDS.values():
        if backend.function is function:
            return backend
    return backend_for_signature(function, name)
