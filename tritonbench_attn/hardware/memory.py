"""The host's memory: what fits in it, and how much of it a worker keeps."""

import contextlib
import ctypes
import resource

import psutil
import torch

from tritonbench_attn.emulator.virtual_gpu import computes_on_cpu
from tritonbench_attn.family import family_of
from tritonbench_attn.hardware.host import available_host_memory
from tritonbench_attn.problem import BaseCase

# The inputs as drawn, the copy that backends see, and the new values for the second check.
_COPIES = 3
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

mallopt = getattr(ctypes.CDLL(None), "mallopt", lambda *_: 0)  # only glibc has it


def too_large(case: BaseCase, device: torch.device) -> str | None:
    """Says why a case cannot fit with any backend, or returns None."""
    needed = _COPIES * family_of(case).input_bytes(case)
    if computes_on_cpu(device):
        room = available_host_memory()
    else:
        room = torch.get_device_module(device).get_device_properties(device).total_memory
    if needed <= room:
        return None
    return f"its tensors need {needed / 2**30:,.1f} GiB, and {device} has {room / 2**30:,.1f} GiB"


def limit_host_memory() -> None:
    """Makes a huge allocation raise. Linux would grant it, then swap or kill something."""
    with contextlib.suppress(AttributeError, OSError, ValueError):  # not Linux
        limit = psutil.Process().memory_info().data + int(0.9 * available_host_memory())
        soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
        if soft == resource.RLIM_INFINITY or limit < soft:
            resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))


def keep_freed_memory() -> None:
    """Has glibc reuse what a call frees, as a GPU's allocator does.

    By default it may hand that back to Linux, depending on what else lies on the heap. A call
    then pays for its pages again, and can take twice as long as the same call in another
    process.
    """
    mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that it takes
    mallopt(_M_TRIM_THRESHOLD, 1 << 30)
