"""Turns a function of this process into a --kernel that a worker can load."""

import inspect
import io
import pickle
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from tritonbench_attn.errors import UsageError, summarize
from tritonbench_attn.registry.backend import BACKENDS, add_backend
from tritonbench_attn.triton_tools.pickling import reduce_kernel

_LOADER = f"from {__name__} import restore\n\nkernel = restore(__file__)\n"


def importable_spec(function: Callable[..., Any]) -> str | None:
    """How another process can import this very function, if it can."""
    module, name = inspect.getmodule(function), getattr(function, "__name__", "")
    file = getattr(module, "__file__", None)
    if not module or not file or module.__name__ == "__main__":
        return None
    if getattr(module, name, None) is not function:
        return None
    return f"{module.__name__ if module.__package__ else file}:{name}"


def exported_spec(function: Callable[..., Any], path: Path) -> str:
    """Save a function that cannot be imported, such as a notebook's, with all that it refers to."""
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            return reduce_kernel(value) or super().reducer_override(value)

    declared = next((each for each in BACKENDS.values() if each.function is function), None)
    content = io.BytesIO()
    try:
        Pickler(content).dump((function, declared))
    except Exception as error:
        raise UsageError(
            f"{function!r} cannot be sent to a worker: {summarize(error)}. "
            "Put it in a file, and give 'file.py:function'"
        ) from error
    saved_function(path).write_bytes(content.getvalue())
    path.write_text(_LOADER)
    return f"{path}:kernel"


def saved_function(loader: Path) -> Path:
    return loader.with_suffix(".pickle")


def is_exported(module: ModuleType) -> bool:
    return getattr(module, "restore", None) is restore


def restore(loader: str) -> Any:
    function, declared = pickle.loads(saved_function(Path(loader)).read_bytes())
    if declared:
        add_backend(declared)
    return function
