"""Launches are taken and refused as Triton's launcher and CUDA take and refuse them."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.errors import OutOfResources

from tritonbench_attn.errors import DoesNotCompileError, InterpreterLimitError
from tritonbench_attn.launches.launch_log import LaunchLog, recording

pytestmark = pytest.mark.skipif(not triton.knobs.runtime.interpret, reason="a GPU is in use")


@triton.jit
def add(total, n, GAIN: tl.constexpr):
    tl.atomic_add(total, n * GAIN)


@triton.jit
def nothing():
    pass


@pytest.mark.parametrize(
    ("grid", "programs"),
    [
        ([2, 3], 6),
        ((0,), 0),
        ((0, 70000), 0),
        ((-1,), 0),
        ((2, 1, 1, 5), 2),
        ((np.int64(2), torch.tensor(2)), 4),
        (lambda meta: (meta["GAIN"] + meta["n"],), 3),
    ],
)
def test_grids_that_triton_takes(grid, programs):
    total = torch.zeros(1)
    add[grid](total, 2, 1)
    assert total.item() == 2 * programs


@pytest.mark.parametrize("grid", [(65536,), (1, 65535), (1, 1, 65535)])
def test_the_longest_axes_that_cuda_takes(grid):
    assert nothing[grid]().name == "nothing"


@pytest.mark.parametrize("grid", [(2**31,), (1, 65536), (1, 1, 65536), (-1, -1)])
def test_grids_that_cuda_refuses(grid):
    with pytest.raises(RuntimeError, match="CUDA refuses the grid"):
        nothing[grid]()


@pytest.mark.parametrize("grid", [(2.0,), 2, (), (None,), lambda meta: 2])
def test_grids_that_are_not_integers(grid):
    with pytest.raises(TypeError, match="a grid is one to three integers"):
        nothing[grid]()


@pytest.mark.parametrize("args", [(2,), (2, 1, 1), ([2], 1), (2**64, 1)])
def test_arguments_that_the_launcher_refuses(args):
    with pytest.raises((TypeError, OverflowError)):
        add[(1,)](torch.zeros(1), *args)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "kind", "text"),
    [
        ({"num_warps": 64}, OutOfResources, "threads"),
        ({"num_warps": 32, "waves_per_eu": 1}, OutOfResources, "threads"),
        ({"num_warps": 3}, Exception, "num_warps must be a power of 2"),
        ({"BLOCK": 64}, Exception, "BLOCK was specified but unrecognised"),
    ],
)
def test_options_that_the_launcher_refuses(options, kind, text):
    with recording(LaunchLog()):
        nothing[(1,)](num_warps=32)
        with pytest.raises(kind, match=text):
            nothing[(1,)](**options)


def test_a_launch_and_a_warmup_return_a_kernel_that_keeps_its_constants():
    total = torch.zeros(1)
    warmed = add.warmup(torch.float32, 2, GAIN=10, grid=(1,))
    warmed[(2, 1, 1)](total, 3, 999)
    assert total.item() == 60
    add[(1,)](total, 1, 100)[(1, 1, 1)](total, 7, 100, stream=0)  # The 1 became a constant.
    assert total.item() == 260


def test_autotuners_and_heuristics_warm_up():
    total = torch.zeros(1)
    tuned = triton.autotune([triton.Config({"GAIN": gain}) for gain in (2, 3)], key=[])(add)
    guessed = triton.heuristics({"GAIN": lambda given: given["n"]})(add)
    for compiled in [*tuned.warmup(total, 5, grid=(1,)), guessed.warmup(total, 5, grid=(1,))]:
        compiled[(1, 1, 1)](total, 5, None)
    assert total.item() == 5 * (2 + 3 + 5)


def test_a_compiled_kernel_needs_all_its_arguments_and_three_sizes():
    compiled = add.warmup(torch.float32, 2, 1, grid=(1,))
    with pytest.raises(TypeError, match="all of its 3 arguments"):
        compiled[(1, 1, 1)](torch.zeros(1), 2)
    with pytest.raises(IndexError, match="three sizes"):
        compiled[(1,)](torch.zeros(1), 2, 1)


def test_a_compiled_kernel_reads_memory_as_the_type_that_it_was_compiled_for():
    total = torch.zeros(1)
    add.warmup(torch.int32, 2, 1, grid=(1,))[(1, 1, 1)](total, 2, 1)
    assert total.view(torch.int32).item() == 2


def test_a_broken_promise_of_alignment_needs_a_gpu():
    with pytest.raises(InterpreterLimitError, match="`n` that is a multiple of 16"):
        add.warmup(torch.float32, 16, 1, grid=(1,))[(1, 1, 1)](torch.zeros(1), 17, 1)


@pytest.mark.slow
def test_warmup_compiles():
    with recording(LaunchLog()), pytest.raises(DoesNotCompileError):
        add.warmup(torch.float32, 2, "text", grid=(1,))


@pytest.mark.parametrize("name", ["n_regs", "asm", "metadata"])
def test_machine_code_needs_a_gpu(name):
    compiled = nothing.warmup(grid=(1,))
    with recording(LaunchLog()) as log, pytest.raises(InterpreterLimitError, match=f"`{name}`"):
        getattr(compiled, name)
    assert log.needs_gpu
