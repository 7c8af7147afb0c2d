"""A virtual NVIDIA GPU: tensors are on `cuda:0`, and the CPU does their arithmetic.

It has three parts: a CUDA runtime over host memory, torch's CUDA operators served by its CPU
kernels, and Triton launches served by the interpreter. Importing this module imports no torch.
"""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from tritonbench_attn.emulator import interpreter
from tritonbench_attn.emulator.virtual_gpu import runtime
from tritonbench_attn.errors import MachineCodeError, RunError
from tritonbench_attn.launches.targets import Target

if TYPE_CHECKING:
    import torch

DEVICES = 2
# Holds the architecture while a virtual GPU is in use, for backends to read.
VARIABLE = "TRITONBENCH_ATTN_VIRTUAL_GPU"
# These describe the machine's own GPUs, or choose an allocator that needs a real driver.
_IGNORED_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
    "PYTORCH_NO_CUDA_MEMORY_CACHING",
    "PYTORCH_NVML_BASED_CUDA_CHECK",
)

_installed: Target | None = None
# Only the project's own tests give it one, which is simulated: see tests/clock/.
has_clock = False


def install(target: Target, *, interprets: bool = True) -> None:
    """Gives this process two virtual GPUs, for good. Call it before torch is imported.

    Unless it `interprets`, Triton can only compile, and `target` may be AMD's.
    """
    global _installed
    if "torch" in sys.modules:
        raise RunError("torch was imported before the virtual GPU, as by a sitecustomize.py")
    for name in _IGNORED_VARIABLES:
        os.environ.pop(name, None)
    # torch.compile's kernels are interpreted too. It would first time matmuls, to pad them or not.
    os.environ |= {"TORCHINDUCTOR_SHAPE_PADDING": "0", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    runtime.load(target, DEVICES)
    if interprets:
        interpreter.enable()
    from tritonbench_attn.emulator.virtual_gpu import operators, triton_driver

    operators.install()
    triton_driver.install(target)
    _installed = target
    _start(target)
    os.environ[VARIABLE] = target.name


def _start(target: Target) -> None:
    import torch

    from tritonbench_attn.emulator.virtual_gpu import self_test

    torch.cuda.init()
    self_test.require_passing(target)


def architecture() -> str | None:
    """Returns the architecture of this process's virtual GPU, if it has one."""
    return _installed.name if _installed else None


def is_virtual(device: "torch.device") -> bool:
    return _installed is not None and device.type == "cuda"


def lacks_clock(device: "torch.device") -> bool:
    """Whether `device` has no times, no order among its streams and no graphs."""
    return is_virtual(device) and not has_clock


def computes_on_cpu(device: "torch.device") -> bool:
    """Whether work on `device` must be sized for a CPU's speed and the host's memory."""
    return device.type == "cpu" or is_virtual(device)


@contextlib.contextmanager
def no_machine_code() -> Iterator[None]:
    """Raises MachineCodeError if the block tried to run any, whatever it did next.

    An extension may ignore a failed launch and return garbage, or fall back on other maths.
    Neither says anything about the kernel that a real GPU would have run.
    """
    before = runtime.refusals()
    try:
        yield
    except Exception as error:
        if runtime.refusals() == before or isinstance(error, MachineCodeError):
            raise
    if runtime.refusals() != before:
        raise MachineCodeError("a CUDA kernel, graph or timer that it uses")
