"""Small kernels with known answers, each wrong or fatal in an interpreter that lacks one repair.

They run before the first launch on a Triton version that the repairs were not tested with.
"""

import os
from collections.abc import Callable

import torch
import triton
import triton.language as tl

from tritonbench_attn.emulator import virtual_gpu
from tritonbench_attn.emulator.repairs.faults import OutOfBoundsError
from tritonbench_attn.emulator.repairs.launch import Launch
from tritonbench_attn.emulator.repairs.pointers import SWITCH
from tritonbench_attn.errors import DoesNotCompileError
from tritonbench_attn.launches.launch_log import LaunchLog, recording


@triton.jit
def _square(source, result, PRECISION: tl.constexpr):
    offsets = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tile = tl.load(source + offsets)
    tl.store(result + offsets, tl.dot(tile, tile, input_precision=PRECISION))


@triton.jit
def _copy(source, result, length):
    offsets = tl.arange(0, 256)
    tl.store(result + offsets, tl.load(source + offsets, mask=offsets < length))


@triton.jit
def _add_repeatedly(source, result, times):
    offsets = tl.arange(0, 256)
    values = tl.load(source + offsets)
    total = values
    for _ in range(times):
        total += values
    tl.store(result + offsets, total)


@triton.jit
def _count(total):
    tl.store(total, tl.load(total) + 1)


@triton.jit
def _leave_early(values):
    for _ in range(2):
        break


def _sample(dtype: torch.dtype = torch.float32) -> torch.Tensor:
    device = "cuda" if virtual_gpu.architecture() else "cpu"
    return torch.linspace(-3, 5, 256, dtype=torch.float32, device=device).to(dtype)


def _square_error(dtype: torch.dtype, precision: str) -> float:
    tile, result = _sample(dtype).view(16, 16), _sample().view(16, 16)
    _square[(1,)](tile, result, precision)
    exact = tile.double() @ tile.double()
    return float((result - exact).norm() / exact.norm())


def _copied(source: torch.Tensor, dtype: torch.dtype, length: int = 256) -> torch.Tensor:
    result = _sample(dtype)
    _copy[(1,)](source, result, length)
    return result.float()


def _casts_round(dtype: torch.dtype) -> bool:
    return torch.equal(_copied(_sample(), dtype), _sample(dtype).float())


def _bf16_adds_in_a_loop() -> bool:
    values, result = _sample(torch.bfloat16), _sample(torch.bfloat16)
    _add_repeatedly[(1,)](values, result, 2)
    return torch.equal(result, values + values + values)


def _undefined_lanes_are_nan() -> bool:
    with recording(LaunchLog(poisons=lambda line: True)):
        lane = _copied(_sample(torch.bfloat16), torch.float32, length=9)[9]
    return bool(lane == 0 if os.environ.get(SWITCH) == "zero" else lane.isnan())


def _overrun_is_caught() -> bool:
    try:
        _copied(_sample()[:255].clone(), torch.float32)
    except OutOfBoundsError:
        return True
    return False


def _race_is_caught() -> bool:
    with recording(LaunchLog()) as log:
        _count[(2,)](_sample())
    return log.race is not None


def _compiler_is_asked() -> bool:
    try:
        _leave_early[(1,)](_sample())
    except DoesNotCompileError:
        return True
    return False


CHECKS: dict[str, Callable[[], bool]] = {
    "bf16 dot": lambda: _square_error(torch.bfloat16, "ieee") < 1e-6,
    "fp32 dot": lambda: _square_error(torch.float32, "ieee") < 1e-6,
    "tf32 dot": lambda: 1e-5 < _square_error(torch.float32, "tf32") < 1e-2,
    "cast to bf16": lambda: _casts_round(torch.bfloat16),
    "cast to fp8": lambda: _casts_round(torch.float8_e4m3fn),
    "bf16 arithmetic in a loop": _bf16_adds_in_a_loop,
    "undefined load": _undefined_lanes_are_nan,
    "bounds check": _overrun_is_caught,
    "race check": _race_is_caught,
    "compile check": _compiler_is_asked,
}


def failed_checks() -> list[str]:
    """Runs the checks, and names those that fail. Their launches count for no caller."""
    failed, launches = [], Launch.count
    for name, check in CHECKS.items():
        try:
            with recording(LaunchLog()):  # not that of the caller's launch
                if not check():
                    failed.append(name)
        except Exception as error:
            failed.append(f"{name}: {error}")
    Launch.count = launches
    return failed
