"""Who is running in a worker, and until when, in memory that the supervisor shares.

It outlives the worker, so a crash is blamed on the right backend. Updating it wakes no other
process, so it does not disturb a measurement.
"""

import math
import mmap
import os

_SIZE = 1024
_NAME_AT = 8


class Watch:
    def __init__(self, descriptor: int) -> None:
        os.ftruncate(descriptor, _SIZE)
        self._memory = mmap.mmap(descriptor, _SIZE)
        self._deadline = memoryview(self._memory)[:_NAME_AT].cast("d")
        self.clear()

    def set(self, name: str, deadline: float) -> None:
        """Says who is running. `deadline` is on `time.monotonic`, which all processes share."""
        encoded = os.fsencode(name)[: _SIZE - _NAME_AT - 1] + b"\0"
        self._memory[_NAME_AT : _NAME_AT + len(encoded)] = encoded
        self._deadline[0] = deadline

    def clear(self) -> None:
        self._deadline[0] = math.inf
        self._memory[_NAME_AT] = 0

    @property
    def name(self) -> str | None:
        return os.fsdecode(self._memory[_NAME_AT:].partition(b"\0")[0]) or None

    @property
    def deadline(self) -> float:
        return self._deadline[0]
