"""One backend on one case in one mode, and the evidence that calling it gives."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from tritonbench_attn.backends.backend import Backend
from tritonbench_attn.backends.binding import Binding
from tritonbench_attn.families.softmax.accuracy.oracle import Finding, confined
from tritonbench_attn.families.softmax.case import Case
from tritonbench_attn.families.softmax.inputs import Inputs, make_inputs
from tritonbench_attn.families.softmax.masks import general_mask
from tritonbench_attn.launches.launch_log import LaunchLog, recording
from tritonbench_attn.problem import Mode
from tritonbench_attn.results.records import SEPARATOR

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class NotApplicable(Exception):
    """This procedure can say nothing about this backend or device."""


class CouldNotFail(NotApplicable):
    """The backend never met the fault that is sought. Its argument names what is left unchecked."""


@dataclass(frozen=True)
class Observation:
    """An answer that is to be judged against the reference's for `inputs`."""

    answer: Mapping[str, Tensor]
    inputs: Inputs
    is_without_dropout: bool = False  # though the case has some
    spot: int | None = None  # if given, only the part that this number picks is judged
    # In place of the usual rule. It gives the findings, and how much was compared.
    judge: Callable[[], tuple[list[Finding], str]] | None = None


# A procedure calls the backend in some way. It must not yield from inside a context manager.
Evidence = Iterator[Observation | Finding]
Procedure = Callable[["Attempt"], Evidence]


@dataclass
class Attempt:
    backend: Backend
    case: Case
    mode: Mode
    device: torch.device
    seed: int
    draw: Callable[[Case, torch.device, int], Inputs] = make_inputs
    lse: bool = False
    launches: LaunchLog = field(default_factory=LaunchLog)
    step: str = ""  # what a procedure is doing now, as a phrase for the report
    details: dict[str, str] = field(default_factory=dict)  # for the row, from a procedure

    @cached_property
    def inputs(self) -> Inputs:
        """For the reference. A backend only ever sees copies."""
        return confined(self.draw(self.case, self.device, self.seed))

    @property
    def backward(self) -> bool:
        return self.mode.has_backward

    @property
    def learnable(self) -> tuple[str, ...]:
        """The inputs that require grad."""
        return self.inputs.learnable if self.backend.needs_grad(self.mode, self.device) else ()

    @contextlib.contextmanager
    def switches(self) -> Iterator[None]:
        """torch's switches as the mode and the case want them. Every call is made inside this."""
        with (
            torch.set_grad_enabled(self.mode is not Mode.FWD_NO_GRAD),
            recording(self.launches, on_gpu=self.device.type != "cpu"),
            self.backend.context(),
        ):
            # Filling every new tensor would happen inside the timer.
            is_asked = self.case.deterministic
            with deterministic("error", fills=False) if is_asked else contextlib.nullcontext():
                yield

    def launch_details(self) -> dict[str, str]:
        """For its row."""
        log = self.launches
        found = {
            "autotuned": SEPARATOR.join(log.chosen),
            "left_out": SEPARATOR.join(f"{name} {why}" for name, why in log.left_out.items()),
            "unchecked": log.not_compiled,
        }
        return {key: text for key, text in found.items() if text}

    def another(self, case: Case | None = None) -> Self:
        """The same with new values, and perhaps on another case."""
        return dataclasses.replace(self, case=case or self.case, seed=self.seed + 1)

    def copy(self) -> Inputs:
        return self.inputs.clone(self.backend.layout)

    def bind(
        self,
        inputs: Inputs | None = None,
        differentiate: Collection[str] | None = None,
        **keywords: Any,
    ) -> Binding:
        """By default on a fresh copy, with gradients required as the mode has it."""
        differentiate = self.learnable if differentiate is None else differentiate
        keywords |= {"return_lse": True} if self.lse else {}
        return Binding(self.backend, inputs or self.copy(), differentiate, **keywords)

    def run(self, binding: Binding) -> dict[str, Tensor]:
        """The passes of this mode."""
        return binding.run(backward=self.backward and bool(binding.leaves))

    def observe(self, binding: Binding, pristine: Inputs | None = None) -> Evidence:
        """Call the backend once. `pristine` holds the values that the binding started with."""
        pristine = pristine or self.inputs
        answer = self.run(binding)
        yield from changed_inputs(binding, pristine)
        yield Observation(answer, pristine)


def join_steps(*steps: str) -> str:
    return ", and ".join(filter(None, steps))


def call_once(attempt: Attempt) -> Evidence:
    yield from attempt.observe(attempt.bind())


def changed_inputs(binding: Binding, pristine: Inputs) -> Iterator[Finding]:
    changed = differing(binding.inputs, pristine)
    mask = binding.keywords.get("mask")
    if mask is not None:
        whole = general_mask(pristine.case, pristine.device)
        changed += ["mask"] * (not same_bits(*torch.broadcast_tensors(mask, whole)))
    for name in changed:
        yield Finding("contract", "fail", f"the kernel changed its input {name} in place")


def differing(first: Inputs, second: Inputs) -> list[str]:
    ours, theirs = (each.tensors | {"grad_out": each.grad_out} for each in (first, second))
    return [name for name, tensor in theirs.items() if not same_bits(tensor, ours[name])]


def same_bits(first: Tensor, second: Tensor) -> bool:
    """Unlike `torch.equal`, true of NaN."""
    if (first.shape, first.dtype, first.device) != (second.shape, second.dtype, second.device):
        return False
    bits = _BITS[first.element_size()]
    return torch.equal(first.detach().view(bits), second.detach().view(bits))


@contextlib.contextmanager
def deterministic(level: int | str, *, fills: bool) -> Iterator[None]:
    """torch's deterministic mode. With `fills`, `torch.empty` and its kin give NaN."""
    options: Any = torch.utils.deterministic
    before = torch.get_deterministic_debug_mode(), options.fill_uninitialized_memory
    torch.set_deterministic_debug_mode(level)
    options.fill_uninitialized_memory = fills
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before[0])
        options.fill_uninitialized_memory = before[1]
