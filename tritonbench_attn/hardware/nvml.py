"""Reads an NVIDIA GPU's driver, compute mode, clocks and throttling. It never changes a setting."""

import functools
from collections.abc import Iterable
from typing import Any

import torch

from tritonbench_attn.results.records import Clocks

# nvmlClocksEventReasons, without those that say the GPU is idle or at its configured clock.
_THROTTLE_BITS = {
    0x04: "power cap",
    0x08: "hardware slowdown",
    0x20: "software thermal limit",
    0x40: "hardware thermal limit",
    0x80: "power brake",
}


def driver_version(device: torch.device) -> str | None:
    if (nvml := _library(device)) is None:
        return None
    version = _ask(nvml, "nvmlSystemGetDriverVersion")
    return None if version is None else str(version)


def is_exclusive(device: torch.device) -> bool:
    """Whether only one process at a time can have a context on it."""
    if (nvml := _library(device)) is None or (gpu := _handle(nvml, device)) is None:
        return False
    mode = _ask(nvml, "nvmlDeviceGetComputeMode", gpu)
    return bool(mode == nvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS)


def slowest(readings: Iterable[Clocks | None]) -> Clocks | None:
    """Returns the reading with the lowest clock; of equal ones, the most throttled."""

    def speed(clocks: Clocks) -> tuple[int, int]:
        return clocks["sm_mhz"] or 0, -len(clocks["throttled_by"] or ())

    return min(filter(None, readings), key=speed, default=None)


def read_clocks(device: torch.device) -> Clocks | None:
    """Reads the clocks now. Any that this GPU or driver does not offer is None."""
    if (nvml := _library(device)) is None or (gpu := _handle(nvml, device)) is None:
        return None
    reasons = _ask(nvml, "nvmlDeviceGetCurrentClocksEventReasons", gpu)
    if reasons is None:  # older drivers have only this name, which CUDA 14 drops
        reasons = _ask(nvml, "nvmlDeviceGetCurrentClocksThrottleReasons", gpu)
    causes = [name for bit, name in _THROTTLE_BITS.items() if bit & (reasons or 0)]
    return {
        "sm_mhz": _ask(nvml, "nvmlDeviceGetClockInfo", gpu, nvml.NVML_CLOCK_SM),
        "max_sm_mhz": _ask(nvml, "nvmlDeviceGetMaxClockInfo", gpu, nvml.NVML_CLOCK_SM),
        "memory_mhz": _ask(nvml, "nvmlDeviceGetClockInfo", gpu, nvml.NVML_CLOCK_MEM),
        "throttled_by": None if reasons is None else causes,
    }


@functools.cache
def _library(device: torch.device) -> Any:
    if device.type != "cuda":
        return None
    try:
        import pynvml
    except ImportError:
        return None
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None
    return pynvml


@functools.cache
def _handle(nvml: Any, device: torch.device) -> Any:
    """Returns the handle of the whole GPU, also for a MIG slice, as slices share its clocks."""
    # By UUID: CUDA_VISIBLE_DEVICES renumbers torch's devices, but not NVML's.
    uuid = torch.cuda.get_device_properties(device).uuid
    if (gpu := _ask(nvml, "nvmlDeviceGetHandleByUUID", f"GPU-{uuid}")) is not None:
        return gpu
    if (mig := _ask(nvml, "nvmlDeviceGetHandleByUUID", f"MIG-{uuid}")) is not None:
        return _ask(nvml, "nvmlDeviceGetDeviceHandleFromMigDeviceHandle", mig)
    return None


def _ask(nvml: Any, query: str, *arguments: Any) -> Any:
    """Makes a query. Returns None if the bindings, the driver or the GPU lack it."""
    if not hasattr(nvml, query):
        return None
    try:
        return getattr(nvml, query)(*arguments)
    except nvml.NVMLError:
        return None
