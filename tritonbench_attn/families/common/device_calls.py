"""A procedure that calls a kernel with its inputs on a device that is not the default."""

import dataclasses

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from tritonbench_attn.backends.binding import BaseBinding
from tritonbench_attn.families.common.second_device import SecondDevice
from tritonbench_attn.verify.attempt import BaseAttempt, Evidence, Observation
from tritonbench_attn.verify.finding import Finding


def off_the_default_device(attempt: BaseAttempt) -> Evidence:
    if attempt.device.type == "cpu":
        yield from _on_a_simulated_device(attempt)
        return
    module = torch.get_device_module(attempt.device)
    current = module.current_device()
    attempt.activity = f"with inputs on {attempt.device} and the CPU as the default device"
    yield from attempt.observe(attempt.bind())
    if (count := module.device_count()) > 1:
        other = torch.device(attempt.device.type, (current + 1) % count)
        attempt.activity = f"with inputs on {other} while device {current} is current"
        moved = dataclasses.replace(attempt, device=other)
        yield from moved.observe(moved.bind())


def _on_a_simulated_device(attempt: BaseAttempt) -> Evidence:
    attempt.activity = "with inputs on a simulated second device"
    inputs, second = attempt.copy(), SecondDevice(_global_tensors(attempt))
    try:
        with torch.compiler.set_stance("force_eager"), second:
            answer = _run(attempt, attempt.bind(inputs))
    except Exception:
        answer = {}
    for name, tensor in answer.items():
        if origin := second.origin(tensor):
            second.faults.append(f"{origin} on the default device, and it is returned as {name}")
    if second.faults:
        yield Finding("device", "fail", second.faults[0])
        return
    if not answer:  # the simulation itself may have upset it, so try the blunter test
        attempt.activity = "with meta as the default device"
        inputs = attempt.copy()
        with torch.device("meta"):
            answer = _run(attempt, attempt.bind(inputs))
    yield Observation(answer, attempt.inputs)


def _run(attempt: BaseAttempt, binding: BaseBinding) -> dict[str, Tensor]:
    """Runs the passes on gradient edges, as with tensors `autograd.grad` suspends the function
    mode.
    """
    returned = binding.forward()
    answer = binding.answer(returned)
    if not attempt.backward:
        return answer
    out = returned[0] if isinstance(returned, tuple | list) else returned
    if not out.requires_grad:
        binding.backward(returned)  # raises the error for a kernel without a backward
    edges = [get_gradient_edge(leaf) for leaf in binding.leaves.values()]
    gradients = torch.autograd.grad(
        [get_gradient_edge(out)], edges, [binding.grad_out], allow_unused=True
    )
    return binding.answer(returned, gradients)


def _global_tensors(attempt: BaseAttempt) -> list[tuple[str, Tensor]]:
    """Finds the tensors that the kernel's module holds under names in capitals."""
    function = attempt.backend.function
    names = getattr(getattr(function, "native", function), "__globals__", {})
    return [(n, value) for n, value in names.items() if isinstance(value, Tensor) and n.isupper()]
