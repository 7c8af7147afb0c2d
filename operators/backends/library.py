"""An optional library: whether it can run here, found without importing it where possible."""

import contextlib
import importlib
import importlib.machinery
import importlib.metadata
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import ModuleType

import torch

MACHINE_CODE = "its kernels are machine code, which the virtual GPU cannot run"


@dataclass
class Library:
    title: str
    module: str
    provides: str  # an attribute that `module` has if the library is whole
    install: str
    distribution: str | None = None  # where another package ships a module of the same name
    architectures: range = range(80, 1000)  # NVIDIA's, as in sm_80
    runs_on_rocm: bool = False
    is_machine_code: bool = True  # if not, the virtual GPU can run it
    before_import: Callable[[], None] | None = None
    changes_settings: bool = False  # its import does, so they are put back for the other backends

    def load(self) -> ModuleType:
        if self.before_import:
            self.before_import()
        must_undo = self.changes_settings and self.module not in sys.modules
        with _settings_kept() if must_undo else contextlib.nullcontext():
            return importlib.import_module(self.module)

    def unavailable(self, device: torch.device) -> str | None:
        if self.is_machine_code and is_virtual():
            return MACHINE_CODE
        if not self._is_installed():
            return f"{self.title} is not installed: {self.install}"
        if device.type != "cuda":
            return f"{self.title} needs a CUDA GPU"
        if reason := self._wrong_gpu(device):
            return reason
        try:
            module = self.load()
        except Exception as error:
            cause = " ".join(f"{type(error).__name__}: {error}".split())[:160]
            return f"{self.title} does not import ({cause}): {self.install}"
        if not hasattr(module, self.provides):
            return f"this {self.title} has no {self.module}.{self.provides}: {self.install}"
        return None

    def _wrong_gpu(self, device: torch.device) -> str | None:
        if torch.version.hip and not self.runs_on_rocm:
            return f"{self.title} needs an NVIDIA GPU"
        found, known = architecture(device), self.architectures
        if found is not None and found < known.start:
            return f"{self.title} needs sm_{known.start} or later, not sm_{found}"
        if found is not None and found >= known.stop:
            return f"{self.title} needs sm_{known.stop - 1} or earlier, not sm_{found}"
        return None

    def _is_installed(self) -> bool:
        if self.distribution:
            return any(True for _ in importlib.metadata.distributions(name=self.distribution))
        # find_spec of a dotted name would import its parents.
        top, *children = self.module.split(".")
        spec = importlib.util.find_spec(top)
        for child in children:
            folders = list(spec.submodule_search_locations or ()) if spec else []
            spec = importlib.machinery.PathFinder.find_spec(child, folders)
        return spec is not None


@contextlib.contextmanager
def _settings_kept() -> Iterator[None]:
    """vLLM switches off SDPA's cuDNN kernel. It and SGLang set the compilers' variables."""
    environment, has_cudnn = dict(os.environ), torch.backends.cuda.cudnn_sdp_enabled()
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(has_cudnn)
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)


def is_virtual() -> bool:
    """Whether this process's GPUs are the virtual ones of `--arch`."""
    return "TRITONBENCH_ATTN_VIRTUAL_GPU" in os.environ


def architecture(device: torch.device) -> int | None:
    """90 for an H100; None for anything but an NVIDIA GPU."""
    if device.type != "cuda" or torch.version.hip:
        return None
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor
