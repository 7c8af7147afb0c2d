"""Keeps the user's files apart when they have to share one process, on a GPU in exclusive mode.

A source is one --kernel or --plugin file, or the installed backends together.
"""

import importlib.machinery
import sys
from collections.abc import Iterator
from pathlib import Path

from tritonbench_attn.errors import EXCLUSIVE_MODE, UsageError
from tritonbench_attn.hardware.switches import Switches

INSTALLED = ""


class Sources:
    """Gives each source its own import path and torch switches, and swaps them between calls.

    They all share `sys.modules`, so two modules of one name are refused.
    """

    def __init__(self) -> None:
        self._current = INSTALLED
        self._first_path, self._first_modules = set(sys.path), set(sys.modules)
        self._paths: dict[str, list[str]] = {}
        self._switches: dict[str, Switches] = {}

    def switch_to(self, source: str) -> None:
        """Makes a source current. A new one starts with the installed backends' settings."""
        if source == self._current:
            return
        self._paths[self._current] = list(sys.path)
        self._switches[self._current] = Switches.current()
        sys.path[:] = self._paths.get(source, self._paths[INSTALLED])
        self._switches.get(source, self._switches[INSTALLED]).apply()
        self._current = source

    def apply_to_all(self) -> None:
        """Gives the current source's settings to the installed backends and to later sources."""
        self._current = INSTALLED

    def require_distinct_modules(self) -> None:
        """Raises UsageError if one source may have been given a module of another's."""
        paths = list((self._paths | {self._current: sys.path}).values())
        imported = sys.modules.keys() - self._first_modules
        for name in sorted(imported.intersection(self._importable(paths))):
            specs = [importlib.machinery.PathFinder.find_spec(name, path) for path in paths]
            places = {_place(spec) for spec in specs if spec}
            if len(places) > 1:
                raise UsageError(
                    f"the GPU is in {EXCLUSIVE_MODE} mode, so all backends share one process, "
                    f"which cannot hold two modules named {name}: {' and '.join(sorted(places))}. "
                    "Rename one of them"
                )

    def _importable(self, paths: list[list[str]]) -> Iterator[str]:
        """Yields the names in the folders that the sources have added."""
        for folder in {entry for path in paths for entry in path} - self._first_path:
            yield from (file.name.partition(".")[0] for file in Path(folder).glob("*"))


def _place(spec: importlib.machinery.ModuleSpec) -> str:
    """Returns a module's file, or the folder of a package without an `__init__.py`."""
    place = spec.origin or next(iter(spec.submodule_search_locations or ()))
    return str(Path(place).resolve())
