"""The worker's side of `run`: it answers the requests of requests.py."""

import contextlib
import dataclasses
import gc
from collections.abc import Sequence

import torch

from tritonbench_attn.backends.selection import decide
from tritonbench_attn.bench.backend_run import BackendRun, attempt_for, timer_name
from tritonbench_attn.bench.entry import Facts, PlanEntry
from tritonbench_attn.bench.measured_peaks import measure_peaks
from tritonbench_attn.bench.peaks import Peaks, datasheet_peaks
from tritonbench_attn.bench.requests import FindPeaks, Prepare, Stage, Stopped
from tritonbench_attn.bench.timers import Reading
from tritonbench_attn.config import RunConfig
from tritonbench_attn.emulator.virtual_gpu import is_virtual, lacks_clock
from tritonbench_attn.errors import UsageError, summarize
from tritonbench_attn.family import family_of
from tritonbench_attn.hardware.devices import Gpu
from tritonbench_attn.hardware.environment import device_name
from tritonbench_attn.hardware.memory import too_large
from tritonbench_attn.launches.launch_log import in_declared_order
from tritonbench_attn.problem import Problem
from tritonbench_attn.process.session import Session
from tritonbench_attn.reasons import Reason, Stop
from tritonbench_attn.results.row import Row
from tritonbench_attn.verify.case_inputs import CaseInputs
from tritonbench_attn.verify.exceptions import stop_of
from tritonbench_attn.verify.verifier import (
    Judge,
    no_room_for_the_reference,
)
from tritonbench_attn.workloads.operator import OPERATORS
from tritonbench_attn.workloads.rerun import problem_flags


class Measurement:
    """Plans and measures problems for as long as its worker lives.

    Between `prepare` and `release` it holds one problem, whose backends share their inputs and
    the reference.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self._runs: dict[str, BackendRun] = {}
        self._inputs: CaseInputs | None = None
        self._is_only_worker = True

    def require_timer(self, config: RunConfig) -> None:
        timer_name(self._session, config)
        if config.nvtx and self._session.device.type != "cuda":
            raise UsageError(f"--nvtx needs a CUDA GPU, and the device is {self._session.device}")

    def find_peaks(self, request: FindPeaks) -> Peaks | None:
        if is_virtual(self._session.device):
            return None
        return datasheet_peaks(device_name(self._session.device)) or measure_peaks(
            self._session.hardware, set(request.dtypes), thorough=request.is_thorough
        )

    def count_work(self, problem: Problem) -> Facts:
        refusal = too_large(problem.case, self._session.device)
        work = None
        if not refusal:
            work = family_of(problem.case).count_work(problem.case, self._session.device)
        return Facts(
            flops=work.flops(problem.mode) if work else None,
            bytes=work.bytes(problem.mode) if work else None,
            headline=OPERATORS[problem.op].headline,
            device=str(self._session.device),
            flags=tuple(problem_flags(problem)),
            too_large=refusal,
        )

    def decide(self, entry: PlanEntry, *, is_named: bool) -> PlanEntry:
        self._session.restart_timeouts()
        try:
            with self._session.blaming(entry.backend):
                backend = self._session.backend(entry.backend)
                decision = decide(backend, entry.case, entry.mode, self._session.device, is_named)
        except (Exception, SystemExit) as error:
            reason = Reason(stop_of(error), f"in its declaration: {summarize(error)}")
            return dataclasses.replace(entry, obstacle=reason)
        if decision.skip_reason:
            return dataclasses.replace(entry, obstacle=decision.skip_reason)
        obstacle = None
        if entry.facts.too_large:
            obstacle = Reason(Stop.OUT_OF_MEMORY, entry.facts.too_large)
        return dataclasses.replace(entry, obstacle=obstacle, forced=decision.forced)

    def find_configs(self, entry: PlanEntry, config: RunConfig) -> list[str]:
        """Calls a backend once, to see its autotuners. An error is left for its own row."""
        self._session.restart_timeouts()
        attempt = attempt_for(self._session, entry, config)
        attempt.launches.arrange = in_declared_order
        errors = contextlib.suppress(Exception, SystemExit)
        with errors, self._session.running(entry.backend), attempt.switches():
            attempt.run(attempt.bind())
        return list(attempt.launches.offered)

    def prepare(self, request: Prepare) -> Reason | None:
        session, config, first = self._session, request.config, request.entries[0]
        session.restart_timeouts()
        self._is_only_worker = request.is_only_worker
        if config.timer == "cudagraph" and isinstance(session.hardware, Gpu):
            session.hardware.leave_default_stream()
        judge = Judge(backward=first.mode.has_backward, tolerance=config.tolerance)
        try:
            self._pay_one_off_costs(has_backward=first.mode.has_backward)
            self._inputs = inputs = CaseInputs(first.case, first.mode, session.device, config.seed)
            self._runs = {
                entry.backend: BackendRun(session, entry, request, inputs, judge)
                for entry in request.entries
            }
        except (RuntimeError, MemoryError) as error:
            return Reason(Stop.OUT_OF_MEMORY, str(no_room_for_the_reference(error)))
        self._leave_room()
        return None

    def advance(self, backend: str, stage: Stage) -> Stopped | None:
        self._runs[backend].advance(stage)
        self._session.require_revision_in(backend)
        stopped = self._stopped(backend)
        self._leave_room()
        return stopped

    def sample(self, backend: str) -> Reading | Stopped | None:
        reading = self._runs[backend].sample()
        stopped = self._stopped(backend)
        self._leave_room()
        return stopped or reading

    def finish(self, backend: str, readings: Sequence[Reading]) -> Row:
        return self._runs.pop(backend).timed_row(readings)

    def release(self) -> None:
        self._runs, self._inputs = {}, None
        if isinstance(self._session.hardware, Gpu) and self._session.is_healthy:
            gc.collect()
            torch.accelerator.empty_cache()

    def _stopped(self, backend: str) -> Stopped | None:
        if not self._runs[backend].is_over:
            return None
        run = self._runs.pop(backend)
        is_spoiled = not (self._session.is_healthy and self._is_intact())
        return Stopped(run.row(), is_spoiled)

    def _leave_room(self) -> None:
        """Frees cached GPU memory, as the next step may be another process's."""
        hardware = self._session.hardware
        if isinstance(hardware, Gpu) and not self._is_only_worker and self._session.is_healthy:
            hardware.give_back_memory()

    def _is_intact(self) -> bool:
        return self._inputs is None or self._inputs.is_intact()

    def _pay_one_off_costs(self, *, has_backward: bool) -> None:
        """Warms torch up, or its start would count as the first backend's compile time."""
        if not lacks_clock(self._session.device):
            self._session.hardware.flush_cache()
        if has_backward:
            one = torch.ones(1, device=self._session.device, requires_grad=True)
            torch.autograd.grad(one * 2, one, torch.ones_like(one))
