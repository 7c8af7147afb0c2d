"""Compares what the caller has with what a new process gets by importing the same modules.

That process is no worker. It has the caller's environment and devices, so a value such as
`HAS_CUDA` is no change, and a worker on a virtual GPU still works it out for itself.
"""

import contextlib
import importlib
import importlib.util
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from tritonbench_attn.config import DEFAULT_TIMEOUT
from tritonbench_attn.errors import UsageError, summarize
from tritonbench_attn.hardware.switches import Switches
from tritonbench_attn.process.caller.survey import (
    Fingerprint,
    Reach,
    Variable,
    fingerprints,
    is_foundation,
    reach_of,
)


@dataclass(frozen=True)
class Changes:
    modules: dict[str, str | None]  # those that it uses, with a file where the name is not enough
    unchanged: list[Variable]
    settings: list[Variable]  # which the caller set, or whose source was edited
    caches: list[Variable]  # which the kernel itself writes, or which differ at each import
    deleted: list[Variable]
    switches: Switches | None  # None if an import gives the same

    @property
    def made_by_caller(self) -> list[str]:
        """The name of each change that no command line could repeat."""
        names = [str(variable) for variable in (*self.settings, *self.deleted)]
        return [*names, "torch's settings"] if self.switches else names


class _Fresh(NamedTuple):
    """What a new process has, once it has imported the modules."""

    modules: dict[str, str | None]
    fingerprints: dict[Variable, Fingerprint]
    switches: Switches


def changes_of(function: object, variable: Variable | None) -> Changes:
    """Finds what the caller changed. `variable` holds the function, if a module has one."""
    if any(map(torch.is_autocast_enabled, ("cpu", "cuda"))):
        raise UsageError("torch.autocast does not reach a worker: enter it inside your kernel")
    reach = reach_of(function, variable)
    ours = fingerprints(reach)
    modules, fresh, switches = _import_afresh(reach, list(ours))
    differing = [each for each in ours if ours[each] != fresh.get(each)]
    if patched := [each for each in differing if is_foundation(each.scope.module)]:
        raise UsageError(
            f"{patched[0]} was replaced in this process. A worker cannot be given that, as it "
            "computes the reference too: call the replacement from your kernel instead"
        )
    settings = [each for each in differing if not _has_same_settings(each, ours, fresh, reach)]
    if any(each in fresh for each in settings):
        again = _import_afresh(reach, list(ours)).fingerprints  # random values differ each time
        settings = [each for each in settings if fresh.get(each) == again.get(each)]
    theirs = [each for each in fresh if not is_foundation(each.scope.module)]
    return Changes(
        modules=modules,
        unchanged=[each for each in theirs if fresh[each] == ours.get(each)],
        settings=settings,
        caches=[each for each in differing if each not in settings],
        deleted=[each for each in theirs if each not in ours],
        switches=None if _effect(switches) == _effect(Switches.current()) else Switches.current(),
    )


def _effect(switches: Switches) -> Switches:
    """Equates a precision that was never set, "none", with one that was set back, "ieee"."""
    attributes = ["ieee" if value == "none" else value for value in switches.attributes]
    old, on_gpu, on_cpu = switches.matmul_precision
    on_gpu, on_cpu = ("ieee" if value == "none" else value for value in (on_gpu, on_cpu))
    return switches._replace(attributes=attributes, matmul_precision=(old, on_gpu, on_cpu))


def _has_same_settings(
    variable: Variable,
    ours: Mapping[Variable, Fingerprint],
    fresh: Mapping[Variable, Fingerprint],
    reach: Reach,
) -> bool:
    if variable not in fresh:
        return variable.name in reach.written
    return ours[variable].settings == fresh[variable].settings


def import_module(name: str, file: str | None) -> None:
    """Imports a module by name, or from `file` if the caller loaded it by its path."""
    if file is None or name in sys.modules:
        importlib.import_module(name)
        return
    spec = importlib.util.spec_from_file_location(name, file)
    if not (spec and spec.loader):
        raise ImportError(f"{file} is not a module")
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])


def _is_found_at(name: str, file: str) -> bool:
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return False
    return bool(spec and spec.origin and Path(spec.origin).resolve() == Path(file).resolve())


def _import_afresh(reach: Reach, variables: list[Variable]) -> _Fresh:
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "survey.pickle")
        file.write_bytes(pickle.dumps((reach, variables)))
        command = [sys.executable, "-P", "-c", f"from {__name__} import answer; answer()", file]
        try:
            subprocess.run(
                list(map(str, command)),
                env=environment,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=DEFAULT_TIMEOUT,
                check=True,
            )
        except subprocess.CalledProcessError as error:
            why = error.stderr.strip().rpartition("\n")[2] or summarize(error)
            raise UsageError(f"a new process cannot import the kernel's modules: {why}") from None
        except subprocess.TimeoutExpired:
            raise UsageError("a new process hangs as it imports the kernel's modules") from None
        found: _Fresh = pickle.loads(file.read_bytes())
    return found


def answer() -> None:
    """Runs in the new process, and replaces the question in its file with the answer."""
    file = Path(sys.argv.pop())
    reach, variables = pickle.loads(file.read_bytes())
    modules = {}
    for name, path in reach.files.items():
        if not is_foundation(name):
            modules[name] = None if path is None or _is_found_at(name, path) else path
            import_module(name, modules[name])
    for name in filter(is_foundation, reach.files):
        with contextlib.suppress(ImportError):  # `torch.ops.aten` is made when it is first named
            importlib.import_module(name)
    for variable in variables:  # a lazy module makes its variables when they are asked for
        with contextlib.suppress(Exception):
            getattr(variable.scope.find(), variable.name)
    file.write_bytes(pickle.dumps(_Fresh(modules, fingerprints(reach), Switches.current())))
