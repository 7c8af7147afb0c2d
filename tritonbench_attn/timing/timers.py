"""Four ways to time one call. A timer that cannot do its job raises; none stands in for another."""

import statistics
from abc import ABC, abstractmethod
from typing import NamedTuple

from tritonbench_attn.timing.device import Accelerator, Call, Device

TIMERS = ("events", "cudagraph", "profiler", "wall")
_MIN_SPIN_MS, _MAX_SPIN_MS = 0.1, 250.0
_STRAY_WORK_MS = 0.05
_PROFILER_ERROR_MS = 0.005
_FIRST_PROFILES, _PROFILE_TRIES = 3, 8


class Reading(NamedTuple):
    ms: float
    host_ms: float  # until the call returned: on a GPU, the cost of launching it


class TimerError(RuntimeError):
    pass


class Timer(ABC):
    def __init__(self, device: Device, call: Call, *, cold: bool = True) -> None:
        self.call = call  # exactly what is timed, so that its answer can be checked
        self.before_call: Call = lambda: None  # untimed, and also before a sample is retaken
        self.result: object = None  # of the last call, held so that freeing it is not timed
        self._device, self._is_cold = device, cold

    @abstractmethod
    def sample(self) -> Reading:
        """Time one call. The device is idle before and after."""

    def warnings(self, longest_kernel_ms: float = 0) -> list[str]:
        """Doubts about the samples so far, given what a profiler saw of the same call."""
        return []

    def _prepare_cache(self) -> None:
        if self._is_cold:
            self._device.flush_cache()

    def _prepare_inputs(self) -> None:
        self.result = None
        self.before_call()

    def _launch(self) -> float:
        """Returns the host's time."""
        started = self._device.now_ms()
        self.result = self.call()
        return self._device.now_ms() - started


class WallTimer(Timer):
    """What a caller who waits for the result sees, launch cost included."""

    def sample(self) -> Reading:
        device = self._device
        self._prepare_inputs()
        self._prepare_cache()
        device.synchronize()
        started = device.now_ms()
        host_ms = self._launch()
        device.synchronize()
        return Reading(device.now_ms() - started, host_ms)


class EventTimer(Timer):
    """Device time alone: the device spins while the host queues the call between two events."""

    _device: Accelerator

    def __init__(self, device: Accelerator, call: Call, *, cold: bool = True) -> None:
        super().__init__(device, call, cold=cold)
        self._spin_ms = _MIN_SPIN_MS
        self._call_synchronises = False
        self._stray_ms: list[float] = []
        self._spans_ms: list[float] = []

    def sample(self) -> Reading:
        while True:
            reading, host_was_late = self._attempt()
            if not host_was_late or self._call_synchronises:
                self._spin_ms = min(_MAX_SPIN_MS, _MIN_SPIN_MS + 2 * reading.host_ms)
                return reading
            self._call_synchronises = self._spin_ms >= _MAX_SPIN_MS
            self._spin_ms = min(_MAX_SPIN_MS, 2 * self._spin_ms)

    def warnings(self, longest_kernel_ms: float = 0) -> list[str]:
        found = []
        if self._call_synchronises:
            found.append("the call synchronises with the host, so its time includes host delays")
        # Another stream's work may outlast the end event, or run early, during the spin.
        ends_late = statistics.median(self._stray_ms) > _STRAY_WORK_MS
        if (
            ends_late
            or statistics.median(self._spans_ms) + _PROFILER_ERROR_MS < 0.8 * longest_kernel_ms
        ):
            found.append("it runs work on another stream, which this timer misses")
        return found

    def _attempt(self) -> tuple[Reading, bool]:
        device = self._device
        self._prepare_inputs()
        start, end = device.event(), device.event()
        if not self._call_synchronises:
            device.spin(self._spin_ms)
        self._prepare_cache()
        start.record()
        host_ms = self._launch()
        end.record()
        # Had the device already begun, it may have sat idle inside the timed span.
        host_was_late = start.query()
        end.synchronize()
        waited_ms = self._synchronize_ms()
        idle_ms = self._synchronize_ms()  # what the call alone costs, which is more on a busy host
        self._stray_ms.append(waited_ms - idle_ms)
        self._spans_ms.append(start.elapsed_time(end))
        return Reading(self._spans_ms[-1], host_ms), host_was_late

    def _synchronize_ms(self) -> float:
        started = self._device.now_ms()
        self._device.synchronize()
        return self._device.now_ms() - started


class GraphTimer(EventTimer):
    """Events around a graph's replay. The flush stays outside the graph."""

    def __init__(self, device: Accelerator, call: Call, *, cold: bool = True) -> None:
        super().__init__(device, device.capture(call), cold=cold)


class ProfilerTimer(Timer):
    """The sum of the kernels' own durations, without the gaps between them."""

    _device: Accelerator

    _kernel_count = 0

    def sample(self) -> Reading:
        # CUPTI now and then drops a profile's first kernels, so a short profile is retaken.
        if not self._kernel_count:
            self._kernel_count = max(self._profile()[1] for _ in range(_FIRST_PROFILES))
        if not self._kernel_count:
            raise TimerError("the profiler saw no kernel")
        for _ in range(_PROFILE_TRIES):
            reading, count = self._profile()
            if count >= self._kernel_count:
                return reading
        raise TimerError(f"the profiler saw {self._kernel_count} kernels at first, and then fewer")

    def _profile(self) -> tuple[Reading, int]:
        launches: list[float] = []
        self._prepare_inputs()
        self._prepare_cache()
        self._device.synchronize()
        kernels = self._device.kernel_times(lambda: launches.append(self._launch()))
        return Reading(sum(ms for _, ms in kernels), launches[0]), len(kernels)


def make_timer(name: str, device: Device, call: Call, *, cold: bool) -> Timer:
    """All but the wall clock need an Accelerator."""
    kinds: dict[str, type[Timer]] = {
        "events": EventTimer,
        "cudagraph": GraphTimer,
        "profiler": ProfilerTimer,
        "wall": WallTimer,
    }
    return kinds[name](device, call, cold=cold)
