"""The worker's side of the gate: it runs a step, shrinks a failure, or looks for a slip.

Steps can run in any order and in any process. What is cached here, the lists of trials and the
cases that the kernel refuses, is the same whichever step asks first. That assumes a kernel which
keeps no state of its own.
"""

import functools
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tritonbench_attn.errors import NeedsGpuError, summarize
from tritonbench_attn.family import family_of
from tritonbench_attn.gate.attempts import Attempter, Result
from tritonbench_attn.gate.catalog import is_traced
from tritonbench_attn.gate.causes import SYMPTOMS
from tritonbench_attn.gate.dump.files import write_dump
from tritonbench_attn.gate.kernel import Kernel
from tritonbench_attn.gate.plan import Planner
from tritonbench_attn.gate.requests import Host
from tritonbench_attn.gate.rows import Rows
from tritonbench_attn.gate.shrink import shrink
from tritonbench_attn.gate.steering import steered_steps
from tritonbench_attn.gate.steps import GateJob, Step, Update
from tritonbench_attn.gate.trial import BaseTrial
from tritonbench_attn.problem import BaseCase, Mode
from tritonbench_attn.reasons import Reason, Stop
from tritonbench_attn.results.records import Remarks
from tritonbench_attn.results.row import Row
from tritonbench_attn.tracing.recorder import Recorder
from tritonbench_attn.tracing.trace import Trace
from tritonbench_attn.verify.verifier import Examination, raised

_MOST_SHRINKING_RUNS = 120


class Gate:
    def __init__(self, host: Host, job: GateJob) -> None:
        self._config = job.config
        self._kernel = Kernel(host, job.backend, job.config.workload)
        self._rows = Rows(
            job, self._kernel.backend.name, self._kernel.backend.is_fwd_only(host.device)
        )
        self.planner = Planner(self._kernel, job.config)
        package = (job.spec or "").partition(":")[0].partition(".")[0]
        traces = is_traced(job.config, self._kernel.backend.family)
        self._recorder = Recorder(package) if traces else None

    def run(self, step: Step) -> Iterator[Update]:
        """Yields the step's rows. It has two if only its forward ran on its own case."""
        if step.obstacle:
            yield Update(self._rows.skipped(step, step.obstacle, is_declined=step.is_declined))
            return
        if refusal := self._kernel.declared_refusal(step.case):  # it was planned for a later self
            yield Update(self._rows.skipped(step, refusal))
            return
        trial = self.planner.trial_of(step)
        recorder = self._recorder if trial.is_traced else None
        attempter = Attempter(self._kernel, self._config, step, trial, recorder=recorder)
        try:
            yield from _StepRun(attempter, self._rows).updates()
        except NeedsGpuError as error:
            yield Update(self._rows.skipped(step, Reason(error.stop, str(error))))

    def steer(self, traced: Sequence[tuple[Step, Trace]]) -> list[Step]:
        """Returns steps for the sides of the kernel's conditions that these did not try."""

        def is_taken(case: BaseCase) -> bool:
            return self._kernel.declared_refusal(case) is None

        quantities = family_of(self._kernel.backend).axes.quantities
        return steered_steps(traced, quantities, is_taken, self._config.seed)

    def rehearse(self, step: Step) -> None:
        Attempter(self._kernel, self._config, step, self.planner.trial_of(step)).rehearse()

    def dump(self, step: Step, row: Row, folder: Path) -> None:
        trial = self.planner.trial_of(step)
        attempter = Attempter(self._kernel, self._config, step, trial, tuple(row.autotuned))
        write_dump(attempter, row, self._rows.job.spec, folder)

    def shrink(self, step: Step, row: Row, seconds: float) -> Row:
        """Returns a failed row of this step with its smallest case, if it can be shrunk."""
        trial, mode = self.planner.trial_of(step), Mode(row.mode)
        if not trial.shrinks or row.case.is_captured:
            return row
        attempter = Attempter(self._kernel, self._config, step, trial, tuple(row.autotuned))
        original = attempter.attempt(row.case, mode).examination
        if original.verdict != "fail":
            return row
        deadline, runs = time.monotonic() + seconds, 0
        configs = {row.case: row.autotuned}  # a smaller case may launch fewer kernels

        def fails_alike(case: BaseCase) -> bool:
            nonlocal runs
            is_spent = runs >= _MOST_SHRINKING_RUNS or time.monotonic() > deadline
            if is_spent or self._kernel.declared_refusal(case):
                return False
            runs += 1
            result = attempter.attempt(case, mode)
            configs[case] = list(result.log.chosen)
            examination = result.examination
            return examination.verdict == "fail" and _symptom(examination) == _symptom(original)

        smallest = shrink(row.case, fails_alike, keep=trial.about)
        return self._rows.with_smallest(row, step, smallest, configs[smallest])

    def find_slip(self, dtype: str) -> str | None:
        """Returns the usual mistake of a wrapper that explains its answers, if one does."""

        @functools.cache
        def verdict(trial: BaseTrial, case: BaseCase) -> str | None:
            step = Step("slip", 0, case.in_dtype(dtype), Mode.FWD_NO_GRAD)
            attempter = Attempter(self._kernel, self._config, step, trial)
            return attempter.attempt(step.case, step.mode).examination.verdict

        backend = self._kernel.backend
        for slip in family_of(backend).slips(backend):
            case = self._kernel.nearest_declared(slip.failing.case, slip.failing.about).case
            if not case or verdict(slip.failing, case) != "fail":
                continue
            if verdict(slip.passing, case) in ("pass", "imprecise"):
                return slip.text
        return None


class _Candidate(NamedTuple):
    """A case and a mode on which a step may be run."""

    case: BaseCase
    mode: Mode
    limits: tuple[Reason, ...] = ()  # why it is not the step's own case


class _StepRun:
    """Runs one step. While the kernel refuses, it tries the forward alone, then nearby cases.

    A refusal is the kernel's NotImplementedError. If it refuses every candidate, the row is a
    skip, which counts as declined if the kernel claims the step's case. If it refuses only the
    backward, the forward gets a row, and a nearby case may give the backward a second one. A
    forced backward, which --only asked of a `fwd_only` kernel, is an error if it is refused.
    """

    def __init__(self, attempter: Attempter, rows: Rows) -> None:
        self._attempter, self._rows = attempter, rows
        self._kernel, self._step, self._trial = attempter.kernel, attempter.step, attempter.trial
        self._refusal: Reason | None = None  # the first
        self._has_forward_row = False

    def updates(self) -> Iterator[Update]:
        step, rows = self._step, self._rows
        for candidate in self._candidates():
            case, mode, _ = candidate
            yield Update(rows.pending(step, case, mode), is_final=False)
            result = self._attempter.attempt(case, mode)
            if result.examination.status != "skipped":
                yield Update(
                    self._row_of(candidate, result),
                    offered_configs=tuple(result.log.offered),
                    trace=result.trace,
                )
                if not self._still_lacks_its_backward(candidate, result.examination):
                    return
                self._has_forward_row = True
            elif row := self._final_skip(case, result.examination):
                yield Update(row)
                return
            # Finding the next candidate calls the kernel too.
            yield Update(rows.pending(step, step.case, step.mode), is_final=False)
        if self._refusal and not self._has_forward_row:
            is_claimed = self._kernel.claims(step.case) and not step.steered_to
            is_declined = is_claimed or bool(step.op)
            yield Update(rows.skipped(step, self._refusal, is_declined=is_declined))

    def _candidates(self) -> Iterator[_Candidate]:
        step = self._step
        modes = [step.mode, Mode.FWD] if step.mode.has_backward else [step.mode]
        if self._kernel.backend.needs_grad(modes[-1], self._kernel.device):
            modes.append(Mode.FWD_NO_GRAD)
        for mode in modes:
            if self._is_needed(mode):
                yield _Candidate(step.case, mode)
        if step.has_a_fixed_case:
            return
        for mode in modes:
            if self._is_needed(mode):
                yield from self._nearby(mode)

    def _is_needed(self, mode: Mode) -> bool:
        return mode.has_backward or not self._has_forward_row

    def _nearby(self, mode: Mode) -> Iterator[_Candidate]:
        tried = {self._step.case}
        for fit in self._kernel.nearest_taken(
            self._step.case, self._trial.about, mode.has_backward
        ):
            case = fit.case
            if case and case not in tried and (case.has_backward or not mode.has_backward):
                tried.add(case)
                yield _Candidate(case, mode, fit.reasons)

    def _row_of(self, candidate: _Candidate, result: Result) -> Row:
        step, (case, mode, limits) = self._step, candidate
        if self._rows.is_forced(step.mode) and not mode.has_backward:
            # The forward works, so it was the forced backward that the kernel refused.
            refused = raised(Examination(), RuntimeError(str(self._refusal)))
            return self._rows.finished(step, case, step.mode, refused, Remarks(), ())
        limits = step.limits + limits
        if mode != step.mode:
            limits += (Reason(Stop.REFUSED, f"no backward: {self._refusal}"),)
        return self._rows.finished(
            step, case, mode, result.examination, result.remarks, limits, result.input_sizes()
        )

    def _still_lacks_its_backward(self, candidate: _Candidate, examination: Examination) -> bool:
        """Whether only the forward ran, so that a nearby case is worth trying for the backward."""
        step = self._step
        if candidate.mode.has_backward or not step.mode.has_backward:
            return False
        is_settled = examination.verdict == "fail" or self._rows.is_forced(step.mode)
        return candidate.case == step.case and not is_settled

    def _final_skip(self, case: BaseCase, examination: Examination) -> Row | None:
        """Returns the row of a skip after which no other case should be tried. Notes any other."""
        assert examination.stop is not None and examination.error is not None
        if examination.stop is Stop.COULD_NOT_FAIL:
            return self._rows.unchecked(self._step, case, str(examination.error))
        is_pointless = examination.stop is Stop.NOT_APPLICABLE and not self._trial.is_generated
        # Another case might avoid what needs a GPU, and would then pass in this one's name.
        if examination.stop.needs_gpu or (is_pointless and self._refusal is None):
            return self._rows.skipped(self._step, Reason(examination.stop, examination.summary))
        self._refusal = self._refusal or Reason(examination.stop, summarize(examination.error))
        return None


def _symptom(examination: Examination) -> object:
    """Returns what a smaller case must keep, or it might be showing another fault."""
    failed = {finding.tensor for finding in examination.findings if finding.verdict == "fail"}
    return type(examination.error), examination.places[:1], failed & SYMPTOMS.keys()
