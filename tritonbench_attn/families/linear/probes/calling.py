"""Probes of how a kernel is called: in training, again and again, and on other memory."""

import dataclasses
from collections.abc import Iterator, Mapping

from torch import Tensor

from tritonbench_attn.families.common import memory_layouts as layouts
from tritonbench_attn.families.common import runtime_calls, training_calls
from tritonbench_attn.families.common.device_calls import off_the_default_device
from tritonbench_attn.families.linear.case import LinearCase
from tritonbench_attn.families.linear.probes.generated import as_handled
from tritonbench_attn.families.linear.trial import Attempt, Scope, Trial, shape
from tritonbench_attn.families.linear.values import Values
from tritonbench_attn.verify.attempt import Evidence, NotApplicable
from tritonbench_attn.verify.calls import as_run_does
from tritonbench_attn.verify.poison import Poison


def _usual_cases(variant: str, length: int) -> tuple[LinearCase, LinearCase, LinearCase]:
    """Returns a plain case, one with every feature that has a backward, and a step of decoding.

    Each probe has a length of its own, so that no earlier one has filled a kernel's caches.
    """
    rich = shape(variant, 9, length, 40, heads=(4, 2), initial_state=True, scale=0.5)
    decode = shape(variant, 1, batch=3, heads=(4, 2), pool_size=length // 8, padding=1)
    return shape(variant, length, batch=2), rich, decode


def _with_its_state_gradient(scope: Scope, case: LinearCase) -> Values:
    return Values(has_state_gradient=case.initial_state and scope.claims("initial_state"))


def new_values_in_the_same_buffers(attempt: Attempt) -> Evidence:
    binding, case = attempt.bind(), attempt.case
    yield from attempt.observe(binding)
    fresh = attempt.another().inputs
    attempt.activity = "with new values in the same buffers"
    if not attempt.backend.prepares:  # else it may have read the lengths and slots once and for all
        attempt.activity = "with new values, lengths and slots in the same buffers"
        fresh = attempt.another(case.with_lengths(case.lens[::-1])).inputs
        if case.pool_size:
            fresh = fresh.with_tensors(
                state_indices=attempt.inputs.tensors["state_indices"].roll(1)
            )
    binding.inputs.grad_out.copy_(fresh.grad_out)
    for name, tensor in binding.inputs.tensors.items():
        tensor.copy_(fresh.tensors[name])
    yield from attempt.observe(binding, fresh)
    for name in fresh.drawn[1:]:  # a cache may be keyed by q alone
        attempt.activity = f"with new values in the buffer of {name} alone"
        fresh = fresh.with_tensors(**{name: fresh.tensors[name] / 2})
        binding.inputs.tensors[name].copy_(fresh.tensors[name])
        yield from attempt.observe(binding, fresh)


@dataclasses.dataclass(frozen=True)
class Strided:
    """Calls the kernel with each named tensor in a layout of its own."""

    named: tuple[tuple[str, layouts.Layout], ...]

    def __call__(self, attempt: Attempt) -> Evidence:
        if attempt.backend.contiguous:
            raise NotApplicable("it takes only contiguous tensors")
        given = {*attempt.inputs.tensors, "grad_out"}
        named = {name: layout for name, layout in self.named if name in given}
        if attempt.case.pool_size and named.get("initial_state") is layouts.shared:
            del named["initial_state"]  # a pool's slots are written, so they cannot share memory
        strided = layouts.relaid(attempt.inputs, named, attempt.backend.layout)
        attempt.activity = "with " + ", ".join(f"{n} {how.__name__}" for n, how in named.items())
        yield from attempt.observe(attempt.bind(strided), strided.clone())


def value_major(tensor: Tensor) -> Tensor:
    """Stores a state as [Dv, Dk], as servers do."""
    return layouts.plain(tensor.mT).mT


def training(variant: str, scope: Scope) -> Iterator[Trial]:
    for turn, case in enumerate(_usual_cases(variant, 72)):
        values = _with_its_state_gradient(scope, case)
        yield Trial(case, values, procedure=training_calls.in_every_grad_mode, turn=turn)
        if case.has_backward:
            yield Trial(case, procedure=training_calls.each_input_alone, turn=turn + 1)


def checkpoint(variant: str, scope: Scope) -> Iterator[Trial]:
    for turn, case in enumerate(_usual_cases(variant, 68)[:2]):
        yield Trial(case, procedure=training_calls.checkpointed, turn=turn)


def device(variant: str, scope: Scope) -> Iterator[Trial]:
    for turn, case in enumerate(_usual_cases(variant, 76)):
        yield Trial(case, procedure=off_the_default_device, turn=turn)


def strides(variant: str, scope: Scope) -> Iterator[Trial]:
    shared, sliced, transposed = layouts.shared, layouts.sliced, layouts.transposed
    ways: list[Mapping[str, layouts.Layout]] = [
        {"q": sliced, "k": transposed, "beta": sliced, "initial_state": value_major},
        {"v": sliced, "log_decay": transposed, "grad_out": layouts.one_number},
        {"k": shared, "log_decay": sliced, "initial_state": shared, "grad_out": sliced},
        {"beta": transposed, "initial_state": sliced, "grad_state": layouts.one_number},
        dict.fromkeys(("q", "k", "v", "log_decay", "beta", "grad_out"), layouts.spaced),
    ]
    dense = shape(variant, 70, batch=2, heads=(4, 2), initial_state=True)
    for case in (dense, _usual_cases(variant, 70)[2]):
        values = _with_its_state_gradient(scope, case)
        for turn, way in enumerate(ways):
            yield Trial(case, values, procedure=Strided(tuple(way.items())), turn=turn)


def state(variant: str, scope: Scope) -> Iterator[Trial]:
    for turn, case in enumerate(_usual_cases(variant, 74)):
        values = _with_its_state_gradient(scope, case)
        yield Trial(case, values, procedure=new_values_in_the_same_buffers, turn=turn)
        yield Trial(case, values, procedure=training_calls.forwards_then_backwards, turn=turn + 1)
        if case.has_backward:
            yield Trial(case, values, procedure=training_calls.backward_twice, turn=turn)


def race(variant: str, scope: Scope) -> Iterator[Trial]:
    _, prefill, decode = _usual_cases(variant, 80)
    cases = [(prefill, 10), (decode, 100)]
    if scope.claims("deterministic"):
        cases.append((dataclasses.replace(prefill, deterministic=True), 10))
    if scope.has_real_gpu:  # enough blocks to fill a large GPU several times
        cases.append((shape(variant, 1024, batch=4, heads=(32, 16), dims=(128, 128)), 50))
    for turn, (case, times) in enumerate(cases):
        repeated = runtime_calls.Repeated(10 * times if scope.is_full else times)
        yield Trial(case, procedure=repeated, turn=turn, poison=Poison.OFF, shrinks=False)


def stream(variant: str, scope: Scope) -> Iterator[Trial]:
    for case in _usual_cases(variant, 72)[::2]:
        trial = Trial(case, turn=0, poison=Poison.OFF, shrinks=False)
        yield dataclasses.replace(trial, procedure=runtime_calls.behind_a_slow_producer)
        yield dataclasses.replace(trial, procedure=runtime_calls.replayed, backward=False)


def compile(variant: str, scope: Scope) -> Iterator[Trial]:
    trial = Trial(shape(variant, 24, initial_state=True), procedure=runtime_calls.compiled, turn=0)
    yield dataclasses.replace(trial, poison=Poison.OFF, shrinks=False, is_traced=False)


def cases(case: LinearCase) -> Iterator[Trial]:
    """Judges a user's case exactly as `run` does, and then in the other regimes of values."""
    yield Trial(case, procedure=as_run_does, poison=Poison.ALLOCATOR)
    for values in (
        Values(decay="weak", keys="alike", beta="up to 2", has_state_gradient=True),
        Values(decay="strong", keys="uneven", beta="often 0 or 1"),
    ):
        yield Trial(case, values, procedure=as_handled)
