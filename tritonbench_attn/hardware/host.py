"""The cores and the memory that this process may use. Importing this needs no torch."""

import contextlib
import math
import os
from pathlib import Path

_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_CPU_QUOTA = "/sys/fs/cgroup/cpu.max"
_BYTES_A_WORKER = 2 * 2**30  # with torch, the largest of the gate's own trials, and a compiler


def available_host_memory() -> int:
    import psutil  # `report` and `compare` import this module, and must work without it

    room = [int(psutil.virtual_memory().available)]
    for path in _MEMORY_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
            room.append(int(Path(path).read_text()))
    return min(room)


def usable_cores() -> int:
    """Counts the cores that it may run on. A container may see many more than its quota."""
    cores = [os.cpu_count() or 1]
    with contextlib.suppress(AttributeError):  # not Linux
        cores.append(len(os.sched_getaffinity(0)))
    with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
        quota, period = map(int, Path(_CPU_QUOTA).read_text().split())
        cores.append(math.ceil(quota / period))
    return min(cores)


def default_jobs() -> int:
    """Returns how many workers the cores and the memory allow."""
    return max(1, min(usable_cores(), available_host_memory() // _BYTES_A_WORKER))
