"""One backend on one case in one mode, and the evidence that calling it gives."""

import contextlib
import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from tritonbench_attn.backends.backend import BaseBackend
from tritonbench_attn.backends.binding import BaseBinding
from tritonbench_attn.backends.inputs import BaseInputs, Tensors
from tritonbench_attn.launches.launch_log import LaunchLog, recording
from tritonbench_attn.problem import BaseCase, Mode
from tritonbench_attn.results.records import Remarks
from tritonbench_attn.verify.finding import Extent, Finding


class NotApplicable(Exception):
    """This procedure can say nothing about this backend or device."""


class CouldNotFail(NotApplicable):
    """The backend never met the fault that is sought. Its argument names what is left unchecked."""


@dataclass(frozen=True)
class Observation:
    """An answer that is to be judged against the reference's for `inputs`."""

    answer: Mapping[str, Tensor]
    inputs: BaseInputs
    is_exact: bool = False  # the case is random, but this call was made without its randomness
    spot: int | None = None  # if given, only the part that this number picks is judged
    # In place of the usual rule. It gives the findings, and how much was compared.
    judge: Callable[[], tuple[list[Finding], Extent]] | None = None


# A procedure calls the backend in some way. It must not yield from inside a context manager.
Evidence = Iterator[Observation | Finding]
Procedure = Callable[[Any], Evidence]


@dataclass
class BaseAttempt(ABC):
    """One backend on one case in one mode. A procedure uses it to call the backend."""

    backend: BaseBackend
    case: BaseCase
    mode: Mode
    device: torch.device
    seed: int
    launches: LaunchLog = field(default_factory=LaunchLog)
    activity: str = ""  # what a procedure is doing now, as a phrase for the report
    remarks: Remarks = field(default_factory=Remarks)  # what a procedure adds to the row

    @cached_property
    @abstractmethod
    def inputs(self) -> BaseInputs:
        """The values, drawn from the seed, for the reference. A backend only ever sees copies."""

    @property
    def backward(self) -> bool:
        return self.mode.has_backward

    @property
    def learnable(self) -> tuple[str, ...]:
        """The inputs that require grad."""
        return self.inputs.learnable if self.backend.needs_grad(self.mode, self.device) else ()

    @contextlib.contextmanager
    def switches(self) -> Iterator[None]:
        """Sets torch's switches as the mode and the case want them, around every call."""
        with (
            torch.set_grad_enabled(self.mode is not Mode.FWD_NO_GRAD),
            recording(self.launches, on_gpu=self.device.type != "cpu"),
            self.backend.context(),
        ):
            # Filling every new tensor would happen inside the timer.
            is_asked = self.case.deterministic
            with deterministic("error", fills=False) if is_asked else contextlib.nullcontext():
                yield

    def all_remarks(self) -> Remarks:
        """Returns what its procedure and its Triton launches have to add to the row."""
        log, remarks = self.launches, self.remarks.copy()
        if log.chosen:
            remarks["autotuned"] = list(log.chosen)
        if log.same_configs:
            remarks["same_configs"] = list(log.same_configs)
        if log.left_out:
            remarks["left_out"] = dict(log.left_out)
        if log.race:
            remarks["raced_at"] = log.race.line
        if log.not_compiled:
            remarks.setdefault("unchecked", log.not_compiled)
        return remarks

    def another(self, case: BaseCase | None = None) -> Self:
        """Returns this attempt with new values, and perhaps on another case."""
        return dataclasses.replace(self, case=case or self.case, seed=self.seed + 1)

    def copy(self) -> BaseInputs:
        return self.inputs.clone(self.backend.layout)

    def bind(
        self,
        inputs: BaseInputs | None = None,
        differentiate: Collection[str] | None = None,
        **keywords: Any,
    ) -> BaseBinding:
        """Binds the backend: by default to a fresh copy, with the gradients of the mode."""
        differentiate = self.learnable if differentiate is None else differentiate
        return self.backend.bind(inputs or self.copy(), differentiate, **keywords)

    def run(self, binding: BaseBinding) -> dict[str, Tensor]:
        """Makes the passes of this mode."""
        return binding.run(backward=self.backward and bool(binding.leaves))

    def observe(self, binding: BaseBinding, pristine: BaseInputs | None = None) -> Evidence:
        """Calls the backend once. `pristine` holds the values that the binding started with."""
        pristine = pristine or self.inputs
        answer = self.run(binding)
        yield from changed_inputs(binding, pristine)
        yield Observation(answer, pristine)

    def check_randomness(self, buffers: Any, observe: Callable[[Tensors], Evidence]) -> Evidence:
        """Makes the further calls that a random case needs. `observe` judges an exact answer."""
        yield from ()


def join_activities(*activities: str) -> str:
    return ", and ".join(filter(None, activities))


def call_once(attempt: BaseAttempt) -> Evidence:
    yield from attempt.observe(attempt.bind())


def changed_inputs(binding: BaseBinding, pristine: BaseInputs) -> Iterator[Finding]:
    for name in binding.changed_inputs(pristine):
        yield Finding("contract", "fail", f"the kernel changed its input {name} in place")


@contextlib.contextmanager
def deterministic(level: int | str, *, fills: bool) -> Iterator[None]:
    """Enters torch's deterministic mode. With `fills`, `torch.empty` and its kin give NaN."""
    options: Any = torch.utils.deterministic
    before = torch.get_deterministic_debug_mode(), options.fill_uninitialized_memory
    torch.set_deterministic_debug_mode(level)
    options.fill_uninitialized_memory = fills
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before[0])
        options.fill_uninitialized_memory = before[1]
