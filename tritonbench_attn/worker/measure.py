"""Verifies and times this worker's backends on one problem, a step at a time as the parent asks."""

import contextlib
import dataclasses
import gc
import random
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil
import torch

from tritonbench_attn import virtual_gpu
from tritonbench_attn.accuracy.oracle import Finding, accuracy_record
from tritonbench_attn.config import RunConfig
from tritonbench_attn.errors import UsageError, summarize
from tritonbench_attn.registry.binding import ContractError, NoBackwardError
from tritonbench_attn.results.plan import PlanEntry
from tritonbench_attn.results.records import Clocks
from tritonbench_attn.results.row import Row
from tritonbench_attn.timing import nvml
from tritonbench_attn.timing.measured_peaks import measure_peaks
from tritonbench_attn.timing.peaks import Peaks, datasheet_peaks
from tritonbench_attn.timing.sampler import MIN_ROUNDS
from tritonbench_attn.timing.timers import Reading, WallTimer, make_timer
from tritonbench_attn.timing.torch_devices import Gpu
from tritonbench_attn.triton_tools import interpreter
from tritonbench_attn.triton_tools.launch_log import LaunchLog
from tritonbench_attn.triton_tools.targets import TARGETS
from tritonbench_attn.verify.attempt import Attempt, Evidence
from tritonbench_attn.verify.calls import Calls
from tritonbench_attn.verify.case_inputs import CaseInputs
from tritonbench_attn.verify.poison import Poison
from tritonbench_attn.verify.verifier import (
    Judge,
    Outcome,
    no_room_for_the_reference,
    raised,
    verify,
)
from tritonbench_attn.virtual_gpu import is_virtual, lacks_clock
from tritonbench_attn.worker import tracing
from tritonbench_attn.worker.environment import device_name
from tritonbench_attn.worker.protocol import FindPeaks, Prepare, Stage, Stopped
from tritonbench_attn.worker.session import Session

_WALL_SAMPLES = 9
_SHORT_SECONDS = 0.02
_SHARE_JUDGED, _CHANCE = 1 / 8, random.SystemRandom()  # of samples, which a kernel cannot foresee
_CALLS_AFTER_SAMPLING = 7  # the second check and the profile must also fit in the timeout


def find_peaks(session: Session, request: FindPeaks) -> Peaks | None:
    if is_virtual(session.device):
        return None
    return datasheet_peaks(device_name(session.device)) or measure_peaks(
        session.hardware, set(request.dtypes), thorough=request.is_thorough
    )


def find_configs(session: Session, entry: PlanEntry, config: RunConfig) -> list[str]:
    """By calling it once. If that goes wrong, its own row will say so."""
    attempt = _attempt(session, entry, config)
    attempt.launches.rank = lambda _: ()
    errors = contextlib.suppress(Exception, SystemExit)
    with errors, session.running(entry.backend), attempt.switches():
        attempt.run(attempt.bind())
    return list(attempt.launches.offered)


def _attempt(session: Session, entry: PlanEntry, config: RunConfig) -> Attempt:
    configs, target = (*entry.configs, *config.configs), TARGETS.get(config.arch or "")
    log = LaunchLog(configs, target=target, size=entry.case.id)
    backend = session.backend(entry.backend)
    return Attempt(backend, entry.case, entry.mode, session.device, config.seed, launches=log)


def require_timer(session: Session, config: RunConfig) -> None:
    _timer_name(session, config)
    if config.nvtx and session.device.type != "cuda":
        raise UsageError(f"--nvtx needs a CUDA GPU, and the device is {session.device}")


def _timer_name(session: Session, config: RunConfig) -> str:
    on_gpu = isinstance(session.hardware, Gpu)
    name = config.timer or ("events" if on_gpu else "wall")
    if (name != "wall" and not on_gpu) or (name == "cudagraph" and session.device.type != "cuda"):
        kind = "a CUDA GPU" if name == "cudagraph" else "a GPU"
        raise UsageError(f"the {name} timer needs {kind}, and the device is {session.device}")
    return name


def _displace_the_heap() -> list[torch.Tensor]:
    """Where a call's scratch memory lands changes its time, and would be fixed in each process."""
    return [torch.empty(_CHANCE.randrange(1 << n), dtype=torch.uint8) for n in (12, 15, 17, 18, 19)]


class Measurement:
    """The problem in hand. Its backends share their inputs and the reference."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._runs: dict[str, BackendRun] = {}
        self._inputs: CaseInputs | None = None
        self._is_alone = True

    def prepare(self, request: Prepare) -> str | None:
        session, config, first = self._session, request.config, request.entries[0]
        session.restart_timeouts()
        self._is_alone = request.is_alone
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
            return str(no_room_for_the_reference(error))
        self._leave_room()
        return None

    def advance(self, backend: str, stage: Stage) -> Stopped | None:
        self._runs[backend].advance(stage)
        stopped = self._stopped(backend)
        self._leave_room()
        return stopped

    def sample(self, backend: str) -> Reading | Stopped | None:
        reading = self._runs[backend].sample()
        stopped = self._stopped(backend)
        self._leave_room()
        return stopped or reading

    def end_sampling(self) -> bool:
        # One backend alone is its own suspect, and is found out when it is profiled.
        return len(self._runs) < 2 or self._is_intact()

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
        # If the shared inputs were changed unseen, a wrong answer may be another backend's doing.
        return Stopped(None if is_spoiled and run.may_be_a_victim else run.row(), is_spoiled)

    def _leave_room(self) -> None:
        """After each step, as the next may be another process's, and need most of the GPU."""
        hardware = self._session.hardware
        if isinstance(hardware, Gpu) and not self._is_alone and self._session.is_healthy:
            hardware.give_back_memory()

    def _is_intact(self) -> bool:
        return self._inputs is None or self._inputs.is_intact()

    def _pay_one_off_costs(self, *, has_backward: bool) -> None:
        """Those of torch's own, which would count as the first backend's compile time."""
        if not lacks_clock(self._session.device):
            self._session.hardware.flush_cache()
        if has_backward:
            one = torch.ones(1, device=self._session.device, requires_grad=True)
            torch.autograd.grad(one * 2, one, torch.ones_like(one))


class BackendRun:
    """One backend's way through the stages."""

    def __init__(
        self, session: Session, entry: PlanEntry, request: Prepare, inputs: CaseInputs, judge: Judge
    ) -> None:
        self._session, self._config, self._is_alone = session, request.config, request.is_alone
        self._inputs, self._judge = inputs, judge
        self._row, self._outcome = entry.row(), Outcome()
        self._attempt = _attempt(session, entry, request.config)
        self._calls = Calls(self._attempt, inputs, judges=request.config.check)
        self._is_untimed = False
        self._is_sampling, self._shares_inputs = False, len(request.entries) > 1
        self._call_seconds = 0.0
        self._clocks: list[Clocks | None] = []  # for each sample, if they were read

    @property
    def is_over(self) -> bool:
        outcome = self._outcome
        return self._is_untimed or outcome.error is not None or outcome.verdict == "fail"

    @property
    def may_be_a_victim(self) -> bool:
        return self._is_sampling and self._shares_inputs and self._outcome.error is None

    def advance(self, stage: Stage) -> None:
        self._is_sampling = False
        match stage:
            case Stage.VERIFY:
                self._verify_first()
            case Stage.NVTX:
                self._call_inside(tracing.nvtx_range(self._row))
                self._is_untimed = True
            case Stage.START_TIMER:
                self._start_timer()
            case Stage.PROFILE:
                self._profile()
            case Stage.VERIFY_AGAIN:
                self._verify(self._calls.later(self._timer.call))
            case Stage.TRACE:
                path = tracing.trace_path(self._row, self._config.trace_folder or Path())
                self._call_inside(
                    tracing.chrome_trace(self._row, self._session.device, path.absolute())
                )
                self._row = dataclasses.replace(self._row, trace=str(path))

    def sample(self) -> Reading | None:
        if self._session.time_left(self._row.backend) < _CALLS_AFTER_SAMPLING * self._call_seconds:
            return None
        versions, reading, self._is_sampling = self._versions(), None, True
        on_cpu = self._session.device.type == "cpu"
        _spacers = _displace_the_heap() if on_cpu and not self._is_alone else None
        gc.disable()
        with self._guarded():
            self._call_before_sample()
            reading = self._timer.sample()
            self._call_seconds = max(reading) / 1e3
        gc.enable()
        self._restore_signs()
        if self._versions() != versions and not self.is_over:
            self._is_sampling = False  # so a change is its own doing
            self._verify(self._calls.changed_inputs(), Poison.OFF)
        if not self.is_over:
            judges = _CHANCE.random() < _SHARE_JUDGED
            self._verify(self._calls.timed_answer(self._timer.result, judges=judges), Poison.OFF)
        self._timer.result = None
        return reading

    def row(self) -> Row:
        outcome, row = self._outcome, self._row
        error, findings = outcome.error, outcome.findings
        is_wrong = isinstance(error, ContractError) and not isinstance(error, NoBackwardError)
        if is_wrong:
            findings = [*findings, Finding("contract", "fail", str(error))]
        if findings:
            accuracy = accuracy_record(findings, outcome.checked)
            if accuracy["summary"] and outcome.step:
                accuracy["summary"] = f"{outcome.step}: {accuracy['summary']}"
            row = dataclasses.replace(row, accuracy=accuracy)
        convention = getattr(self._attempt.backend.function, "convention", None)
        if convention and outcome.verdict == "fail":
            row = dataclasses.replace(row, warnings=[f"its signature is taken as {convention}"])
        if error is None or is_wrong:
            return row
        # Only a refusal at the outset is a skip.
        is_late = outcome.status == "skipped" and bool(row.forced or findings)
        reason = str(error) if isinstance(error, NoBackwardError) else summarize(error)
        if outcome.status == "error" and outcome.places:
            reason += f" (raised at {outcome.places[0]})"
        return row.stopped("error" if is_late else outcome.status, reason)

    def timed_row(self, readings: Sequence[Reading]) -> Row:
        if not readings or min(reading.ms for reading in readings) <= 0:
            return self.row().stopped("error", "the timer saw no work on the device")
        return dataclasses.replace(
            self.row(),
            samples_ms=[float(f"{reading.ms:.6g}") for reading in readings],
            host_ms=statistics.median(reading.host_ms for reading in readings),
            compile_ms=self._calls.compile_ms(statistics.median(map(max, readings))),
            timer=_timer_name(self._session, self._config),
            cache="cold" if self._config.cold_cache else "warm",
            clocks=nvml.slowest(self._clocks[-len(readings) :]),  # the rest were the warm-up
        )

    def _call_before_sample(self) -> None:
        """Makes an untimed call if the sample needs one, or if the clocks are due to be read."""
        device = self._session.device
        on_gpu, is_short = device.type != "cpu", 0 < self._call_seconds < _SHORT_SECONDS
        # Another process has had the caches and the cores, which a short call would feel. On a GPU
        # this one may also have to take back the memory that it gave up.
        follows_another = not self._is_alone and (is_short or on_gpu)
        reads_clocks = on_gpu and len(self._clocks) % MIN_ROUNDS == 0
        if follows_another or reads_clocks or not self._config.cold_cache:
            self._timer.call()
        # The call is queued or running. An idle GPU would not show its throttling.
        self._clocks.append(nvml.read_clocks(device) if reads_clocks else None)

    def _change_inputs(self) -> None:
        self._calls.signs.change()
        if not self._config.cold_cache:  # no flush will write them back
            self._calls.signs.read_back()

    def _verify_first(self) -> None:
        launches, calls = interpreter.launch_count(), self._calls
        repeats = "repeatable" in self._config.metrics
        self._verify(calls.first(repeats=repeats, digests=bool(self._config.against)))
        # A simulated clock times an interpreted launch as it does any other.
        is_interpreted = interpreter.launch_count() > launches and not virtual_gpu.has_clock
        details = calls.details | ({"interpreted": True} if is_interpreted else {})
        details |= self._attempt.launch_details()
        self._row = dataclasses.replace(
            self._row, details=details or None, repeatable=calls.is_repeatable
        )
        self._is_untimed = is_interpreted or lacks_clock(self._session.device)
        if self._is_untimed and self._config.check and self._outcome.error is None:
            self._verify(calls.in_place_of_timing())

    def _start_timer(self) -> None:
        self._inputs.load(self._inputs.timed)
        name, cold = _timer_name(self._session, self._config), self._config.cold_cache
        with self._guarded():
            self._timer = make_timer(
                name, self._session.hardware, self._calls.timed_call(), cold=cold
            )
            self._timer.before_call = self._change_inputs

    def _profile(self) -> None:
        """Which kernels run and how much memory they take. A profiler slows what follows it."""
        hardware, config, wall_ms = self._session.hardware, self._config, None
        with self._guarded():
            if "wall_time" in config.metrics and _timer_name(self._session, config) != "wall":
                timer = WallTimer(hardware, self._timer.call, cold=config.cold_cache)
                timer.before_call = self._change_inputs
                wall_ms = statistics.median(timer.sample().ms for _ in range(_WALL_SAMPLES))
                del timer
            self._calls.signs.change()
            seen = hardware.observe(self._timer.call)
        self._restore_signs()
        if self.is_over:
            return
        self._row = dataclasses.replace(
            self._row,
            wall_ms=wall_ms,
            kernels=seen.kernels or None,
            # A graph's replay allocates nothing.
            peak_memory_bytes=None if config.timer == "cudagraph" else seen.peak_bytes,
            host_memory_bytes=psutil.Process().memory_info().rss,
            warnings=[*self._timer.warnings(seen.longest_ms), *self._session.changed_threads()]
            or None,
        )
        self._verify(self._calls.changed_inputs(), Poison.OFF)

    def _call_inside(self, profiler: contextlib.AbstractContextManager[None]) -> None:
        with self._guarded():
            call = self._calls.timed_call()
            self._session.hardware.synchronize()
            with profiler:
                call()
                self._session.hardware.synchronize()

    def _verify(self, evidence: Evidence, poison: Poison = Poison.ALLOCATOR) -> None:
        session, name = self._session, self._row.backend
        self._outcome = verify(
            self._attempt,
            evidence,
            lambda: session.running(name),
            poison,
            self._judge,
            self._outcome,
        )

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        """For calls whose answers are not judged. An exception ends the run."""
        try:
            with self._session.running(self._row.backend), self._attempt.switches():
                yield
        except (Exception, SystemExit) as error:
            self._outcome = raised(self._outcome, error)

    def _restore_signs(self) -> None:
        if self._session.is_healthy:
            self._calls.signs.restore()

    def _versions(self) -> list[int]:
        buffers = self._calls.buffers
        return [tensor._version for tensor in (*buffers.tensors.values(), buffers.grad_out)]
