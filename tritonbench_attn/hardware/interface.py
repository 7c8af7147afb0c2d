"""All that the timers know of a device, so that they can be tested against a fake one."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

Call = Callable[[], object]


class DeviceKernel(NamedTuple):
    name: str
    start_ms: float
    ms: float
    stream: int

    @property
    def is_spin(self) -> bool:
        return "spin_kernel" in self.name  # that of `torch.cuda._sleep`


class Event(Protocol):
    def record(self) -> None: ...
    def query(self) -> bool: ...
    def synchronize(self) -> None: ...
    def elapsed_time(self, end: "Event", /) -> float: ...


class Device(Protocol):
    def now_ms(self) -> float:
        """Reads the host's clock."""

    def synchronize(self) -> None:
        """Waits for all queued work, on every stream."""

    def flush_cache(self) -> None:
        """Queues work that evicts everything from L2, and leaves nothing to be written back."""


class Accelerator(Device, Protocol):
    def event(self) -> Event: ...

    def spin(self, ms: float) -> None:
        """Queues work that keeps the device busy for about this long."""

    def capture(self, call: Call) -> Call:
        """Records `call` as a graph. The result replays it, and returns what `call` returned.

        Raises CaptureError.
        """

    def kernel_times(self, call: Call) -> list[DeviceKernel]:
        """Makes the call, and returns each kernel that ran, in the order of launching."""
