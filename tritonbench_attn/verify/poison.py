"""Makes memory that a kernel allocates, and never writes, read as NaN."""

import contextlib
from collections.abc import Iterator
from enum import Enum, auto
from typing import Any

import torch

from tritonbench_attn.backends.inputs import BaseInputs
from tritonbench_attn.hardware.memory import mallopt
from tritonbench_attn.verify.attempt import deterministic

# PyTorch's device allocators serve requests of up to 1 MiB from one pool, and others from a second.
_SMALL = 1 << 20
_SMALL_BLOCKS = 4
# A call allocates its output and gradients, and perhaps a float32 accumulator for each.
_ALLOCATED_PER_INPUT_BYTE = 3
_M_PERTURB = -6
_ALL_BITS_SET = 0x100  # glibc fills with the complement of the low byte; 0 itself means off


class Poison(Enum):
    """How the memory that a kernel allocates is made to read as NaN.

    ALLOCATOR fills the allocator's free memory, unseen, but a call may reuse what it has freed.
    FILL has torch fill each new tensor, which is surer. That takes its deterministic mode, in
    which a GPU and torch.compile pick other kernels than they would in use.
    """

    OFF = auto()
    ALLOCATOR = auto()
    FILL_ON_CPU = auto()
    FILL = auto()


@contextlib.contextmanager
def poisoned(inputs: BaseInputs, poison: Poison) -> Iterator[None]:
    on_cpu = inputs.device.type == "cpu"
    if poison is not Poison.OFF and not on_cpu:
        given = sum(tensor.nbytes for tensor in (*inputs.tensors.values(), inputs.grad_out))
        _poison_allocator(inputs.device, max(2 * _SMALL, _ALLOCATED_PER_INPUT_BYTE * given))
    with contextlib.ExitStack() as stack:
        if poison is Poison.FILL or (poison is Poison.FILL_ON_CPU and on_cpu):
            level = torch.get_deterministic_debug_mode() or "warn"
            stack.enter_context(deterministic(level, fills=True))
        elif poison is Poison.ALLOCATOR and on_cpu:
            mallopt(_M_PERTURB, _ALL_BITS_SET)
            stack.callback(mallopt, _M_PERTURB, 0)
        yield


def _poison_allocator(device: torch.device, nbytes: int) -> None:
    """Has the caching allocator hold `nbytes` in one piece, then fills all that it has free.

    The gaps between live tensors count too: they fit best, so they are handed out first.
    """
    api = torch.get_device_module(device)
    if api.memory_reserved(device) - api.memory_allocated(device) > max(4 * nbytes, 64 * _SMALL):
        api.empty_cache()  # cheaper than filling it
    while not _allocate(device, [nbytes, *[_SMALL] * _SMALL_BLOCKS]) and nbytes > _SMALL:
        nbytes //= 2
    for block in _allocate(device, sorted(_free_sizes(api, device), reverse=True)):
        block.fill_(255)  # all bits set is NaN in every floating-point type


def _allocate(device: torch.device, sizes: list[int]) -> list[torch.Tensor]:
    try:
        return [torch.empty(size, dtype=torch.uint8, device=device) for size in sizes]
    except torch.OutOfMemoryError:
        return []


def _free_sizes(api: Any, device: torch.device) -> Iterator[int]:
    """Yields sizes which, allocated together, take every free block."""
    for segment in api.memory_snapshot():
        if segment["device"] != device.index:
            continue
        for size in (b["size"] for b in segment["blocks"] if b["state"] == "inactive"):
            if segment["segment_type"] == "small" and size > _SMALL:
                yield from (_SMALL, size - _SMALL)
            else:
                yield size
