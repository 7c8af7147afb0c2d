"""The parent's side of a worker process: start it, ask it, time it out, and bury it."""

import contextlib
import dataclasses
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection, Pipe
from typing import Any, TypeVar

from tritonbench_attn.config import Config
from tritonbench_attn.errors import RunError, UsageError
from tritonbench_attn.process.output import OutputRelay
from tritonbench_attn.process.protocol import (
    Access,
    Failure,
    Load,
    Loaded,
    Reply,
    Request,
    Stream,
    Touch,
)
from tritonbench_attn.process.watch import Watch
from tritonbench_attn.reasons import Reason, Stop

T = TypeVar("T")
_POLL_SECONDS = 0.1
_SIGTERM_SECONDS = 2


class WorkerLost(RunError):
    """The worker died, failed or ran out of time. The next request starts a new one."""

    def __init__(self, reason: Reason, blamed: str | None) -> None:
        super().__init__(f"{blamed or 'the worker'}: {reason}")
        self.reason = reason
        self.blamed = blamed  # the backend or file that was running; None if the harness was


class Worker:
    """One process, which is started, and started again, whenever a request needs it.

    Requests raise WorkerLost, or the handler's own UsageError or RunError.
    """

    def __init__(self, config: Config) -> None:
        self._config = config
        self._process: _Process | None = None
        self._loads: list[Load] = []  # the user's code that each of its processes must hold
        self.imported: dict[str, str] = {}  # by any of its processes
        self.touched: set[Touch] = set()  # the same
        self._lock = threading.Lock()
        self._is_closed = self._is_paused = False

    @property
    def is_running(self) -> bool:
        return self._process is not None

    def start(self, *, opens_device: bool = True) -> None:
        """Starts the process if need be. It returns at once, while torch loads.

        Unless it `opens_device`, the process leaves the device alone until its first request.
        """
        process = self._started()
        if opens_device:
            process.open_device()

    def twin(self, **changes: Any) -> "Worker":
        """Returns another worker that holds the same code. `changes` are made to its config."""
        twin = Worker(dataclasses.replace(self._config, **changes))
        twin._loads, twin.imported, twin.touched = self._loads, self.imported, self.touched
        return twin

    def load(self, request: Load) -> Loaded:
        self.load_later(request)
        with self._talking() as process:
            return process.loaded[-1]

    def load_later(self, request: Load) -> None:
        self._loads.append(request)

    def ask(self, request: Request[T]) -> T:
        with self._talking() as process:
            process.send(request)
            value: T = process.receive().value
            return value

    def stream(self, request: Stream[T]) -> Iterator[T]:
        with self._talking() as process:
            process.send(request)
            while not (reply := process.receive()).is_last:
                yield reply.value

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Stops the process inside the block, except while it answers."""
        self._is_paused = True
        self._signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._is_paused = False
            self._signal(signal.SIGCONT)

    @contextlib.contextmanager
    def pinned(self, core: int) -> Iterator[None]:
        """Keeps the process's main thread on one core inside the block."""
        process = self._started().popen
        allowed = os.sched_getaffinity(process.pid)
        os.sched_setaffinity(process.pid, {core})
        try:
            yield
        finally:
            if process.poll() is None:
                os.sched_setaffinity(process.pid, allowed)

    def stop(self) -> None:
        """Kills the process and all that it started."""
        with self._lock:
            process, self._process = self._process, None
            if process:
                process.kill()

    def close(self) -> None:
        """Stops the worker for good. Any thread may call this."""
        self._is_closed = True
        self.stop()

    def _started(self) -> "_Process":
        with self._lock:
            if self._is_closed:
                raise RunError("the run was stopped")
            if self._process is None:
                self._process = _Process(self._config, self.imported, self.touched)
            return self._process

    @contextlib.contextmanager
    def _talking(self) -> Iterator["_Process"]:
        process, is_reusable = self._started(), False
        try:
            if self._is_paused:
                self._signal(signal.SIGCONT)
            process.get_ready(self._loads)
            yield process
            is_reusable = process.is_healthy
        except WorkerLost:
            self.touched.add(Touch(Access.UNSEEN, ""))  # its last touches are lost with it
            if self._is_closed:  # we killed it: that is no backend's fault
                raise RunError("the run was stopped") from None
            raise
        finally:
            if not is_reusable:
                self.stop()
            elif self._is_paused:
                self._signal(signal.SIGSTOP)

    def _signal(self, number: int) -> None:
        if process := self._process:
            process.popen.send_signal(number)


class _Process:
    def __init__(self, config: Config, imported: dict[str, str], touched: set[Touch]) -> None:
        self._timeout, self._imported, self._touched = config.timeout, imported, touched
        self.loaded: list[Loaded] = []
        self.is_healthy = True
        self._may_open_device = self._is_ready = False
        self._oom_kills = _oom_kills()
        self._kill_lock = threading.Lock()
        self._connection: Connection[Any, Any]
        self._connection, theirs = Pipe()
        with theirs, tempfile.TemporaryFile() as shared:
            self._watch = Watch(shared.fileno())
            descriptors = (theirs.fileno(), shared.fileno())
            self.popen = start_process(config, descriptors, _environment(config))
        assert self.popen.stdout is not None
        self._output = OutputRelay(self.popen.stdout)
        self.send(config)

    def open_device(self) -> None:
        if not self._may_open_device:
            self._may_open_device = True
            self.send(None)

    def get_ready(self, loads: Sequence[Load]) -> None:
        self.open_device()
        try:
            if not self._is_ready:
                self.receive()
                self._is_ready = True
            for request in loads[len(self.loaded) :]:
                self.send(request)
                self.loaded.append(self.receive().value)
        except WorkerLost as lost:
            if lost.blamed:
                raise UsageError(f"cannot import {lost}") from None
            raise RunError(f"the worker did not start: {lost.reason}") from None

    def send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # a dead worker is reported by `receive`
            self._connection.send(message)

    def receive(self) -> Reply[Any]:
        while not self._connection.poll(_POLL_SECONDS):
            blamed = self._watch.name
            if time.monotonic() > self._watch.deadline and blamed == self._watch.name:
                self.kill()
                reason = f"no result within the --timeout of {self._timeout:g} s"
                raise WorkerLost(Reason(Stop.TIMED_OUT, reason), blamed)
            # A child that it forked can keep the connection open after its death.
            if self.popen.poll() is not None and not self._connection.poll():
                raise self._post_mortem()
        try:
            reply: Reply[Any] | Failure = self._connection.recv()
        except (EOFError, OSError):
            raise self._post_mortem() from None
        if isinstance(reply, Failure):
            if isinstance(reply.error, str):
                raise WorkerLost(Reason(Stop.HARNESS_FAILED, reply.error), None)
            raise reply.error
        self.is_healthy = reply.is_healthy
        self._imported.update(reply.imported)
        self._touched.update(reply.touched)
        return reply

    def kill(self) -> None:
        with self._kill_lock:
            assert self.popen.stdin is not None
            if self.popen.stdin.closed:
                return
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.popen.pid, signal.SIGKILL)
            self.popen.stdin.close()
            # One that is stuck inside a driver cannot die yet; the run must not hang with it.
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.popen.wait(30)
            self._output.finish()

    def _post_mortem(self) -> WorkerLost:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.popen.wait(10)
        code = self.popen.returncode
        if code == -signal.SIGTERM:
            # Slurm signals each process of a job in turn. If we are next, no backend is to blame.
            time.sleep(_SIGTERM_SECONDS)
        self.kill()
        if code is None:
            reason = "the worker closed its connection"
        elif code < 0:
            reason = f"the worker died of {_signal_name(-code)}"
        else:
            reason = f"the worker exited with status {code}"
        if last_words := self._output.last_words():
            reason += f"; its last output: {last_words}"
        is_oom = code == -signal.SIGKILL and self._oom_kills < _oom_kills()
        stop = Stop.OUT_OF_MEMORY if is_oom else Stop.CRASHED
        return WorkerLost(Reason(stop, reason), self._watch.name)


def start_process(
    config: Config, descriptors: Sequence[int], environment: dict[str, str]
) -> "subprocess.Popen[bytes]":
    """Starts a worker. The tests replace this, and use `config` to import ahead for it."""
    # -P: a user's triton.py in the current folder must not hide the real one.
    command = [sys.executable, "-P", "-u", "-m", "tritonbench_attn.process"]
    return subprocess.Popen(
        [*command, *map(str, descriptors)],
        stdin=subprocess.PIPE,  # the lifeline: see __main__.py
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        pass_fds=descriptors,
        env=environment,
        start_new_session=True,  # Ctrl-C is the parent's to handle
    )


def _environment(config: Config) -> dict[str, str]:
    path = {"PYTHONPATH": os.pathsep.join(config.import_path)} if config.import_path else {}
    # UTF-8 whatever the locale, as the paths in a shape file are.
    return {**os.environ, "PYTHONUTF8": "1", **path, **config.worker_environment()}


def _signal_name(number: int) -> str:
    try:
        return f"{signal.Signals(number).name} ({signal.strsignal(number)})"
    except ValueError:
        return f"signal {number}"


def _oom_kills() -> int:
    """Counts the processes that Linux has killed for memory since boot."""
    with contextlib.suppress(OSError), open("/proc/vmstat") as lines:
        return sum(int(line.split()[1]) for line in lines if line.startswith("oom_kill "))
    return 0
