"""Compiles runtime.c and nvml.c, and loads them ahead of NVIDIA's own libraries."""

import ctypes
import importlib.util
import os
import runpy
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tritonbench_attn.errors import UsageError
from tritonbench_attn.launches.targets import Target

# The library of NVIDIA's that each source file takes the name of.
_NAMES = {"runtime.c": "libcuda.so.1", "nvml.c": "libnvidia-ml.so.1"}
_library: ctypes.CDLL | None = None


class _Lacking(UsageError):
    """This machine lacks something that the virtual GPU needs."""

    def __init__(self, what: str) -> None:
        super().__init__(f"--arch: the virtual GPU needs {what}")
        self.what = what


def load(target: Target, devices: int) -> None:
    """Builds and loads the runtime, or raises UsageError that names what this machine lacks."""
    global _library
    if sys.platform != "linux":
        raise _Lacking(f"Linux, and this is {sys.platform}")
    major, minor = _cuda_version()
    with tempfile.TemporaryDirectory() as folder:
        _library = ctypes.CDLL(str(_compile("runtime.c", major, Path(folder))), ctypes.RTLD_GLOBAL)
        ctypes.CDLL(str(_compile("nvml.c", major, Path(folder))))
    _library.virtual_gpu_refusals.restype = ctypes.c_long
    _library.virtual_gpu_describe(
        f"NVIDIA {target.example} (virtual {target.name})".encode(),
        *target.capability,
        target.multiprocessors,
        ctypes.c_size_t(target.shared_bytes),
        ctypes.c_size_t(target.memory_bytes),
        target.l2_bytes,
        devices,
        1000 * major + 10 * minor,
    )


def lack() -> str | None:
    """Says what this machine lacks for a virtual GPU, or returns None."""
    try:
        with tempfile.TemporaryDirectory() as folder:
            _compile("runtime.c", _cuda_version()[0], Path(folder))
    except _Lacking as error:
        return error.what
    return None


def refusals() -> int:
    """Counts how often machine code has been refused in this process."""
    return int(_library.virtual_gpu_refusals()) if _library else 0


def count_refusal() -> None:
    assert _library is not None
    _library.virtual_gpu_refuse()


def _cuda_version() -> tuple[int, int]:
    """Reads the CUDA version of the installed torch, without importing it."""
    (folder,) = _folders_of("torch")
    build = runpy.run_path(str(folder / "version.py"))
    if not build.get("cuda"):
        raise _Lacking(f"a CUDA build of torch, and {build['__version__']} is not one")
    major, minor = build["cuda"].split(".")[:2]
    return int(major), int(minor)


def _compile(source: str, cuda_major: int, folder: Path) -> Path:
    compiler = shlex.split(os.environ.get("CC") or "cc")
    if not shutil.which(compiler[0]):
        raise _Lacking(f"a C compiler, and there is no {compiler[0]}: install gcc, or set CC")
    library = folder / _NAMES[source]
    command = [*compiler, "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-o", str(library)]
    command += [f"-I{headers}" for headers in _headers(cuda_major)]
    command += [str(Path(__file__).with_name(source)), "-ldl"]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise _Lacking(f"a C compiler that works, and {compiler[0]} said: {done.stderr[:500]}")
    return library


def _headers(cuda_major: int) -> list[Path]:
    """Finds the headers of torch's own runtime, whose structures change with each major version."""
    if not (triton := _folders_of("triton")):
        raise _Lacking("triton: pip install triton")
    candidates = [
        root / name / "include"
        for root in _folders_of("nvidia")
        for name in (f"cu{cuda_major}", "cuda_runtime")
    ]
    candidates.append(Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include"))
    for folder in candidates:
        if (folder / "driver_types.h").is_file():
            # NVIDIA's wheels leave out the crt/ headers that theirs include. Triton ships them.
            return [folder, triton[0] / "backends/nvidia/include"]
    raise _Lacking(f"the headers of torch's CUDA {cuda_major} runtime: set CUDA_HOME")


def _folders_of(package: str) -> list[Path]:
    spec = importlib.util.find_spec(package)
    if spec is None:
        return []
    return [Path(folder) for folder in spec.submodule_search_locations or ()]
