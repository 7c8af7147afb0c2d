"""A worker that is this very process, so that --debug has the terminal for a debugger."""

import tempfile
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar

from tritonbench_attn.process.protocol import Load, Loaded, Request, Stream
from tritonbench_attn.process.startup import import_modules, open_session
from tritonbench_attn.process.supervisor import Worker
from tritonbench_attn.process.watch import Watch

if TYPE_CHECKING:
    from tritonbench_attn.process.session import Session

T = TypeVar("T")


class LocalWorker(Worker):
    """Answers requests here. Nothing times it out, and a crash ends the command."""

    @property
    def is_running(self) -> bool:
        return True

    def start(self, *, opens_device: bool = True) -> None:
        """Does nothing, as the first request sets this process up."""

    def load(self, request: Load) -> Loaded:
        return self.ask(request)

    def ask(self, request: Request[T]) -> T:
        answer = request.answer(self._session)
        self.imported.update(self._session.imports.new())
        return answer

    def stream(self, request: Stream[T]) -> Iterator[T]:
        return request.answers(self._session)

    @cached_property
    def _session(self) -> "Session":
        import_modules(self._config)
        with tempfile.TemporaryFile() as unwatched:
            return open_session(self._config, Watch(unwatched.fileno()))
