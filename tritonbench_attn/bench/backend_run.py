"""One backend's way through the stages of a problem: verifying, sampling and profiling."""

import contextlib
import dataclasses
import gc
import random
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil
import torch

from tritonbench_attn.backends.binding import ContractError, NoBackwardError
from tritonbench_attn.bench.entry import PlanEntry, cut_short
from tritonbench_attn.bench.requests import Prepare, Stage
from tritonbench_attn.bench.sampler import MIN_ROUNDS
from tritonbench_attn.bench.timers import Reading, WallTimer, make_timer
from tritonbench_attn.bench.tracing import chrome_trace, new_trace_file, nvtx_range
from tritonbench_attn.config import RunConfig
from tritonbench_attn.emulator import interpreter, virtual_gpu
from tritonbench_attn.emulator.virtual_gpu import computes_on_cpu, lacks_clock
from tritonbench_attn.errors import UsageError, summarize
from tritonbench_attn.family import family_of
from tritonbench_attn.hardware import nvml
from tritonbench_attn.hardware.devices import Gpu
from tritonbench_attn.hardware.interface import Call
from tritonbench_attn.launches.launch_log import LaunchLog, Rotation, in_declared_order
from tritonbench_attn.launches.targets import TARGETS
from tritonbench_attn.problem import Mode
from tritonbench_attn.process.session import Session
from tritonbench_attn.reasons import Reason, Stop
from tritonbench_attn.results.records import Clocks
from tritonbench_attn.results.row import Row
from tritonbench_attn.verify.attempt import BaseAttempt, Evidence
from tritonbench_attn.verify.calls import Calls
from tritonbench_attn.verify.case_inputs import CaseInputs
from tritonbench_attn.verify.finding import Finding, accuracy_record
from tritonbench_attn.verify.poison import Poison
from tritonbench_attn.verify.verifier import (
    Examination,
    Judge,
    raised,
    verify,
)

_WALL_SAMPLES = 9
_SHORT_SECONDS = 0.02
_SHARE_JUDGED = 1 / 8  # of the timed calls
_CHANCE = random.SystemRandom()  # which a kernel cannot foresee
_CALLS_AFTER_SAMPLING = 9  # the second check and the profile must also fit in the timeout


def attempt_for(session: Session, entry: PlanEntry, config: RunConfig) -> BaseAttempt:
    configs = (*entry.configs, *config.configs)
    log = LaunchLog(configs, target=TARGETS.get(config.arch or ""), size=entry.case.id)
    backend = session.backend(entry.backend)
    attempt = family_of(backend).attempt(
        backend, entry.case, entry.mode, session.device, config.seed
    )
    attempt.launches = log
    return attempt


def timer_name(session: Session, config: RunConfig) -> str:
    on_gpu = isinstance(session.hardware, Gpu)
    name = config.timer or ("events" if on_gpu else "wall")
    if name == "cudagraph" and not (on_gpu and session.device.type == "cuda"):
        raise UsageError(f"the {name} timer needs a CUDA GPU, and the device is {session.device}")
    if name != "wall" and not on_gpu:
        raise UsageError(f"the {name} timer needs a GPU, and the device is {session.device}")
    return name


def _displace_the_heap() -> list[torch.Tensor]:
    """Allocates tensors of random sizes, to move the next call's scratch memory.

    Where that memory lands changes a call's time, and would otherwise be fixed in each process.
    """
    return [torch.empty(_CHANCE.randrange(1 << n), dtype=torch.uint8) for n in (12, 15, 17, 18, 19)]


class BackendRun:
    def __init__(
        self, session: Session, entry: PlanEntry, request: Prepare, inputs: CaseInputs, judge: Judge
    ) -> None:
        self._session, self._config, self._is_only_worker = (
            session,
            request.config,
            request.is_only_worker,
        )
        self._inputs, self._judge = inputs, judge
        self._row, self._examination = entry.row(), Examination()
        self._attempt = attempt_for(session, entry, request.config)
        self._calls = Calls(self._attempt, inputs, judges=not request.config.no_check)
        self._set_up: Call = self._calls.set_up
        self._needs_no_more_calls = False
        self._call_seconds = 0.0
        self._clocks: list[Clocks | None] = []  # for each sample, if they were read

    @property
    def is_over(self) -> bool:
        examination = self._examination
        return (
            self._needs_no_more_calls
            or examination.error is not None
            or examination.verdict == "fail"
        )

    def advance(self, stage: Stage) -> None:
        match stage:
            case Stage.VERIFY:
                self._verify_first()
            case Stage.NVTX:
                self._call_inside(nvtx_range(self._row))
                self._needs_no_more_calls = True
            case Stage.START_TIMER:
                self._start_timer()
            case Stage.OBSERVE:
                self._observe()
            case Stage.VERIFY_AGAIN:
                self._verify(self._calls.later(self._set_up, self._timer.call))
            case Stage.TRACE:
                path = new_trace_file(self._row, self._config.trace_folder or Path())
                self._call_inside(chrome_trace(self._row, self._session.device, path.absolute()))
                self._row = dataclasses.replace(self._row, trace=str(path))

    def sample(self) -> Reading | None:
        """Times one call. Returns None if the rest of the work would not fit in the timeout."""
        calls_to_come = _CALLS_AFTER_SAMPLING
        if self._times_the_wall_too:
            calls_to_come += _WALL_SAMPLES
        if self._session.time_left(self._row.backend) < calls_to_come * self._call_seconds:
            return None
        reading = None
        on_cpu = self._session.device.type == "cpu"
        _spacers = _displace_the_heap() if on_cpu and not self._is_only_worker else None
        gc.disable()
        with self._guarded():
            self._call_before_sample()
            reading = self._timer.sample()
            self._call_seconds = reading.longer_ms / 1e3
        gc.enable()
        if not self.is_over:
            judges = _CHANCE.random() < _SHARE_JUDGED
            self._verify(self._calls.timed_answer(self._timer.result, judges=judges), Poison.OFF)
        self._timer.result = None
        self._clean_up()
        return reading

    def row(self) -> Row:
        examination, row = self._examination, self._row
        error, findings = examination.error, examination.findings
        is_wrong = isinstance(error, ContractError) and not isinstance(error, NoBackwardError)
        if is_wrong:
            findings = [*findings, Finding("contract", "fail", str(error))]
        if findings:
            accuracy = accuracy_record(findings, examination.checked)
            if accuracy["summary"] and examination.activity:
                accuracy["summary"] = f"{examination.activity}: {accuracy['summary']}"
            row = dataclasses.replace(row, accuracy=accuracy)
        convention = getattr(self._attempt.backend.function, "convention", None)
        if convention and examination.verdict == "fail":
            warnings = [*(row.warnings or ()), f"its signature is taken as {convention}"]
            row = dataclasses.replace(row, warnings=warnings)
        if examination.stop is None or error is None or is_wrong:
            return row
        # Only a refusal at the outset is a skip.
        is_late = examination.status == "skipped" and bool(row.forced or findings)
        reason = str(error) if isinstance(error, NoBackwardError) else summarize(error)
        if examination.status == "error" and examination.places:
            reason += f" (raised at {examination.places[0]})"
            row = dataclasses.replace(row, raised_at=examination.places[0].where)
        return cut_short(row, Reason(Stop.RAISED if is_late else examination.stop, reason))

    def timed_row(self, readings: Sequence[Reading]) -> Row:
        if not readings or min(reading.ms for reading in readings) <= 0:
            return cut_short(self.row(), Reason(Stop.RAISED, "the timer saw no work on the device"))
        return dataclasses.replace(
            self.row(),
            samples_ms=[float(f"{reading.ms:.6g}") for reading in readings],
            host_ms=statistics.median(reading.host_ms for reading in readings),
            compile_ms=self._calls.compile_ms(
                statistics.median(reading.longer_ms for reading in readings)
            ),
            timer=timer_name(self._session, self._config),
            cache="warm" if self._config.warm_cache else "cold",
            clocks=nvml.slowest(self._clocks[-len(readings) :]),  # the rest were the warm-up
        )

    def _call_before_sample(self) -> None:
        """Makes an untimed call if the sample needs one, or if the clocks are due to be read."""
        hardware = self._session.hardware
        is_short = 0 < self._call_seconds < _SHORT_SECONDS
        # Another process has had the caches and the cores, which a short call would feel. On a GPU
        # this one may also have to take back the memory that it gave up.
        follows_another = not self._is_only_worker and (is_short or isinstance(hardware, Gpu))
        clocks = None
        if isinstance(hardware, Gpu) and len(self._clocks) % MIN_ROUNDS == 0:
            self._set_up()
            clocks = hardware.clocks_during(self._timer.call)
        elif follows_another or self._config.warm_cache:
            self._set_up()
            self._timer.call()
        self._clocks.append(clocks)

    def _before_timed_call(self) -> None:
        self._calls.write_new_values(_CHANCE.getrandbits(32))
        if self._config.warm_cache:  # no flush will write them back
            self._calls.new_values.read_back()
        self._set_up()

    def _verify_first(self) -> None:
        calls = self._calls
        launches = interpreter.launch_count()
        repeats = "repeatable" in self._config.metrics
        if computes_on_cpu(self._session.device):  # where no autotuner can time anything
            self._attempt.launches.arrange = in_declared_order
        self._verify(calls.first(repeats=repeats, digests=bool(self._config.against)))
        # A simulated clock times an interpreted launch as it does any other.
        is_interpreted = interpreter.launch_count() > launches and not virtual_gpu.has_clock
        has_no_time = is_interpreted or lacks_clock(self._session.device)
        is_untimed = has_no_time or not self._config.is_timed
        self._needs_no_more_calls = is_untimed
        if is_untimed and not self._config.no_check and self._examination.error is None:
            self._verify(calls.in_place_of_timing())
            self._verify_other_configs()
        self._row = dataclasses.replace(
            self._row,
            details=calls.details or None,
            interpreted=is_interpreted,
            repeatable=calls.is_repeatable,
            **self._attempt.all_remarks(),
        )

    def _verify_other_configs(self) -> None:
        """Judges each configuration that an autotuner might take on a real GPU."""
        log = self._attempt.launches
        passed: dict[str, None] = {}
        tried = frozenset((*log.chosen, *log.left_out))
        while not tried.issuperset(log.offered) and self._examination.verdict in (
            "pass",
            "imprecise",
        ):
            passed |= log.chosen
            log.chosen = {}  # or they would be taken again
            log.arrange = Rotation(str(self._attempt.seed), tried=tried)
            self._verify(self._calls.once_more())
            new = {*log.chosen, *log.left_out} - tried
            if not new:
                break
            tried |= new
        if passed and self._examination.verdict == "fail":
            self._examination.activity = f"with {' and '.join(log.chosen)}"
        else:
            log.chosen = passed | log.chosen

    def _start_timer(self) -> None:
        self._inputs.load(self._inputs.timed)
        name = timer_name(self._session, self._config)
        cold = not self._config.warm_cache
        hardware, calls = self._session.hardware, self._calls
        with self._guarded():
            calls.measure_set_up()
            if name == "cudagraph" and self._attempt.mode is Mode.BWD:
                # The backward's graph reads the memory that this one writes.
                assert isinstance(hardware, Gpu)
                self._set_up = hardware.capture(calls.set_up)
                self._set_up()
            self._timer = make_timer(name, hardware, calls.timed_call, cold=cold)
            self._timer.before_call = self._before_timed_call
        self._clean_up()

    @property
    def _times_the_wall_too(self) -> bool:
        is_asked = "wall_time" in self._config.metrics
        return is_asked and timer_name(self._session, self._config) != "wall"

    def _time_on_the_wall(self) -> float:
        timer = WallTimer(
            self._session.hardware, self._timer.call, cold=not self._config.warm_cache
        )
        timer.before_call = self._before_timed_call
        return statistics.median(timer.sample().ms for _ in range(_WALL_SAMPLES))

    def _observe(self) -> None:
        """Learns what the samples do not show, and checks that they missed no work.

        This follows the samples because a profiler slows whatever comes after it.
        """
        with self._guarded():
            wall_ms = self._time_on_the_wall() if self._times_the_wall_too else None
            self._timer.require_all_work_timed()
            self._timer.result = None
            self._before_timed_call()
            seen = self._session.hardware.observe(self._timer.call)
        self._clean_up()
        if self.is_over:
            return
        is_replay = self._config.timer == "cudagraph"  # which allocates nothing
        self._row = dataclasses.replace(
            self._row,
            wall_ms=wall_ms,
            kernels=seen.kernels or None,
            peak_memory_bytes=None if is_replay else seen.peak_bytes,
            host_memory_bytes=psutil.Process().memory_info().rss,
            warnings=[*self._timer.warnings(), *self._session.changed_threads()] or None,
        )
        self._verify(self._calls.changed_inputs(), Poison.OFF)

    def _call_inside(self, profiler: contextlib.AbstractContextManager[None]) -> None:
        with self._guarded():
            self._calls.set_up()
            self._session.hardware.synchronize()
            with profiler:
                self._calls.timed_call()
                self._session.hardware.synchronize()
        self._clean_up()

    def _verify(self, evidence: Evidence, poison: Poison = Poison.ALLOCATOR) -> None:
        session, name = self._session, self._row.backend
        self._examination = verify(
            self._attempt,
            evidence,
            lambda: session.running(name),
            poison,
            self._judge,
            self._examination,
        )

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        """Surrounds calls whose answers are not judged. An exception ends this backend's run."""
        try:
            with self._session.running(self._row.backend), self._attempt.switches():
                yield
        except (Exception, SystemExit) as error:
            self._examination = raised(self._examination, error)

    def _clean_up(self) -> None:
        if self._session.is_healthy:
            self._calls.clean_up()
