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
        """The host's clock."""

    def synchronize(self) -> None:
        """Wait for all queued work, on every stream."""

    def flush_cache(self) -> None:
        """Queue work that evicts everything from L2, and leaves nothing to be written back."""


class Accelerator(Device, Protocol):
    def event(self) -> Event: ...

    def spin(self, ms: float) -> None:
        """Queue work that keeps the device busy for about this long."""

    def capture(self, call: Call) -> Call:
        """Record `call` as a graph. The result replays it, and returns what `call` returned.

        Raises CaptureError.
        """

    def kernel_times(self, call: Call) -> list[DeviceKernel]:
        """Each kernel that ran between entry and return, in the order of their launches."""
