"""Four ways to time one call. A timer that cannot do its job raises; none stands in for another."""

import statistics
from abc import ABC, abstractmethod
from typing import NamedTuple

from tritonbench_attn.hardware.interface import Accelerator, Call, Device, DeviceKernel

_MIN_SPIN_MS, _MAX_SPIN_MS = 0.1, 250.0
_STRAY_WORK_MS = 0.05
_PROFILER_ERROR_MS = 0.005
_PROFILER_SLOWDOWN = 2  # of the host, whose launches the spin must outlast
_FIRST_PROFILES, _PROFILE_TRIES = 3, 8


class Reading(NamedTuple):
    ms: float
    host_ms: float  # until the call returned: on a GPU, the cost of launching it

    @property
    def longer_ms(self) -> float:
        """How long the call kept the device or the host busy, whichever was longer."""
        return max(self.ms, self.host_ms)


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
        """Times one call. The device is idle before and after."""

    def warnings(self) -> list[str]:
        """Returns any doubts about the samples so far."""
        return []

    def require_all_work_timed(self) -> None:
        """Raises TimerError if the samples so far may lack some of the call's work."""
        return  # a timer that waits for the whole device misses none

    def _prepare_cache(self) -> None:
        if self._is_cold:
            self._device.flush_cache()

    def _prepare_inputs(self) -> None:
        self.result = None
        self.before_call()

    def _launch(self) -> float:
        """Makes the call, and returns the host's time for it."""
        started = self._device.now_ms()
        self.result = self.call()
        return self._device.now_ms() - started


class WallTimer(Timer):
    """Times what a caller who waits for the result sees, launch cost included."""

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
    """Times the device alone. It spins while the host queues the call between two events."""

    _device: Accelerator

    def __init__(self, device: Accelerator, call: Call, *, cold: bool = True) -> None:
        super().__init__(device, call, cold=cold)
        self._spin_ms = _MIN_SPIN_MS
        self._call_synchronises = False
        self._stray_ms: list[float] = []

    def sample(self) -> Reading:
        while True:
            reading, host_was_late = self._attempt()
            if not host_was_late or self._call_synchronises:
                self._spin_ms = min(_MAX_SPIN_MS, _MIN_SPIN_MS + 2 * reading.host_ms)
                return reading
            self._call_synchronises = self._spin_ms >= _MAX_SPIN_MS
            self._spin_ms = min(_MAX_SPIN_MS, 2 * self._spin_ms)

    def warnings(self) -> list[str]:
        if self._call_synchronises:
            return ["the call synchronises with the host, so its time includes host delays"]
        return []

    def require_all_work_timed(self) -> None:
        """Raises TimerError if another stream's work ends after the events, or runs before."""
        ends_late = bool(self._stray_ms) and statistics.median(self._stray_ms) > _STRAY_WORK_MS
        if ends_late or self._profile_outside_ms() > _PROFILER_ERROR_MS:
            raise TimerError(
                "it runs work on another stream, outside the timer's events. Fork that stream from "
                "the current one and join it again with `wait_stream`, or use --timer wall"
            )

    def _profile_outside_ms(self) -> float:
        """Measures other streams' work outside two spins, which stand for the events."""
        device = self._device

        def between_spins() -> None:
            device.spin(_PROFILER_SLOWDOWN * self._spin_ms)
            self._launch()
            device.spin(_MIN_SPIN_MS)

        for _ in range(_FIRST_PROFILES):
            self._prepare_inputs()
            device.synchronize()
            kernels = device.kernel_times(between_spins)
            if not kernels:  # there is no profiler here
                break
            first, last = kernels[0], kernels[-1]
            if first is not last and first.is_spin and last.is_spin:  # else it dropped one
                start, end = first.start_ms + first.ms, last.start_ms
                others = (kernel for kernel in kernels if kernel.stream != first.stream)
                return max((_outside_ms(kernel, start, end) for kernel in others), default=0)
        return 0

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
        return Reading(start.elapsed_time(end), host_ms), host_was_late

    def _synchronize_ms(self) -> float:
        started = self._device.now_ms()
        self._device.synchronize()
        return self._device.now_ms() - started


class GraphTimer(EventTimer):
    """Times a CUDA graph's replay with events. The flush stays outside the graph."""

    def __init__(self, device: Accelerator, call: Call, *, cold: bool = True) -> None:
        super().__init__(device, device.capture(call), cold=cold)


class ProfilerTimer(Timer):
    """Adds up the kernels' own durations, without the gaps between them."""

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
        return Reading(sum(kernel.ms for kernel in kernels), launches[0]), len(kernels)


def _outside_ms(kernel: DeviceKernel, start_ms: float, end_ms: float) -> float:
    return max(start_ms - kernel.start_ms, kernel.start_ms + kernel.ms - end_ms, 0)


def make_timer(name: str, device: Device, call: Call, *, cold: bool) -> Timer:
    """Makes the named timer. All but the wall clock need an Accelerator."""
    kinds: dict[str, type[Timer]] = {
        "events": EventTimer,
        "cudagraph": GraphTimer,
        "profiler": ProfilerTimer,
        "wall": WallTimer,
    }
    return kinds[name](device, call, cold=cold)
