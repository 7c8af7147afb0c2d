"""Fills Triton's cache on every core, so that the worker on a real GPU finds its kernels compiled.

Twins of that worker rehearse its calls on a virtual GPU of the same architecture, where a launch
only compiles. Each goes through all the calls, and compiles the kernels that it is first to claim.
They never touch the real GPU, and give no result: a kernel that they miss is compiled when it is
launched, and any error is left for the real call to meet.
"""

import contextlib
import tempfile
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

from tritonbench_attn.errors import RunError, UsageError, warn
from tritonbench_attn.process.protocol import Ping, Request
from tritonbench_attn.process.supervisor import Worker

if TYPE_CHECKING:
    from tritonbench_attn.process.session import Session


@dataclass(frozen=True)
class CompiledFor(Request[str | None]):
    """Asks for which architecture a backend has had Triton compile a kernel, if it has."""

    backend: str

    def answer(self, session: "Session") -> str | None:
        return session.compiled_for.get(self.backend)


@dataclass(frozen=True)
class _Rehearse(Request[None]):
    rehearsal: Request[None]
    claims: Path

    def answer(self, session: "Session") -> None:
        from tritonbench_attn.emulator.compiling import only_unclaimed

        session.restart_timeouts()
        with only_unclaimed(self.claims), contextlib.suppress(Exception, SystemExit):
            self.rehearsal.answer(session)


class CompileAhead:
    """Compiles in the background, from `start` until it is done or is left."""

    def __init__(self, worker: Worker, jobs: int) -> None:
        self._worker, self._jobs = worker, jobs
        self._stack = contextlib.ExitStack()
        self._threads: list[threading.Thread] = []
        self._is_quiet = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._is_quiet = True
        self._stack.close()

    def wanted_for(self, backend: str) -> str | None:
        """Returns the GPU's architecture once the backend has met a kernel that was not cached."""
        if self._threads or not self._worker.is_running:
            return None
        return self._worker.ask(CompiledFor(backend))

    def start(self, architecture: str, rehearsals: Sequence[Request[None]]) -> None:
        claims = Path(self._stack.enter_context(tempfile.TemporaryDirectory()))
        requests = [_Rehearse(rehearsal, claims) for rehearsal in rehearsals]
        self._stack.callback(self.wait)
        for _ in range(self._jobs):
            twin = self._worker.twin(device=None, arch=architecture, interpret=False)
            self._stack.callback(twin.close)
            self._threads.append(threading.Thread(target=self._rehearse, args=(twin, requests)))
            self._threads[-1].start()

    def wait(self) -> None:
        for thread in self._threads:
            thread.join()

    def _rehearse(self, twin: Worker, requests: Sequence[Request[None]]) -> None:
        try:
            for request in (Ping(), *requests):
                twin.ask(request)
        except (UsageError, RunError) as error:
            if not self._is_quiet:
                self._is_quiet = True  # the others are likely to stop in the same way
                warn(f"compiling ahead stopped, which only costs time: {error}")
        finally:
            twin.close()
