"""Runs the gate in the process that called `check()`, so that its debugger works."""

import bdb
import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

import torch

from tritonbench_attn.backends.backend import BaseBackend
from tritonbench_attn.backends.plugins import backend_for, load_installed_plugins, origin_of
from tritonbench_attn.config import PROGRAM, CheckConfig
from tritonbench_attn.emulator import interpreter
from tritonbench_attn.gate.driver import GateDriver
from tritonbench_attn.gate.lineup import Lineup, Subject
from tritonbench_attn.gate.steps import GateJob, Update
from tritonbench_attn.hardware.devices import open_device
from tritonbench_attn.hardware.environment import describe_environment
from tritonbench_attn.problem import Problem
from tritonbench_attn.process.caller.exporting import importable_spec
from tritonbench_attn.process.pool import Pool
from tritonbench_attn.process.protocol import Request, Stream
from tritonbench_attn.reasons import Stop
from tritonbench_attn.workloads.build import build_problems
from tritonbench_attn.workloads.variants import suited_to

T = TypeVar("T")


class NeedsWorker(Exception):
    """A Triton kernel was imported for a GPU, so only a new process can interpret it."""


class ThisProcess:
    """Stands in for a worker and for its session. A crash or a hang here ends the caller too."""

    is_running = True
    is_healthy = True

    def __init__(self, backend: BaseBackend, device: torch.device) -> None:
        self._backend = backend
        self.device = device

    def ask(self, request: Request[T]) -> T:
        return request.answer(cast(Any, self))

    def stream(self, request: Stream[T]) -> Iterator[T]:
        for answer in request.answers(cast(Any, self)):
            is_uninterpreted = (
                isinstance(answer, Update) and answer.row.stop is Stop.NOT_INTERPRETED
            )
            if is_uninterpreted and self.device.type == "cpu":
                raise NeedsWorker
            yield answer

    def backend(self, name: str) -> BaseBackend:
        return self._backend

    @contextlib.contextmanager
    def running(self, backend: str) -> Iterator[None]:
        try:
            yield
        except bdb.BdbQuit:  # leaving the debugger stops the gate, and is no verdict
            raise KeyboardInterrupt from None

    def one_thread(self) -> contextlib.AbstractContextManager[None]:
        """Leaves the threads to the caller, as no other worker needs the cores."""
        return contextlib.nullcontext()

    def blaming(
        self, backend: str, least_seconds: float = 0
    ) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def restart_timeouts(self) -> None:
        """Does nothing, as nothing can time this process out."""

    def require_revision_in(self, backend: str) -> None:
        """Does nothing, as the caller's code is all of one revision."""


@contextlib.contextmanager
def in_this_process(
    function: Callable[..., Any], name: str, config: CheckConfig
) -> Iterator[Lineup]:
    """Makes a lineup of one function of this process."""
    device = open_device(config.device).torch_device
    # With a GPU at hand, the caller's other tests will want their kernels compiled.
    if not torch.accelerator.is_available() or os.environ.get("TRITON_INTERPRET") == "1":
        with contextlib.suppress(RuntimeError):  # triton is already imported
            interpreter.enable()
    backend = backend_for(function, name)
    if config.lossy:
        backend = dataclasses.replace(backend, lossy=config.lossy)
    problems = []
    if not config.workload.is_default:
        load_installed_plugins()  # for their operators
        problems = build_problems(suited_to(backend, config.workload), on_cpu=device.type == "cpu")
    command: tuple[str, ...] = ()
    if spec := importable_spec(function):
        command = (
            PROGRAM,
            "check",
            "--kernel",
            spec,
            *config.rerun_flags(),
            "--device",
            str(device),
        )
        if name in config.only:
            command += ("--only", name)
    pool = Pool(ThisProcess(backend, device))
    subject = Subject(lambda: pool, GateJob(name, config, command, spec))
    yield Lineup(
        [subject],
        problems,
        describe_environment(device, config.defaults),
        {name: origin_of(backend)},
    )


def drive(
    backend: BaseBackend,
    device: torch.device,
    config: CheckConfig,
    problems: Sequence[Problem] = (),
) -> GateDriver:
    """Plans a backend's gate in this process, for tests and benchmarks of the gate itself."""
    pool = Pool(ThisProcess(backend, device))
    return GateDriver(pool, GateJob(backend.name, config), problems)
