"""CUDA's streams, events, graphs and memory, on a simulated clock.

Work is really done at once, but is said to end later: each stream is a queue, and the host's clock
moves only when it calls CUDA or waits. The methods with CUDA's names answer forward.c.
"""

import ctypes
import fcntl
import os
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from tritonbench_attn.emulator.virtual_gpu import runtime

CALL_MS = 0.002  # what queueing work, or any call about time, costs the host

# From CUDA's driver_types.h.
OUT_OF_MEMORY, DEVICES_UNAVAILABLE, NOT_READY = 2, 46, 600
CAPTURE_UNSUPPORTED, CAPTURE_INVALIDATED = 900, 901
NOT_CAPTURING, CAPTURING, INVALIDATED = 0, 1, 2


class CudaError(Exception):
    """Its argument is the code that the call returns."""


@dataclass(frozen=True)
class Work:
    name: str
    ms: float
    redo: Callable[[], None] = lambda: None  # does it again on the same memory, in a replay


@dataclass
class Capture:
    graph: int
    streams: set[int]  # the first, and those that have since waited for one of them
    events: set[int] = field(default_factory=set)
    status: int = CAPTURING


class Cuda:
    """`folder` is where the processes that share this GPU learn of each other."""

    def __init__(self, folder, memory_bytes):
        self.host_ms = 0.0
        self.is_exclusive = False
        self.folder, self._memory_bytes = Path(folder), memory_bytes
        self._busy_until = defaultdict(float)  # by stream
        self._queued = []  # the name, start and end of the work that the host has not waited for
        self._events = {}
        self._graphs = defaultdict(list)
        self._capture = None
        self._blocks = {}  # each one's size, by its address
        self._context = None

    def submit(self, work, stream):
        self.host_ms += CALL_MS
        if self.is_capturing(stream):
            self._graphs[self._capture.graph].append(work)
        else:
            self._queue(work, stream)

    def is_capturing(self, stream):
        return self._capture is not None and stream in self._capture.streams

    def running(self):
        """The names of the work that the device is doing at the host's present moment."""
        return {name for name, start, end in self._queued if start <= self.host_ms < end}

    def _queue(self, work, stream):
        start = self._end_of(stream)
        self._busy_until[stream] = start + work.ms
        self._queued.append((work.name, start, start + work.ms))

    def _end_of(self, stream):
        return max(self.host_ms, self._busy_until[stream])

    def _wait_until(self, ms):
        self.host_ms = max(self.host_ms, ms) + CALL_MS
        self._queued = [each for each in self._queued if each[2] > self.host_ms]

    # Memory, and the context.

    def cudaSetDevice(self, device, *_):
        self._require_context()
        return runtime._library.cudaSetDevice(ctypes.c_int(device))

    def cudaMalloc(self, out, size, *_):
        self._require_context()
        others = (file for file in self.folder.glob("*.held") if psutil.pid_exists(int(file.stem)))
        if size + sum(file.stat().st_size for file in others) > self._memory_bytes:
            raise CudaError(OUT_OF_MEMORY)
        if error := runtime._library.cudaMalloc(ctypes.c_void_p(out), ctypes.c_size_t(size)):
            raise CudaError(error)
        self._blocks[ctypes.c_size_t.from_address(out).value] = size
        self._publish_memory()

    def cudaFree(self, block, *_):
        self._blocks.pop(block, None)
        self._publish_memory()
        self._wait_until(max(self._busy_until.values(), default=0))  # as the real one does
        return runtime._library.cudaFree(ctypes.c_void_p(block))

    def _publish_memory(self):
        """As the size of a sparse file, which other processes can read in one step."""
        with open(self.folder / f"{os.getpid()}.held", "a") as file:
            file.truncate(sum(self._blocks.values()))

    def _require_context(self):
        if not self.is_exclusive:
            return
        if self._context is None:
            self._context = os.open(self.folder / "context", os.O_CREAT | os.O_RDWR)
        try:
            fcntl.flock(self._context, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CudaError(DEVICES_UNAVAILABLE) from None

    # Streams and events.

    def cudaDeviceSynchronize(self, *_):
        self._require_context()
        if self._capture:
            self._invalidate_capture()
        self._wait_until(max(self._busy_until.values(), default=0))

    def cudaStreamSynchronize(self, stream, *_):
        if self.is_capturing(stream):
            self._invalidate_capture()
        self._wait_until(self._busy_until[stream])

    def cudaStreamQuery(self, stream, *_):
        self._require_passed(self._busy_until[stream])

    def cudaStreamWaitEvent(self, stream, event, *_):
        if self._capture and event in self._capture.events:
            self._capture.streams.add(stream)
        else:
            self._busy_until[stream] = max(self._busy_until[stream], self._events.get(event, 0))

    def cudaEventRecord(self, event, stream, *_):
        self.host_ms += CALL_MS
        if self.is_capturing(stream):
            self._capture.events.add(event)
        else:
            self._events[event] = self._end_of(stream)

    def cudaEventQuery(self, event, *_):
        self._require_passed(self._events.get(event, 0))

    def cudaEventSynchronize(self, event, *_):
        self._wait_until(self._events.get(event, 0))

    def cudaEventElapsedTime(self, out, start, end, *_):
        self._require_passed(max(self._events[start], self._events[end]))
        ctypes.c_float.from_address(out).value = self._events[end] - self._events[start]

    def _require_passed(self, ms):
        self.host_ms += CALL_MS
        if ms > self.host_ms:
            raise CudaError(NOT_READY)

    # Graphs.

    def cudaStreamBeginCapture(self, stream, *_):
        if self._capture or not stream:  # 0 is the default stream
            raise CudaError(CAPTURE_UNSUPPORTED)
        self._capture = Capture(len(self._graphs) + 1, {stream})
        self._graphs[self._capture.graph] = []

    def cudaStreamEndCapture(self, stream, out, *_):
        capture, self._capture = self._capture, None
        if capture.status == INVALIDATED:
            raise CudaError(CAPTURE_INVALIDATED)
        ctypes.c_size_t.from_address(out).value = capture.graph

    def cudaStreamIsCapturing(self, stream, out, *_):
        status = self._capture.status if self.is_capturing(stream) else NOT_CAPTURING
        ctypes.c_int.from_address(out).value = status

    def cudaStreamGetCaptureInfo(self, stream, status, identifier, graph):
        self.cudaStreamIsCapturing(stream, status)
        for out in (identifier, graph):
            if out and self.is_capturing(stream):
                ctypes.c_size_t.from_address(out).value = self._capture.graph

    def cudaGraphGetNodes(self, graph, nodes, count, *_):
        ctypes.c_size_t.from_address(count).value = len(self._graphs[graph])

    def cudaGraphInstantiateWithFlags(self, out, graph, *_):
        ctypes.c_size_t.from_address(out).value = graph

    def cudaGraphLaunch(self, graph, stream, *_):
        self.host_ms += CALL_MS
        for work in self._graphs[graph]:
            work.redo()
            self._queue(work, stream)

    def _invalidate_capture(self):
        self._capture.status = INVALIDATED
        raise CudaError(CAPTURE_UNSUPPORTED)
