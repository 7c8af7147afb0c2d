"""Which code a worker has really imported, so that a result can say what it measured."""

import contextlib
import importlib.metadata
import sys
import sysconfig
from pathlib import Path

import tritonbench_attn
from tritonbench_attn.problem import digest
from tritonbench_attn.user_code.loading import FILE_MODULE_PREFIX, is_installed

# The header has these versions, and what they generate as they compile is not the user's code.
_RECORDED_ELSEWHERE = ("torch", "triton", "numpy", tritonbench_attn.__name__, "__main__")


class Imports:
    """Watches `sys.modules` from now on, as a kernel may import a helper at its first call."""

    def __init__(self) -> None:
        self._seen = set(sys.modules)
        self._own_packages: set[str] = set()
        self._count = len(sys.modules)

    def add_own(self, module: str) -> None:
        """Has a package digested file by file, as reinstalling it need not change its version."""
        self._own_packages.add(module.partition(".")[0])

    def new(self) -> dict[str, str]:
        """Returns the new imports: a digest for a module of the user's, a version for a library."""
        if len(sys.modules) == self._count:
            return {}
        names = set(sys.modules) - self._seen
        self._count = len(sys.modules)
        self._seen |= names
        return dict(filter(None, map(self._identify, sorted(names))))

    def _identify(self, name: str) -> tuple[str, str] | None:
        package = name.partition(".")[0]
        # Not getattr, which would make a lazy module import itself.
        attributes = getattr(sys.modules.get(name), "__dict__", {})
        file = attributes.get("__file__")
        if package in _RECORDED_ELSEWHERE or not isinstance(file, str):
            return None
        path = Path(file)
        # A file that was named has its digest elsewhere, and what a compiler built is not source.
        is_importable = str(path.parent) in sys.path or name.rpartition(".")[0] in sys.modules
        if name.startswith(FILE_MODULE_PREFIX) or not (path.suffix == ".py" or is_importable):
            return None
        if "site-packages" not in path.parts and path.is_relative_to(sysconfig.get_path("stdlib")):
            return None
        if is_installed(path) and package not in self._own_packages:
            if name != package:
                return None
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                return name, importlib.metadata.version(name)
            if isinstance(version := attributes.get("__version__"), str):
                return name, version
        try:
            return name, digest(path.read_bytes())
        except OSError:
            return None
