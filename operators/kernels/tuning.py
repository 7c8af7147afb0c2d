"""Launching a kernel on its tensors' GPU, with the best of its few configurations."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from torch.cuda import is_current_stream_capturing
from triton.tools.tensor_descriptor import TensorDescriptor

from . import configs
from .configs import Tile
from .descriptors import can_describe, descriptor, set_blocks
from .problem import Problem
from .tiles import padded

# Below this many query-key pairs a launch takes microseconds, and tuning would only measure noise.
MIN_PAIRS_TO_TUNE = 1 << 22

# Each kernel's configuration at its latest launch, and the latest decode's number of splits.
chosen: dict[str, Tile | int] = {}


class Gpu(NamedTuple):
    family: str  # a key of the tables in configs.py
    multiprocessors: int
    has_tma: bool
    has_fp8: bool


def gpu_of(device: torch.device) -> Gpu:
    if triton.knobs.runtime.interpret and device.type != "cuda":
        return Gpu("sm_90", 8, has_tma=True, has_fp8=True)
    return _query(triton.runtime.driver.active, device)


@functools.cache
def _query(driver: Any, device: torch.device) -> Gpu:
    with made_current(device):
        target = driver.get_current_target()
        properties = driver.utils.get_device_properties(driver.get_current_device())
    has_tma = target.backend == "cuda" and target.arch >= 90
    has_fp8 = target.backend != "cuda" or target.arch >= 89
    family = configs.family_of(target.backend, target.arch)
    return Gpu(family, properties["multiprocessor_count"], has_tma, has_fp8)


def made_current(device: torch.device) -> torch.cuda.device:
    # Triton launches on the current device, wherever the tensors are. -1 changes nothing.
    return torch.cuda.device(device.index if device.type == "cuda" else -1)


def operands(problem: Problem, q: Tensor, k: Tensor, v: Tensor, *dout: Tensor) -> list[Any]:
    """Each tensor and its strides or, where that is faster and safe, its descriptor and None."""
    # A descriptor stops at the end of the tensor, not at the end of a sequence inside it.
    dense = all(lengths is None for lengths in problem.lengths[2:])
    family = gpu_of(problem.device).family
    faster = family in configs.POINTER_TABLES and problem.dtype.itemsize == 2
    if dense and faster and all(map(can_describe, (q, k, v, *dout))):
        return [item for tensor in (q, k, v, *dout) for item in (descriptor(tensor), None)]
    pairs = (problem.like_q(q), problem.like_k(k), problem.like_k(v), *map(problem.like_q, dout))
    return [item for pair in pairs for item in pair]


def head_dims(problem: Problem, q: Tensor | TensorDescriptor) -> dict[str, Any]:
    """D and DV. Descriptors pad a tile themselves, so head dims of one width share a kernel."""
    if isinstance(q, TensorDescriptor):
        return {"D": padded(problem.dim), "DV": padded(problem.value_dim)}
    return {"D": problem.dim, "DV": problem.value_dim}


def tiles_for(kernel: Any, problem: Problem, *, descriptors: bool) -> tuple[Tile, ...]:
    family, width = gpu_of(problem.device).family, max(problem.dim, problem.value_dim)
    itemsize = problem.dtype.itemsize
    return configs.candidates(kernel.__name__, family, width, itemsize, descriptors=descriptors)


def launch(
    kernel: Any,
    problem: Problem,
    grid: Callable[[dict[str, Any]], tuple[int, ...]],
    *args: Any,
    tiles: tuple[Tile, ...] = (),
    reset_to_zero: tuple[str, ...] = (),
    variant: object = None,
    **constants: Any,
) -> None:
    """`variant` is whatever else, besides the problem, calls for a tuning of its own."""
    tiles = tiles or tiles_for(kernel, problem, descriptors=isinstance(args[0], TensorDescriptor))
    tiles = tiles[:1] if problem.deterministic else tiles
    key = (_tuning_key(problem), variant) if _is_worth_tuning(problem) else None
    with made_current(problem.device):
        tuner = _tuner(kernel, tiles, reset_to_zero, key)
        if not tuner.cache and problem.device.type == "cuda" and is_current_stream_capturing():
            tuner = _tuner(kernel, tiles, reset_to_zero, None)  # Timing would end the capture.
        tuner[grid](*args, **constants)
    chosen[kernel.__name__] = tiles[tuner.configs.index(tuner.best_config)]


def _tuning_key(problem: Problem) -> object:
    """Problems with the same features, and sizes within a factor of two, share one tuning."""
    sizes = (problem.batch * problem.heads, *problem.lengths[:2])
    left, right = problem.band
    return (
        (problem.device, problem.dtype, problem.dim, problem.value_dim, problem.group),
        tuple(size.bit_length() for size in sizes),
        tuple(feature is None for feature in (left, *problem.rule, *problem.lengths)),
        right < problem.lengths.queries,  # whether it hides any key, as causal does
    )


def _is_worth_tuning(problem: Problem) -> bool:
    # A tile has at least 16 rows, however few queries there are.
    pairs = problem.batch * problem.heads * max(problem.lengths.queries, 16) * problem.lengths.keys
    return pairs >= MIN_PAIRS_TO_TUNE


@functools.cache
def _tuner(kernel: Any, tiles: tuple[Tile, ...], reset_to_zero: Any, problem: object) -> Any:
    """With no problem to tune for, all tiles tie and the first wins. A gate can still try each."""
    candidates = [
        triton.Config(tile.constants, tile.warps, tile.stages, pre_hook=set_blocks)
        for tile in tiles
    ]
    timer = None if problem else lambda *_, **__: [0.0]
    return triton.autotune(candidates, key=[], reset_to_zero=reset_to_zero, do_bench=timer)(kernel)
