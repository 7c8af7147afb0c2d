"""Finds races between the programs of a launch, which running them in turn would hide.

Each element remembers an access of each kind. Two accesses by different programs conflict unless
both read, both are atomic, or a store leaves the value as it was. A conflict is no race if atomics
on an integer order the two, as a lock or a counter of finished programs does.
"""

from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from tritonbench_attn.emulator.repairs.floats import Array
from tritonbench_attn.errors import InterpreterLimitError
from tritonbench_attn.user_code.frames import kernel_line

Program = tuple[int, ...]
Clock = dict[Program, int]  # of each program, the last access that is known to have happened

_MOST_ELEMENTS = 2**28  # of a storage, which costs up to 12 bytes each
_MOST_SPINS = 2000
# The arguments through which each kernel has written. After its first launch, reads of the others
# are not tracked, and they are nearly all of its accesses.
_written: dict[Any, set[str]] = {}


class AccessKind(Enum):
    LOAD = "loads"
    STORE = "stores"
    ATOMIC = "atomically updates"


@dataclass(frozen=True)
class Allocation:
    """The storage behind one argument. A view may rightly be used to reach all of it."""

    argument: str
    start: int
    nbytes: int


class _Access(NamedTuple):
    program: Program
    kind: AccessKind
    line: str


class Races:
    """Watches the accesses of one launch. `found` describes the first race."""

    def __init__(self, kernel: Any, allocations: list[Allocation]) -> None:
        self.found: str | None = None
        self._name = kernel.__name__
        is_known = kernel in _written
        self._written = _written.setdefault(kernel, set())
        self._tracked = {
            a.start for a in allocations if not is_known or a.argument in self._written
        }
        self._accesses = [_Access((), AccessKind.LOAD, "")]  # numbered from 1
        self._shadows: dict[tuple[int, int], dict[AccessKind, Array]] = {}
        self._released: dict[int, Clock] = {}  # by the address of an atomic
        self.begin(())

    def begin(self, program: Program) -> None:
        self._program, self._first_access = program, len(self._accesses)
        self._clock: Clock = {}
        self._last_seen, self._spins = b"", 0

    def tracks(self, kind: AccessKind, allocation: Allocation) -> bool:
        if kind is not AccessKind.LOAD:
            self._written.add(allocation.argument)
            self._tracked.add(allocation.start)
        return allocation.start in self._tracked and self.found is None

    def add(
        self,
        kind: AccessKind,
        allocation: Allocation,
        addresses: Array,
        size: int,
        changes: Array | None,
    ) -> None:
        """Records an access. `changes` marks the lanes in which a store alters memory."""
        if allocation.nbytes // size > _MOST_ELEMENTS or not addresses.size:
            return
        elements = (addresses.view(np.int64) - allocation.start) >> (size.bit_length() - 1)
        shadows = self._shadows.setdefault((allocation.start, size), {})
        access = _Access(self._program, kind, kernel_line())
        suspects = elements if changes is None else elements[changes]
        for other, shadow in shadows.items():
            if other is not kind or kind is AccessKind.STORE:
                self._compare(access, allocation, suspects, shadow.take(suspects))
        if kind not in shadows:
            shadows[kind] = np.zeros(allocation.nbytes // size, np.int32)
        if kind is not AccessKind.STORE:  # keep the first, so that a program cannot hide another's
            elements = elements[shadows[kind].take(elements) == 0]
        shadows[kind][elements] = len(self._accesses)
        self._accesses.append(access)

    def synchronize(self, addresses: Array, seen: Array, *, acquires: bool, releases: bool) -> None:
        """Records an atomic on integers, which returned `seen`."""
        latest = addresses.tobytes() + seen.tobytes()
        self._spins = self._spins + 1 if latest == self._last_seen else 0
        self._last_seen = latest
        if self._spins > _MOST_SPINS:
            raise InterpreterLimitError(f"a program of {self._name} that waits for a later one")
        for address in np.unique(addresses).tolist():
            released = self._released.setdefault(address, {})
            if acquires:
                _join(self._clock, released)
            if releases:
                _join(released, self._clock | {self._program: len(self._accesses) - 1})

    def _compare(
        self, access: _Access, allocation: Allocation, elements: Array, earlier: Array
    ) -> None:
        by_others = earlier[(earlier > 0) & (earlier < self._first_access)]
        if not by_others.size:
            return
        for number in np.unique(by_others).tolist():
            other = self._accesses[number]
            if self.found is None and self._clock.get(other.program, 0) < number:
                element = int(elements[earlier == number][0])
                self.found = (
                    f"a race in {self._name}, on element {element} of `{allocation.argument}`: "
                    f"program {access.program} {access.kind.value} it at {access.line}, and "
                    f"program {other.program} {other.kind.value} it at {other.line}, "
                    "with no atomic to order them"
                )


def _join(clock: Clock, other: Clock) -> None:
    for program, number in other.items():
        clock[program] = max(number, clock.get(program, 0))
