"""The real devices. This is the only timing code that needs CUDA, so it stays thin."""

import contextlib
import math
import os
import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

from tritonbench_attn.errors import EXCLUSIVE_MODE, CaptureError, GpuTakenError, UsageError
from tritonbench_attn.hardware import nvml
from tritonbench_attn.hardware.interface import Call, DeviceKernel, Event
from tritonbench_attn.results.records import Clocks

T = TypeVar("T")
_MIB = 1 << 20
_SHARE_KEPT_UNUSED = 1 / 64  # of a GPU's memory, by a process that shares it

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs each start and stop


class Observed(NamedTuple):
    kernels: list[str]
    peak_bytes: int  # the most that was allocated at once


class TorchDevice(ABC):
    def __init__(self, torch_device: torch.device) -> None:
        self.torch_device = torch_device
        # A device is opened before a user's code is loaded, and keeps the clocks that it finds.
        self._clock = time.perf_counter

    def now_ms(self) -> float:
        return self._clock() * 1e3

    @abstractmethod
    def synchronize(self) -> None: ...

    @abstractmethod
    def observe(self, call: Call) -> Observed:
        """Makes one call under the profiler."""

    def flush_cache(self) -> None:
        # By reading: a write would leave dirty lines, for the timed kernel to write back.
        self._flush_buffer.sum()

    def is_usable(self) -> bool:
        """Whether the device still computes. It does not after an illegal memory access."""
        try:
            ones = torch.ones(2, 2, device=self.torch_device)
            self.synchronize()
            return float((ones @ ones).sum()) == 8
        except Exception:
            return False

    @cached_property
    def _flush_buffer(self) -> torch.Tensor:
        # Floats, as torch sums integers by first writing a wider copy.
        return torch.ones(self._flush_bytes() // 4, dtype=torch.float32, device=self.torch_device)

    @abstractmethod
    def _flush_bytes(self) -> int: ...


class Cpu(TorchDevice):
    def synchronize(self) -> None:
        """Does nothing, as a CPU queues no work."""

    def observe(self, call: Call) -> Observed:
        with profiling(profile_memory=True) as profile:
            call()
        events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
        held = peak = 0
        for event in events:
            held += event.nbytes()
            peak = max(peak, held)
        return Observed(_slowest_operators(events), peak)

    def _flush_bytes(self) -> int:
        try:
            kib = Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text()
            l2 = int(kib.strip().removesuffix("K")) * 1024
        except (OSError, ValueError):
            l2 = 2 * _MIB
        return 2 * l2 * torch.get_num_threads()


class Gpu(TorchDevice):
    def __init__(self, torch_device: torch.device) -> None:
        super().__init__(torch_device)
        self._api = torch.get_device_module(torch_device)
        self._api.set_device(torch_device)  # Triton launches on the current device
        # These are kept as they are now, so that a kernel cannot replace them later.
        self._synchronize = self._api.synchronize
        kind = self._api.Event
        methods = ("record", "query", "synchronize", "elapsed_time")
        self._event_kind = type("Event", (kind,), {name: getattr(kind, name) for name in methods})

    def synchronize(self) -> None:
        self._synchronize(self.torch_device)

    def event(self) -> Event:
        event: Event = self._event_kind(enable_timing=True)
        return event

    def spin(self, ms: float) -> None:
        self._spin_units(math.ceil(ms / self._spin_unit_ms))

    def leave_default_stream(self) -> None:
        """Moves to a new stream, as a graph cannot capture the default one."""
        if torch.cuda.current_stream() == torch.cuda.default_stream():
            self.synchronize()
            torch.cuda.set_stream(torch.cuda.Stream())

    def clocks_during(self, call: Call) -> Clocks | None:
        """Reads the clocks as a second call starts, since an idle GPU shows no throttling."""
        first_has_ended = self.event()
        call()
        first_has_ended.record()
        call()
        first_has_ended.synchronize()
        return nvml.read_clocks(self.torch_device)

    def give_back_memory(self) -> None:
        """Frees the allocator's unused blocks for other processes, if they are worth the time."""
        unused = self._api.memory_reserved() - self._api.memory_allocated()
        total = self._api.get_device_properties(self.torch_device).total_memory
        if unused > _SHARE_KEPT_UNUSED * total:
            self._api.empty_cache()

    def capture(self, call: Call) -> Call:
        for _ in range(3):  # lazy initialisation must not land in the graph
            call()
        return capture_graph(call, torch.cuda.current_stream())

    def kernel_times(self, call: Call) -> list[DeviceKernel]:
        with profiling(use_device=self.torch_device.type) as profile:
            call()
            self.synchronize()
        events = sorted(profile.kineto_results.events(), key=lambda event: event.correlation_id())
        origin = profile.kineto_results.trace_start_ns()  # a float cannot hold a date to the µs
        return [
            DeviceKernel(
                event.name(),
                (event.start_ns() - origin) / 1e6,
                event.duration_ns() / 1e6,
                event.device_resource_id(),
            )
            for event in events
            if event.device_type().name != "CPU" and not event.is_user_annotation()
        ]

    def observe(self, call: Call) -> Observed:
        self.synchronize()
        self._api.reset_peak_memory_stats()
        before = self._api.memory_allocated()
        kernels = self.kernel_times(call)
        peak = self._api.max_memory_allocated() - before
        return Observed(list(dict.fromkeys(kernel.name for kernel in kernels)), peak)

    def _flush_bytes(self) -> int:
        properties = self._api.get_device_properties(self.torch_device)
        # At least 256 MiB: AMD's last-level cache is that large, and is not reported as L2.
        return max(256 * _MIB, 2 * getattr(properties, "L2_cache_size", 0))

    def _spin_units(self, units: int) -> None:
        if self.torch_device.type == "cuda":
            torch.cuda._sleep(units * 10_000)  # clock cycles
        else:  # one number, read over and over, so that a warm cache stays warm
            repeated = torch.ones(1, device=self.torch_device).expand(1 << 26)
            for _ in range(units):
                repeated.sum()

    @cached_property
    def _spin_unit_ms(self) -> float:
        start, end = self.event(), self.event()
        self._spin_units(100)
        start.record()
        self._spin_units(100)
        end.record()
        self.synchronize()
        return start.elapsed_time(end) / 100


def capture_graph(call: Callable[[], T], stream: torch.cuda.Stream) -> Callable[[], T]:
    """Records `call` on `stream`. The result replays it, and returns what `call` returned."""
    graph = torch.cuda.CUDAGraph()
    try:
        with torch.cuda.graph(graph, stream=stream):
            result = call()
    except RuntimeError as error:
        raise CaptureError(f"it cannot be captured in a CUDA graph: {error}") from error

    def replay() -> T:
        graph.replay()
        return result

    return replay


def open_device(name: str | None) -> TorchDevice:
    """Opens the named device and makes it current. The default is the accelerator, or the CPU."""
    found = torch.accelerator.current_accelerator(check_available=True)
    if name is None:
        name = found.type if found and found.type != "mps" else "cpu"
    elif name.isdigit():
        name = f"{found.type if found else 'cuda'}:{name}"
    try:
        device = torch.device(name)
    except RuntimeError:
        raise UsageError(f"unknown device {name!r}: try cpu, cuda, cuda:1 or xpu") from None
    if device.type == "cpu":
        return Cpu(torch.device("cpu"))
    if device.type == "mps":
        raise UsageError("--device mps: it has no float64, which the reference needs")
    if found is None or found.type != device.type:
        raise UsageError(
            f"--device {name}: torch {torch.__version__} finds no {device.type} GPU here. "
            f"Use --device {found.type if found else 'cpu'}"
        )
    index, count = device.index or 0, torch.accelerator.device_count()
    if index >= count:
        raise UsageError(f"--device {name}: there are only {count} {device.type} devices")
    return _open_gpu(torch.device(device.type, index))


def _open_gpu(device: torch.device) -> Gpu:
    try:
        gpu = Gpu(device)
        gpu.synchronize()  # which needs a context
    except RuntimeError as error:
        if nvml.is_exclusive(device):
            raise GpuTakenError(
                f"{device} is in {EXCLUSIVE_MODE} mode, and another process holds it"
            ) from error
        raise
    return gpu


@contextlib.contextmanager
def profiling(**options: Any) -> Iterator[Any]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with torch.autograd.profiler.profile(use_kineto=True, **options) as profile:
            yield profile


def _slowest_operators(events: list[Any]) -> list[str]:
    """Names the slowest few operators, which on a CPU are the nearest thing to kernels."""
    spent: dict[str, int] = {}
    for event in events:
        if "::" in event.name() and not event.name().startswith("autograd::"):
            spent[event.name()] = spent.get(event.name(), 0) + event.duration_ns()
    return sorted(spent, key=lambda name: -spent[name])[:6]
