"""Makes one attempt at a trial, and steers the Triton launches that the kernel makes in it."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tritonbench_attn.backends.backend import BaseBackend
from tritonbench_attn.config import CheckConfig
from tritonbench_attn.gate.debugging import stopping_at_exceptions
from tritonbench_attn.gate.kernel import Kernel
from tritonbench_attn.gate.steps import Step
from tritonbench_attn.gate.trial import BaseTrial
from tritonbench_attn.launches.launch_log import LaunchLog, Rotation
from tritonbench_attn.launches.targets import TARGETS
from tritonbench_attn.problem import BaseCase, Mode
from tritonbench_attn.results.records import Remarks
from tritonbench_attn.tracing.recorder import Recorder, recording
from tritonbench_attn.tracing.trace import Trace
from tritonbench_attn.verify.attempt import BaseAttempt, Evidence, NotApplicable, Observation
from tritonbench_attn.verify.finding import Extent, Finding
from tritonbench_attn.verify.verifier import BaseExaminer, Examination, Judge, raised, verify


class RememberingJudge(Judge):
    """Keeps the latest answer. Judging stops at a failure, so that is the one which failed."""

    latest: Observation | None = None

    def __call__(
        self, seen: Observation, lossy: str | None = None
    ) -> tuple[list[Finding], Extent | None]:
        self.latest = seen
        return super().__call__(seen, lossy)

    def latest_examiner(self) -> BaseExaminer | None:
        return self.examiner(self.latest.inputs) if self.latest else None


@dataclass(frozen=True)
class Result:
    """How an attempt went."""

    examination: Examination
    remarks: Remarks
    log: LaunchLog
    judge: RememberingJudge
    trace: Trace | None

    def input_sizes(self) -> str | None:
        """Says how large the values were on which it gave a wrong answer, if it gave one."""
        if self.examination.error is not None or self.examination.verdict == "pass":
            return None
        if self.examination.worst.worst is None:  # it is about no element, as a race's is not
            return None
        examiner = self.judge.latest_examiner()
        return examiner.describe_inputs() if examiner else None


@dataclass(frozen=True)
class Attempter:
    """Attempts one step's trial, on its own case or on another."""

    kernel: Kernel
    config: CheckConfig
    step: Step
    trial: BaseTrial
    configs: tuple[str, ...] = ()  # for the autotuners, in place of those whose turn it is
    backend: BaseBackend | None = None  # in place of the kernel's own
    recorder: Recorder | None = None  # which traces the kernel's own code

    def attempt(self, case: BaseCase, mode: Mode) -> Result:
        """Runs the trial, with NaN in the lanes of any masked load that has no `other`.

        If that fails it, the trial runs again with zeros there, which is what GPUs give today.
        """
        result = self._run(case, mode, poisons=lambda _: True)
        if result.examination.verdict != "fail" or not result.log.poisoned:
            return result
        zeroed = self._run(case, mode, poisons=lambda _: False)
        if zeroed.examination.verdict not in ("pass", "imprecise"):
            return zeroed
        lines = self._lines_that_need_zeros(case, mode, list(result.log.poisoned))
        if not lines:  # NaN does not fail it again, so the first failure was of another kind
            return result
        result = result if self.config.strict else zeroed
        result.remarks["undefined_loads"] = lines
        return result

    def _lines_that_need_zeros(self, case: BaseCase, mode: Mode, lines: list[str]) -> list[str]:
        """Returns one line whose NaN fails the trial, or all of them if that takes several.

        Each try costs a call, so it stops at the first. Steps start from different lines, so that
        between them they name every one.
        """
        start = self.step.config_turn % len(lines)
        suspects = [[line] for line in lines[start:] + lines[:start]]
        if len(lines) > 1:
            suspects.append(lines)
        for suspect in suspects:
            if self._run(case, mode, poisons=suspect.__contains__).examination.verdict == "fail":
                return suspect
        return []

    def rehearse(self) -> None:
        """Makes the trial's calls, and judges none of them."""
        attempt, evidence = self._start(self.step.case, self.step.mode, lambda _: False)
        with self.kernel.guard(), attempt.switches():
            for _ in evidence:
                pass

    def _start(
        self, case: BaseCase, mode: Mode, poisons: Callable[[str], bool]
    ) -> tuple[BaseAttempt, Evidence]:
        kernel, config, step = self.kernel, self.config, self.step
        log = LaunchLog(
            configs=self.configs or config.configs,
            arrange=Rotation(
                f"{config.seed} {step.probe}",
                step.config_turn,
                is_reversed=case.dtype == "fp16",  # so that bf16 and fp16 start on different ones
                tried=step.tried_configs,
            ),
            poisons=poisons,
            target=TARGETS.get(config.arch or ""),
            assembles=step.assembles,
            size=case.id if step.op else case.tile_key,
            is_debugging=config.debug,
            covers_same_configs=bool(step.op or step.tried_configs),
        )
        backend = self.backend or kernel.backend
        return self.trial.start(backend, case, mode, kernel.device, step.seed(config.seed), log)

    @contextlib.contextmanager
    def _guard(self) -> Iterator[None]:
        debugger = stopping_at_exceptions() if self.config.debug else contextlib.nullcontext()
        with self.kernel.guard(), debugger, recording(self.recorder):
            yield

    def _run(self, case: BaseCase, mode: Mode, poisons: Callable[[str], bool]) -> Result:
        kernel, step = self.kernel, self.step
        attempt, evidence = self._start(case, mode, poisons)
        judge = RememberingJudge(backward=attempt.backward, is_quick=not step.op)
        kernel.restart_timeout()
        if self.recorder:
            self.recorder.begin_trial(reads_conditions=self.trial.is_generated)
        examination = verify(attempt, evidence, self._guard, self.trial.poison, judge)
        if not (examination.findings or examination.error):
            examination = raised(examination, NotApplicable("it has nothing to check in this case"))
        unclaimed = kernel.backend.unclaimed_part(case)
        if examination.status == "error" and unclaimed and not step.op:
            why = f"{unclaimed} is not claimed, and it raises {type(examination.error).__name__}"
            examination = raised(examination, NotApplicable(why))
        return Result(
            examination,
            attempt.all_remarks(),
            attempt.launches,
            judge,
            self.recorder.trace() if self.recorder else None,
        )
