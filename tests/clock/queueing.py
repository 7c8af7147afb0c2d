"""Puts the virtual GPU's operators and Triton launches on the simulated clock."""

import copy

import torch
from torch.utils._pytree import tree_leaves
from triton.tools.tensor_descriptor import TensorDescriptor

from tests.clock import simulation
from tests.clock.cuda import Work
from tritonbench_attn.emulator.repairs.launch import Launch
from tritonbench_attn.emulator.virtual_gpu import operators

# The host needs a value from these, so it waits for the stream.
_SYNCHRONISING = ("_local_scalar_dense", "equal", "nonzero", "masked_select")
_CYCLES_PER_MS = 1e6

_run_operator, _run_launch = operators._run, Launch._run


def install():
    operators._registrations.pop()._destroy()
    operators._run = _operator
    operators.install()
    Launch._run = _launch
    torch._C._cuda_sleep = lambda cycles: simulation.submit(Work("spin", cycles / _CYCLES_PER_MS))


def _operator(name, /, *args, **kwargs):
    base = name.removeprefix("aten::").partition(".")[0]
    if base in _SYNCHRONISING or (base == "copy_" and args[0].is_cuda != args[1].is_cuda):
        torch.cuda.current_stream().synchronize()
    result = _run_operator(name, *args, **kwargs)
    for tensor in _on_device((args, kwargs)):
        simulation.l2.touch(tensor, writes=False)
    for tensor in _on_device(result):
        simulation.l2.touch(tensor, writes=True)
    if torch.cuda.is_current_stream_capturing():
        simulation.submit(Work(name, simulation.OPERATOR_MS, _redoing(name, args, kwargs, result)))
    else:
        simulation.submit(Work(name, simulation.OPERATOR_MS))
    return result


def _redoing(name, args, kwargs, result):
    """Like a real graph, it holds the tensors' addresses, and does not keep them alive."""
    to_host = operators._Call().to_host
    args, outputs = to_host(args), tree_leaves(to_host(result))
    kwargs = {key: to_host(value) for key, value in kwargs.items()}

    def redo():
        values = tree_leaves(operators._cpu_kernel(name)(*args, **kwargs))
        for output, value in zip(outputs, values, strict=True):
            if output is not None:
                output.copy_(value)

    return redo


def _launch(launch, grid, given):
    _run_launch(launch, grid, given)
    given = {name: _frozen(value) for name, value in given.items()}
    work = Work(launch.fn.__name__, simulation.LAUNCH_MS, lambda: _run_launch(launch, grid, given))
    simulation.submit(work)


def _frozen(argument):
    """A graph keeps a descriptor as it was, though the next launch may give it another block."""
    return copy.copy(argument) if isinstance(argument, TensorDescriptor) else argument


def _on_device(values):
    return [each for each in tree_leaves(values) if torch.is_tensor(each) and each.is_cuda]
