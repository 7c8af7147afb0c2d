"""A virtual GPU with a simulated clock, on which the real timers run.

Its costs are known, and say nothing about speed. Each torch operator takes OPERATOR_MS, each Triton
launch LAUNCH_MS, and `torch.cuda._sleep` a millisecond for each million cycles. All that is inside
`kernel(ms)` takes that long together.

Unlike a GPU, it also does work while capturing it, cannot capture random operators, and has no
profiler. As work is done at once, streams cannot race. A backward runs on its caller's thread.
"""

import contextlib
import ctypes
import dataclasses
import json
import os
import subprocess
import tempfile
import traceback
from pathlib import Path

from tests.clock.cuda import Cuda, CudaError, Work
from tests.clock.l2 import L2
from tritonbench_attn.emulator import virtual_gpu
from tritonbench_attn.launches.targets import TARGETS

OPERATOR_MS = 0.01
LAUNCH_MS = 2.0
FULL_MHZ, THROTTLED_MHZ = 1980, 900
HOT = "hot"  # while a kernel of this name runs, the GPU is throttled
VARIABLE = "TEST_SIMULATED_GPU"
_UNKNOWN_ERROR = 999

cuda = l2 = None  # of this process, once it is installed
_is_inside_kernel = False


def environment(folder, *, exclusive=False, **sizes):
    """Gives a command's workers one simulated GPU. `sizes` are `memory_bytes` and `l2_bytes`."""
    here = Path(__file__).parent
    settings = {"folder": str(folder), "exclusive": exclusive, **sizes}
    paths = [str(here / "site"), str(here.parents[1]), os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, paths)), VARIABLE: json.dumps(settings)}


def install(folder, *, exclusive=False, **sizes):
    """Call it before torch is imported."""
    load(folder, **sizes)
    start_the_clock(exclusive)


def load(folder, **sizes):
    global cuda, l2
    target = dataclasses.replace(TARGETS[os.environ.get("TEST_ARCH", "sm_90")], **sizes)
    cuda, l2 = Cuda(folder, target.memory_bytes), L2(target.l2_bytes)
    _load_forwarding()
    virtual_gpu.install(target)


def start_the_clock(exclusive):
    """Call it once the virtual GPU has passed its self-test."""
    import torch

    from tests.clock import nvml, queueing
    from tritonbench_attn.hardware.devices import Gpu

    virtual_gpu.has_clock = True
    cuda.is_exclusive = exclusive  # only now, as a real GPU has no self-test to make a context
    # torch's allocator holds its lock while `_answer` waits for the GIL. Autograd's thread frees
    # tensors while it holds the GIL, so the two would now and then deadlock.
    torch.autograd.set_multithreading_enabled(False)
    queueing.install()
    nvml.install()
    Gpu.now_ms = lambda self: cuda.host_ms
    Gpu.kernel_times = _profile_nothing


def _profile_nothing(gpu, call):
    """From torch 2.16 on, the real profiler crashes on a virtual GPU."""
    call()
    gpu.synchronize()
    return []


@contextlib.contextmanager
def kernel(ms, name="kernel"):
    """The operators in the block count as one kernel."""
    global _is_inside_kernel
    _is_inside_kernel = True
    try:
        yield
    finally:
        _is_inside_kernel = False
    submit(Work(name, ms))


def submit(work):
    import torch

    if _is_inside_kernel:
        work = dataclasses.replace(work, ms=0)
    cuda.submit(work, torch.cuda.current_stream().cuda_stream)


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, *[ctypes.c_size_t] * 4)
def _answer(function, *arguments):
    try:
        return getattr(cuda, function.decode())(*arguments) or 0
    except CudaError as error:
        return error.args[0]
    except Exception:  # ctypes would drop it, and return anything
        traceback.print_exc()
        return _UNKNOWN_ERROR


def _load_forwarding():
    source = Path(__file__).with_name("forward.c")
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "forward.so")
        subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
        ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL).forward_to(_answer)
