"""Procedures that call a kernel as a training loop does."""

import torch
from torch import Tensor

from tritonbench_attn.backends.binding import BaseBinding
from tritonbench_attn.verify.attempt import (
    BaseAttempt,
    Evidence,
    NotApplicable,
    Observation,
    changed_inputs,
)
from tritonbench_attn.verify.finding import Finding

_WITHOUT_GRAD = {"torch.no_grad": torch.no_grad, "torch.inference_mode": torch.inference_mode}


def in_every_grad_mode(attempt: BaseAttempt) -> Evidence:
    attempt.activity = "with no input requiring grad"
    yield from attempt.observe(attempt.bind(differentiate=()))
    if attempt.learnable:
        attempt.activity = "with gradients, though it works without"
        yield from attempt.observe(attempt.bind())
    for name, mode in _WITHOUT_GRAD.items():
        attempt.activity = f"under {name}"
        inputs = attempt.copy()
        with mode():
            answer = attempt.bind(inputs, differentiate=()).run(backward=False)
        yield Observation(answer, attempt.inputs)


def each_input_alone(attempt: BaseAttempt) -> Evidence:
    if not attempt.backward:
        raise NotApplicable("it needs a backward")
    for name in attempt.inputs.learnable:
        attempt.activity = f"with only {name} requiring grad"
        yield from attempt.observe(attempt.bind(differentiate=[name]))


def forwards_then_backwards(attempt: BaseAttempt) -> Evidence:
    """Makes three forward passes and only then their backward ones, as a model does."""
    attempts = [attempt, attempt.another(), attempt]
    then = "their backward passes" if attempt.backward else "any answer is read"
    attempt.activity = f"with three forward passes before {then}"
    bindings = [each.bind() for each in attempts]
    returned = [binding.forward() for binding in bindings]
    answers = []
    for binding, result in zip(bindings, returned, strict=True):
        binding.answer(result)
        answers.append(binding.answer(result, binding.backward(result) if attempt.backward else ()))
    for each, answer in zip(attempts, answers, strict=True):
        yield Observation(answer, each.inputs)


def backward_twice(attempt: BaseAttempt) -> Evidence:
    if not attempt.backward:
        raise NotApplicable("it needs a backward")
    binding = attempt.bind()
    returned = binding.forward()
    for activity in ("in the first of two backward passes", "in a second backward pass"):
        attempt.activity = activity
        try:
            gradients = binding.backward(returned, retain=True)
        except RuntimeError as error:
            if "donated buffer" in str(error):
                raise NotApplicable("torch.compile's donated buffers forbid two") from error
            raise
        yield Observation(binding.answer(returned, gradients), attempt.inputs)


def checkpointed(attempt: BaseAttempt) -> Evidence:
    if not attempt.backward:
        yield from attempt.observe(attempt.bind())
        return
    for reentrant in (False, True):
        attempt.activity = f"inside checkpoint(use_reentrant={reentrant})"
        binding = attempt.bind()
        versions = _versions(binding)
        answer = _two_layers(binding, reentrant)
        yield from changed_inputs(binding, attempt.inputs)
        yield Observation(answer, attempt.inputs)
        for name, version in _versions(binding).items():
            if version != versions[name]:  # even if undone, it spoils what other layers saved
                yield Finding(name, "fail", f"the kernel wrote to its input {name} in place")


def _two_layers(binding: BaseBinding, reentrant: bool) -> dict[str, Tensor]:
    from torch.utils.checkpoint import checkpoint

    def block(*qkv: Tensor) -> tuple[Tensor, ...]:
        first = binding.call(*qkv)
        binding.call(*qkv)
        results = tuple(first) if isinstance(first, tuple | list) else (first,)
        if torch.is_grad_enabled() and not results[0].requires_grad:
            binding.backward(results)  # raises the error for a kernel without a backward
        return results

    results = checkpoint(block, *binding.qkv, use_reentrant=reentrant)
    binding.answer(results)
    results[0].backward(binding.grad_out)  # the reentrant variant does not work with autograd.grad
    return binding.answer(results, [leaf.grad for leaf in binding.leaves.values()])


def _versions(binding: BaseBinding) -> dict[str, int]:
    given = binding.tensors | binding.keywords | {"grad_out": binding.grad_out}
    return {name: tensor._version for name, tensor in given.items() if isinstance(tensor, Tensor)}
