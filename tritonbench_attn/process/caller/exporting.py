"""Turns a function of this process into a --kernel that a worker can load.

The modules of this package import torch, so they are imported only once there is a function.
"""

import inspect
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from tritonbench_attn.backends.backend import BACKENDS, BaseBackend
from tritonbench_attn.errors import UsageError, summarize
from tritonbench_attn.user_code.links import through_current_folder

if TYPE_CHECKING:
    from tritonbench_attn.process.caller.changes import Changes

_LOADER = """from {module} import restore

RERUN_SPEC = {rerun!r}
kernel = restore(__file__)
"""


def importable_spec(function: Callable[..., Any]) -> str | None:
    """Returns the spec by which another process can import the function, or None."""
    module, name = inspect.getmodule(function), getattr(function, "__name__", "")
    file = getattr(module, "__file__", None)
    if not module or not file or module.__name__ == "__main__":
        return None
    if getattr(module, name, None) is not function:
        return None
    return f"{module.__name__ if module.__package__ else through_current_folder(file)}:{name}"


def worker_spec(function: Callable[..., Any], path: Path, *, needs_files: str = "") -> str:
    """Returns a spec that gives a worker the function as it is here, saved at `path` if need be.

    `needs_files` names an option under which workers can run only what is in files.
    """
    from tritonbench_attn.process.caller.copying import pack

    spec, changes = importable_spec(function), _changes_of(function)
    if needs_files and changes.made_by_caller:
        raise UsageError(
            f"`{needs_files}` runs the code in your files, but this process has changed "
            f"{', '.join(changes.made_by_caller)}. Put that in the files, or give "
            "'file.py:function' to run them as they are"
        )
    rerun = None if changes.made_by_caller else spec
    if rerun and (needs_files or not changes.caches):
        return rerun
    saved_function(path).write_bytes(pack(function, _declaration_of(function), changes))
    path.write_text(_LOADER.format(module=__name__, rerun=rerun), encoding="utf-8")
    return f"{path}:kernel"


def missing_from_files(function: Callable[..., Any]) -> str | None:
    """Says why a command that imports the function would run other code, or returns None."""
    try:
        names = _changes_of(function).made_by_caller
    except UsageError as error:
        return str(error)
    return f"this process has changed {', '.join(names)}" if names else None


def _changes_of(function: Callable[..., Any]) -> "Changes":
    from tritonbench_attn.process.caller.changes import changes_of
    from tritonbench_attn.process.caller.survey import Scope, Variable

    variable = None
    if importable_spec(function):
        variable = Variable(Scope(function.__module__), function.__name__)
    try:
        return changes_of((function, _declaration_of(function)), variable)
    except UsageError:
        raise
    except Exception as error:  # the user's own objects run code as they are looked at
        raise UsageError(
            f"cannot tell whether a worker would have {function!r} as this process has it: "
            f"{summarize(error)}. To run what is in a file, give 'file.py:function'"
        ) from error


def _declaration_of(function: Callable[..., Any]) -> BaseBackend | None:
    return next((each for each in BACKENDS.values() if each.function is function), None)


def saved_function(loader: Path) -> Path:
    return loader.with_suffix(".pickle")


def is_exported(module: ModuleType) -> bool:
    return getattr(module, "restore", None) is restore


def restore(loader: str) -> Any:
    from tritonbench_attn.process.caller.copying import unpack

    return unpack(saved_function(Path(loader)).read_bytes())
