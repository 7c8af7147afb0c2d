"""The timers' `Accelerator` without torch: a host clock, an in-order queue and an L2 flag.

It tests the timers' own logic. tests/clock/ is for the code between them and CUDA.
"""

from tritonbench_attn.errors import CaptureError
from tritonbench_attn.hardware.interface import DeviceKernel

FLUSH_MS = 0.08
API_MS = 0.002  # what any call into the driver costs the host
WARM_FACTOR = 0.5


class FakeGpu:
    def __init__(self):
        self.host = 0.0
        self.busy_until = self.side_stream_until = 0.0
        self.cache_is_warm = False
        self.timeline = []  # as the profiler gives it
        self.capturing = None
        self.synchronize_ms = API_MS

    def now_ms(self):
        return self.host

    def synchronize(self):
        if self.capturing is not None:
            raise CaptureError("operation not permitted when stream is capturing")
        self.host = max(self.host, self.busy_until, self.side_stream_until) + self.synchronize_ms

    def flush_cache(self):
        self._queue("flush", FLUSH_MS)
        self.cache_is_warm = False

    def spin(self, ms):
        self._queue("spin_kernel", ms)

    def event(self):
        return FakeEvent(self)

    def capture(self, call):
        self.capturing = recorded = []
        try:
            result = call()
        finally:
            self.capturing = None

        def replay():
            for ms in recorded:
                self.kernel(ms)
            return result

        return replay

    def kernel_times(self, call):
        """Like a real profiler, it sees whatever was still running when it started."""
        opened = self.host
        call()
        self.synchronize()
        return [kernel for kernel in self.timeline if kernel.start_ms + kernel.ms > opened]

    def kernel(self, ms):
        """Takes `ms` from a cold cache, and less from a warm one."""
        if self.capturing is not None:
            self.capturing.append(ms)
            return
        self._queue("kernel", ms * (WARM_FACTOR if self.cache_is_warm else 1))
        self.cache_is_warm = True

    def side_kernel(self, ms, *, forks, joins):
        """On another stream, which may wait for the main one first, and be waited for after."""
        self.host += API_MS
        start = max(self.host, self.side_stream_until, self.busy_until if forks else 0)
        self.side_stream_until = start + ms
        self.timeline.append(DeviceKernel("kernel", start, ms, stream=1))
        if joins:
            self.busy_until = max(self.busy_until, self.side_stream_until)

    def pause_host(self, ms):
        self.host += ms

    def _queue(self, name, ms):
        self.host += API_MS
        start = max(self.host, self.busy_until)
        self.busy_until = start + ms
        self.timeline.append(DeviceKernel(name, start, ms, stream=0))


class FakeEvent:
    def __init__(self, gpu):
        self.gpu = gpu

    def record(self):
        self.gpu.host += API_MS
        self.at = max(self.gpu.host, self.gpu.busy_until)

    def query(self):
        return self.gpu.host >= self.at

    def synchronize(self):
        self.gpu.host = max(self.gpu.host, self.at) + API_MS

    def elapsed_time(self, end):
        if not (self.query() and end.query()):
            raise RuntimeError("device not ready")
        return end.at - self.at
