"""Switches this process to Triton's interpreter, repaired to compute what a GPU would.

Importing this module imports neither torch nor triton.
"""

import importlib.abc
import importlib.machinery
import os
import sys
from collections.abc import Sequence
from types import ModuleType


def enable() -> None:
    """Interprets every Triton kernel from now on. Call it before triton is first imported."""
    if "triton" in sys.modules and sys.modules["triton"] is not None:
        if not _imported_for_interpreting():
            raise RuntimeError(
                "triton was imported before its interpreter was enabled; "
                "set TRITON_INTERPRET=1 or import triton later"
            )
        _repair()
    elif not any(isinstance(finder, _RepairOnImport) for finder in sys.meta_path):
        sys.meta_path.insert(0, _RepairOnImport())
    os.environ["TRITON_INTERPRET"] = "1"


def launch_count() -> int:
    """Counts the kernel launches that this process has interpreted."""
    launch = sys.modules.get(f"{__package__}.repairs.launch")
    return int(launch.Launch.count) if launch else 0


def _imported_for_interpreting() -> bool:
    # Triton's own library functions become compiled or interpreted ones as it is imported.
    return type(sys.modules["triton.language"].cdiv).__name__ == "InterpretedFunction"


def _repair() -> None:
    from tritonbench_attn.emulator import repairs

    repairs.apply()


class _RepairOnImport(importlib.abc.MetaPathFinder):
    """Finds triton as Python would, and repairs it as soon as it has been imported."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name != "triton":
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and spec.origin is not None:
            spec.loader = _RepairingLoader(name, spec.origin)
        return spec


class _RepairingLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        if _imported_for_interpreting():
            _repair()
