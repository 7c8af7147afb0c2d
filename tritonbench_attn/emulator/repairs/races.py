"""Finds races between the programs of a launch, which running them in turn would hide.

Each element remembers an access of each kind. Two accesses by different programs conflict unless
both read, both are atomic, or a store leaves the value as it was. A conflict is no race if atomics
order the two, as a lock or a counter of finished programs does: see ordering.py.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

import numpy as np

from tritonbench_attn.emulator.repairs.floats import Array
from tritonbench_attn.emulator.repairs.ordering import Ordering, Program, Releases
from tritonbench_attn.launches.launch_log import Race
from tritonbench_attn.user_code.frames import kernel_line

_MOST_ELEMENTS = 2**28  # of a storage, which costs up to 12 bytes each
_MOST_WAITING_LANES = 2**23  # which cost up to 9 bytes each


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


class Lanes(NamedTuple):
    """What one access touches."""

    addresses: Array
    mask: Array
    size: int  # of an element, in bytes
    changes: Callable[[], Array] | None  # finds the lanes in which a store alters memory

    def elements(self, allocation: Allocation, chosen: Array) -> Array:
        addresses = self.addresses[np.broadcast_to(chosen, self.addresses.shape)]
        shift = self.size.bit_length() - 1
        elements: Array = (addresses.view(np.int64) - allocation.start) >> shift
        return elements


class _Access(NamedTuple):
    program: Program
    kind: AccessKind
    line: str


class Races:
    """Watches the accesses of one launch. `found` describes the first race."""

    def __init__(self, kernel: str) -> None:
        self.found: Race | None = None
        self.ordering = Ordering(kernel)
        self._kernel = kernel
        self._accesses = [_Access((), AccessKind.LOAD, "")]  # numbered from 1
        self._shadows: dict[tuple[int, int], dict[AccessKind, Array]] = {}
        # Nearly all accesses load from memory that is never written. They wait here, by the
        # start of their allocation, until it is written or too many are waiting.
        self._waiting: dict[int, list[tuple[int, Allocation, Lanes]]] = {}
        self._waiting_lanes = 0
        self._written: set[int] = set()
        self.begin(())

    def begin(self, program: Program) -> None:
        self._program, self._first_access = program, len(self._accesses)
        self.ordering.begin(program)

    def add(self, kind: AccessKind, allocation: Allocation, lanes: Lanes, known: Releases) -> None:
        """Records an access. `known` are the releases that its addresses and mask come from."""
        if allocation.nbytes // lanes.size > _MOST_ELEMENTS:
            return
        number = self.ordering.last_access = len(self._accesses)
        self._accesses.append(_Access(self._program, kind, kernel_line()))
        if kind is AccessKind.LOAD and allocation.start not in self._written:
            self._wait(number, allocation, lanes)
            return
        self._written.add(allocation.start)
        self._mark_waiting(allocation.start)
        elements = lanes.elements(allocation, lanes.mask)
        for other, shadow in self._shadows.get((allocation.start, lanes.size), {}).items():
            can_conflict = other is not kind or kind is AccessKind.STORE
            if can_conflict and self._by_others(shadow.take(elements)).size:
                suspects = elements
                if lanes.changes:
                    suspects = lanes.elements(allocation, lanes.mask & lanes.changes())
                self._compare(allocation, suspects, shadow.take(suspects), known)
        self._mark(number, allocation, lanes.size, elements)

    def _wait(self, number: int, allocation: Allocation, lanes: Lanes) -> None:
        self._waiting.setdefault(allocation.start, []).append((number, allocation, lanes))
        self._waiting_lanes += lanes.addresses.size
        if self._waiting_lanes > _MOST_WAITING_LANES:
            for start in list(self._waiting):
                self._mark_waiting(start)

    def _mark_waiting(self, start: int) -> None:
        for number, allocation, lanes in self._waiting.pop(start, ()):
            self._waiting_lanes -= lanes.addresses.size
            self._mark(number, allocation, lanes.size, lanes.elements(allocation, lanes.mask))

    def _mark(self, number: int, allocation: Allocation, size: int, elements: Array) -> None:
        """Has `elements` remember an access."""
        kind = self._accesses[number].kind
        shadows = self._shadows.setdefault((allocation.start, size), {})
        if kind not in shadows:
            shadows[kind] = np.zeros(allocation.nbytes // size, np.int32)
        if kind is not AccessKind.STORE:  # keep the first, so that a program cannot hide another's
            elements = elements[shadows[kind].take(elements) == 0]
        shadows[kind][elements] = number

    def _by_others(self, accesses: Array) -> Array:
        by_others: Array = accesses[(accesses > 0) & (accesses < self._first_access)]
        return by_others

    def _compare(
        self, allocation: Allocation, elements: Array, earlier: Array, known: Releases
    ) -> None:
        """Holds the latest access to the `earlier` ones that its elements remember."""
        access = self._accesses[-1]
        for number in np.unique(self._by_others(earlier)).tolist():
            other = self._accesses[number]
            if self.found is None and not self.ordering.knows_of(other.program, number, known):
                element = int(elements[earlier == number][0])
                description = (
                    f"a race in {self._kernel}, on element {element} of `{allocation.argument}`: "
                    f"program {access.program} {access.kind.value} it at {access.line}, and "
                    f"program {other.program} {other.kind.value} it at {other.line}, "
                    "with no atomic to order them"
                )
                self.found = Race(description, access.line)
