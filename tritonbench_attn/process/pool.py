"""Shares work out among a worker and its twins, which are processes that hold the same code."""

import concurrent.futures
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, Protocol, Self, TypeVar

from tritonbench_attn.errors import RunError, UsageError, warn
from tritonbench_attn.process.protocol import Ping, Request, Stream
from tritonbench_attn.process.supervisor import Worker

T = TypeVar("T")
# A twin takes seconds to start, so one that has not started yet waits for work to pile up.
_PATIENCE_SECONDS = 1.0
_POLL_SECONDS = 0.05


class Answerer(Protocol):
    """A worker process, or the calling process in its place."""

    @property
    def is_running(self) -> bool: ...

    def ask(self, request: Request[T]) -> T: ...

    def stream(self, request: Stream[T]) -> Iterator[T]: ...


Task = Callable[[Answerer], T]


class Pool:
    """A pool of one, which does its tasks in turn and in the calling thread."""

    def __init__(self, worker: Answerer) -> None:
        self._worker = worker

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Does nothing, as the worker belongs to its caller."""

    def as_finished(self, tasks: Sequence[Task[T]]) -> Iterator[tuple[int, T]]:
        """Starts the tasks in order, and yields the index and the result of each as it ends."""
        for index, task in enumerate(tasks):
            yield index, task(self._worker)

    def do(self, task: Task[T]) -> T:
        ((_, result),) = self.as_finished([task])
        return result

    def ask(self, request: Request[T]) -> T:
        return self.do(lambda worker: worker.ask(request))


class ParallelPool(Pool):
    """A worker and its twins, each with a thread that takes tasks from one queue.

    Leaving it closes the twins, and kills the worker if that is in the middle of a task.
    """

    def __init__(self, worker: Worker, twins: Sequence[Worker]) -> None:
        super().__init__(worker)
        self._twins = twins
        self._queue: queue.SimpleQueue[tuple[Task[Any], Future[Any]] | None] = queue.SimpleQueue()
        self._closed = threading.Event()
        self._threads = {worker: threading.Thread(target=self._serve, args=(worker,))}
        for twin in twins:
            self._threads[twin] = threading.Thread(target=self._start_and_serve, args=(twin,))

    def __enter__(self) -> Self:
        for thread in self._threads.values():
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        for _thread in self._threads:
            self._queue.put(None)  # which tells one thread to stop
        for twin in self._twins:
            twin.close()
        for worker, thread in self._threads.items():
            thread.join(_POLL_SECONDS)
            while thread.is_alive():
                worker.stop()
                thread.join(_POLL_SECONDS)

    def as_finished(self, tasks: Sequence[Task[T]]) -> Iterator[tuple[int, T]]:
        indices: dict[Future[T], int] = {}
        try:
            for index, task in enumerate(tasks):
                future: Future[T] = Future()
                indices[future] = index
                self._queue.put((task, future))
            for future in concurrent.futures.as_completed(indices):
                yield indices[future], future.result()
        finally:
            for future in indices:
                future.cancel()

    def _start_and_serve(self, twin: Worker) -> None:
        """Has a twin load the code before it takes a task, so that no task waits for that."""
        if not (twin.is_running or self._wait_for_work()):
            return
        try:
            twin.ask(Ping())
        except (UsageError, RunError) as error:
            if not self._closed.is_set():
                warn(f"going on with one worker fewer: {error}")
            return
        self._serve(twin)

    def _wait_for_work(self) -> bool:
        """Returns True once tasks are waiting for a worker, or False if the pool closes first."""
        while not self._closed.wait(_PATIENCE_SECONDS):
            if not self._queue.empty():
                return True
        return False

    def _serve(self, worker: Worker) -> None:
        while (item := self._queue.get()) and not self._closed.is_set():
            task, future = item
            if not future.set_running_or_notify_cancel():
                continue
            try:
                future.set_result(task(worker))
            except Exception as error:
                future.set_exception(error)
