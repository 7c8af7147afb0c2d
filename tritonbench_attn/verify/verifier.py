"""Carries out a procedure, and judges all that it shows."""

import contextlib
import dataclasses
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field

from tritonbench_attn.errors import NeedsGpuError, summarize
from tritonbench_attn.families.softmax.accuracy import dropout
from tritonbench_attn.families.softmax.accuracy.examiner import Examiner
from tritonbench_attn.families.softmax.accuracy.oracle import Finding, worst_finding
from tritonbench_attn.families.softmax.inputs import Inputs
from tritonbench_attn.verify.attempt import Attempt, Evidence, NotApplicable, Observation
from tritonbench_attn.verify.exceptions import as_seen_on, places, status_of
from tritonbench_attn.verify.poison import Poison, poisoned

# Surrounds the backend's code, so that a worker can time it out and know whom to blame for a crash.
Guard = Callable[[], contextlib.AbstractContextManager[object]]


@dataclass
class Outcome:
    findings: list[Finding] = field(default_factory=list)
    status: str = "ok"
    error: BaseException | None = None  # without its traceback, which would hold tensors
    places: list[str] = field(default_factory=list)  # the backend's lines that raised
    checked: str = "the calling contract"
    step: str = ""  # of the procedure, at the error or the worst finding
    details: dict[str, str] = field(default_factory=dict)  # the attempt's

    @property
    def verdict(self) -> str | None:
        if self.error is not None:
            return "fail" if self.status == "error" else None
        return self.worst.verdict if self.findings else None

    @property
    def worst(self) -> Finding:
        return worst_finding(self.findings)

    @property
    def summary(self) -> str:
        if isinstance(self.error, NotApplicable | NeedsGpuError):
            return str(self.error)
        text = self.worst.summary if self.error is None else summarize(self.error)
        return f"{self.step}: {text}" if self.step else text


class Judge:
    """Compares answers with the reference, which it computes once for each set of inputs."""

    def __init__(
        self,
        *,
        backward: bool,
        tolerance: tuple[float, float] | None = None,
        is_quick: bool = False,
    ) -> None:
        self._backward, self._tolerance, self._is_quick = backward, tolerance, is_quick
        self._examiners: dict[int, Examiner] = {}

    def __call__(
        self, seen: Observation, lossy: str | None = None
    ) -> tuple[list[Finding], str | None]:
        """The findings, and how much was compared, if that is worth recording."""
        if seen.judge:
            return seen.judge()
        if seen.spot is not None:
            return self._new_examiner(seen.inputs).spot_check(seen.answer, lossy, seen.spot), None
        if id(seen.inputs) not in self._examiners:
            # One for a large case holds as much as an answer, and its inputs seldom come back.
            self._examiners = {key: e for key, e in self._examiners.items() if not e.is_sampled}
            self._examiners[id(seen.inputs)] = self._new_examiner(seen.inputs)
        examiner, rate = self._examiners[id(seen.inputs)], seen.inputs.case.dropout
        checked = f"{examiner.checked}; {dropout.BY_STATISTICS}" if rate else examiner.checked
        if rate and not seen.is_without_dropout:
            return examiner.judge_with_dropout(seen.answer), checked
        return examiner.judge(seen.answer, lossy), checked

    def _new_examiner(self, inputs: Inputs) -> Examiner:
        return Examiner(
            inputs, backward=self._backward, tolerance=self._tolerance, is_quick=self._is_quick
        )


def verify(
    attempt: Attempt,
    evidence: Evidence,
    guard: Guard,
    poison: Poison,
    judge: Judge | None = None,
    so_far: Outcome | None = None,
) -> Outcome:
    """Stops at the first failure. An exception of the backend's is part of the outcome.

    The backend runs each time that `evidence` is advanced. `so_far` is an outcome to add to.
    """
    outcome, judge = so_far or Outcome(), judge or Judge(backward=attempt.backward)
    outcome.details, log, lossy = attempt.details, attempt.launches, attempt.backend.lossy
    try:
        _ = attempt.inputs  # drawn here, so that the backend is not blamed if they do not fit
        while outcome.verdict != "fail":
            try:
                with guard(), attempt.switches(), poisoned(attempt.inputs, poison):
                    item = next(evidence, None)
            except (Exception, SystemExit) as error:
                seen = log.needs_gpu or as_seen_on(attempt.device, error)
                return raised(outcome, seen, attempt.step)
            if log.needs_gpu:
                return raised(outcome, log.needs_gpu)
            item = Finding("race", "fail", log.race) if log.race else item
            if item is None:
                break
            before = outcome.verdict
            if isinstance(item, Observation):
                findings, checked = judge(item, lossy)
                outcome.findings += findings
                if lossy:
                    outcome.findings.append(Finding("lossy", "imprecise", f"it rounds to {lossy}"))
                # That says more than the rest.
                if checked and dropout.BY_ITS_MASK not in outcome.checked:
                    outcome.checked = checked
            else:
                outcome.findings.append(item)
            if outcome.verdict != before:
                outcome.step = attempt.step
    except (RuntimeError, MemoryError) as error:
        return raised(outcome, no_room_for_the_reference(error))
    return outcome


def raised(outcome: Outcome, error: BaseException, step: str = "") -> Outcome:
    status, lines = status_of(error), places(error)
    traceback.clear_frames(error.__traceback__)
    return dataclasses.replace(
        outcome, status=status, error=error.with_traceback(None), places=lines, step=step
    )


def no_room_for_the_reference(error: Exception) -> MemoryError:
    """For an error in the harness's own work. Any but a lack of memory is raised again."""
    if status_of(error) != "oom":
        raise error
    return MemoryError(f"the inputs and the reference do not fit: {summarize(error)}")
