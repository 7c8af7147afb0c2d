"""Works out which accesses of other programs a program knows to have happened.

An atomic that releases leaves at its address all that its program has done and knows. One that
acquires could learn that, but does so only if its result decides something: see learning.py.
"""

from typing import NamedTuple

import numpy as np

from tritonbench_attn.emulator.repairs.floats import Array
from tritonbench_attn.errors import InterpreterLimitError

Program = tuple[int, ...]
Releases = frozenset[int]  # by their numbers

_MOST_SPINS = 2000
_PAGE_BYTES = 2**16


class _Release(NamedTuple):
    program: Program
    last_access: int  # of the launch, whose accesses are numbered in the order that they run
    follows: Releases


class Ordering:
    """The order that atomics give to the accesses of one launch."""

    def __init__(self, kernel: str) -> None:
        self._kernel = kernel
        self.last_access = 0
        self._releases = [_Release((), 0, frozenset())]  # numbered from 1
        self._pages: dict[int, Array] = {}  # the latest release at each address
        self.begin(())

    def begin(self, program: Program) -> None:
        self._program = program
        self._learned: Releases = frozenset()
        self._branches: dict[str, Releases] = {}  # learned only until that branch ends
        self._last_seen, self._spins = b"", 0

    def atomic(self, addresses: Array, seen: Array, *, acquires: bool, releases: bool) -> Releases:
        """Records an atomic that returned `seen`, and returns the releases that it can reveal."""
        latest = addresses.tobytes() + seen.tobytes()
        self._spins = self._spins + 1 if latest == self._last_seen else 0
        self._last_seen = latest
        if not (acquires or releases):
            return frozenset()
        revealed: set[int] = set()
        pages, places = np.divmod(addresses, _PAGE_BYTES)
        for number in np.unique(pages).tolist():
            if number not in self._pages:
                self._pages[number] = np.zeros(_PAGE_BYTES, np.int32)
            page, own = self._pages[number], places[pages == number]
            earlier, which = np.unique(page[own], return_inverse=True)
            revealed.update(earlier.tolist())
            if releases:
                page[own] = np.array([self._release(each) for each in earlier.tolist()])[which]
        return frozenset(revealed if acquires else ())

    def learn(self, releases: Releases, branch: str | None = None) -> None:
        """Has the program know of `releases` from now on, or until it leaves `branch`."""
        if self._spins > _MOST_SPINS:
            raise InterpreterLimitError(f"a program of {self._kernel} that waits for a later one")
        if branch is None:
            self._learned |= releases
        else:
            self._branches[branch] = releases

    def leave(self, branch: str) -> None:
        self._branches.pop(branch, None)

    def knows_of(self, program: Program, access: int, also: Releases) -> bool:
        """Whether the running program knows of an access, from its releases or from `also`."""
        seen = set(self._known() | also)
        waiting = list(seen)
        while waiting:
            release = self._releases[waiting.pop()]
            if release.last_access < access:  # It came first, as did all that it follows.
                continue
            if release.program == program:
                return True
            waiting += release.follows - seen
            seen |= release.follows
        return False

    def _known(self) -> Releases:
        return self._learned.union(*self._branches.values())

    def _release(self, earlier: int) -> int:
        """Adds a release that follows `earlier` at its address, and returns its number."""
        self._releases.append(_Release(self._program, self.last_access, self._known() | {earlier}))
        return len(self._releases) - 1
