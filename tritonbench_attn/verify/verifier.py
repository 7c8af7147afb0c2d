"""Carries out a procedure, and judges all that it shows."""

import contextlib
import dataclasses
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from torch import Tensor

from tritonbench_attn.backends.inputs import BaseInputs
from tritonbench_attn.errors import NeedsGpuError, summarize
from tritonbench_attn.family import family_of
from tritonbench_attn.reasons import Status, Stop
from tritonbench_attn.results.records import Verdict
from tritonbench_attn.verify.attempt import BaseAttempt, Evidence, NotApplicable, Observation
from tritonbench_attn.verify.budget import Limits
from tritonbench_attn.verify.exceptions import Place, as_seen_on, places, stop_of
from tritonbench_attn.verify.finding import Extent, Finding, worst_finding
from tritonbench_attn.verify.poison import Poison, poisoned

# Surrounds the backend's code, so that a worker can time it out and know whom to blame for a crash.
Guard = Callable[[], contextlib.AbstractContextManager[object]]

_ONLY_THE_CONTRACT = Extent("the calling contract")


@dataclass
class Examination:
    """All that was found in an attempt."""

    findings: list[Finding] = field(default_factory=list)
    error: BaseException | None = None  # without its traceback, which would hold tensors
    stop: Stop | None = None  # what that error means
    places: list[Place] = field(default_factory=list)  # the backend's lines that raised
    checked: Extent = _ONLY_THE_CONTRACT
    activity: str = ""  # of the procedure, at the error or the worst finding

    @property
    def status(self) -> Status:
        return self.stop.status if self.stop else "ok"

    @property
    def verdict(self) -> Verdict | None:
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
        return f"{self.activity}: {text}" if self.activity else text


class BaseExaminer(ABC):
    """Judges answers to one set of inputs, and keeps the reference that it computes for them."""

    @property
    @abstractmethod
    def checked(self) -> Extent:
        """How much of an answer it compares."""

    @property
    @abstractmethod
    def is_sampled(self) -> bool:
        """Whether the case is too large for the reference to solve all of it."""

    @abstractmethod
    def judge(self, answer: Mapping[str, Tensor], lossy: str | None) -> list[Finding]:
        """Holds an answer to the reference. `lossy` is as the backend declares it."""

    def judge_random(self, answer: Mapping[str, Tensor]) -> list[Finding]:
        """Judges the answer to a random case by its statistics, in a family that has such cases."""
        raise NotImplementedError

    @abstractmethod
    def spot_check(
        self, answer: Mapping[str, Tensor], lossy: str | None, spot: int
    ) -> list[Finding]:
        """Judges only the small part of an answer that `spot` picks."""

    @abstractmethod
    def describe_inputs(self) -> str:
        """Says how large the inputs' values are, and what they give on the way to an answer."""

    @abstractmethod
    def limits(
        self, answer: Mapping[str, Tensor], lossy: str | None, *, strict: bool
    ) -> dict[str, Limits]:
        """Returns what each tensor must keep to, so as not to fail, or with `strict` to pass."""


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
        self._examiners: dict[int, BaseExaminer] = {}

    def __call__(
        self, seen: Observation, lossy: str | None = None
    ) -> tuple[list[Finding], Extent | None]:
        """Returns the findings, and how much was compared, if that is worth recording."""
        if seen.judge:
            return seen.judge()
        if seen.spot is not None:
            return self._new_examiner(seen.inputs).spot_check(seen.answer, lossy, seen.spot), None
        examiner = self.examiner(seen.inputs)
        if seen.inputs.case.is_random and not seen.is_exact:
            return examiner.judge_random(seen.answer), examiner.checked
        return examiner.judge(seen.answer, lossy), examiner.checked

    def examiner(self, inputs: BaseInputs) -> BaseExaminer:
        if id(inputs) not in self._examiners:
            # One for a large case holds as much as an answer, and its inputs seldom come back.
            self._examiners = {key: e for key, e in self._examiners.items() if not e.is_sampled}
            self._examiners[id(inputs)] = self._new_examiner(inputs)
        return self._examiners[id(inputs)]

    def _new_examiner(self, inputs: BaseInputs) -> BaseExaminer:
        return family_of(inputs.case).examiner(
            inputs, backward=self._backward, tolerance=self._tolerance, is_quick=self._is_quick
        )


def verify(
    attempt: BaseAttempt,
    evidence: Evidence,
    guard: Guard,
    poison: Poison,
    judge: Judge | None = None,
    so_far: Examination | None = None,
) -> Examination:
    """Advances `evidence`, which calls the backend, and judges it up to the first failure.

    An exception of the backend's becomes part of the result. `so_far` is a result to add to.
    """
    examination = so_far or Examination()
    judge = judge or Judge(backward=attempt.backward)
    log = attempt.launches
    try:
        _ = attempt.inputs  # drawn here, so that the backend is not blamed if they do not fit
        while examination.verdict != "fail":
            try:
                with guard(), attempt.switches(), poisoned(attempt.inputs, poison):
                    item = next(evidence, None)
            except (Exception, SystemExit) as error:
                seen = log.needs_gpu or as_seen_on(attempt.device, error)
                return raised(examination, seen, attempt.activity)
            if log.needs_gpu:
                return raised(examination, log.needs_gpu)
            if log.race:
                item = Finding("race", "fail", log.race.description)
            if item is None:
                break
            before = examination.verdict
            if isinstance(item, Observation):
                _add_judgement(examination, judge, item, attempt.backend.lossy)
            else:
                examination.findings.append(item)
            if examination.verdict != before:
                examination.activity = attempt.activity
    except (RuntimeError, MemoryError) as error:
        return raised(examination, no_room_for_the_reference(error))
    return examination


def _add_judgement(
    examination: Examination, judge: Judge, seen: Observation, lossy: str | None
) -> None:
    findings, checked = judge(seen, lossy)
    examination.findings += findings
    if lossy:
        examination.findings.append(Finding("lossy", "imprecise", f"it rounds to {lossy}"))
    if checked and not examination.checked.takes_priority:
        examination.checked = checked


def raised(examination: Examination, error: BaseException, activity: str = "") -> Examination:
    stop, lines = stop_of(error), places(error)
    traceback.clear_frames(error.__traceback__)
    return dataclasses.replace(
        examination, stop=stop, error=error.with_traceback(None), places=lines, activity=activity
    )


def no_room_for_the_reference(error: Exception) -> MemoryError:
    """Rewords a lack of memory in the harness's own work. It raises any other error."""
    if stop_of(error) is not Stop.OUT_OF_MEMORY:
        raise error
    return MemoryError(f"the inputs and the reference do not fit: {summarize(error)}")
