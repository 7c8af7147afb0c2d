"""The GPUs that can be compiled for, or made virtual. Importing this needs no torch or triton."""

import re
from dataclasses import dataclass
from typing import Any

from tritonbench_attn.errors import UsageError, unknown

KIB, MIB, GIB = 2**10, 2**20, 2**30
_TENSOR_MEMORY_COLUMNS = 512


@dataclass(frozen=True)
class Target:
    name: str
    example: str  # the product whose multiprocessor count and memory these are
    shared_bytes: int  # the most that one block may opt in to
    multiprocessors: int
    memory_bytes: int
    l2_bytes: int

    @property
    def is_nvidia(self) -> bool:
        return self.name.startswith("sm_")

    @property
    def capability(self) -> tuple[int, int]:
        """The compute capability, as torch reports it."""
        return divmod(int(self.name[3:]) if self.is_nvidia else int(self.name[3:-1]), 10)

    @property
    def warp_size(self) -> int:
        return 32 if self.is_nvidia else 64


# An NVIDIA block gets its multiprocessor's shared memory (see cuda_occupancy.h), less 1 KiB.
TARGETS = {
    target.name: target
    for target in (
        Target("sm_80", "A100", 163 * KIB, 108, 80 * GIB, 40 * MIB),
        Target("sm_86", "A10", 99 * KIB, 72, 24 * GIB, 6 * MIB),
        Target("sm_89", "L40S", 99 * KIB, 142, 48 * GIB, 96 * MIB),
        Target("sm_90", "H100 SXM", 227 * KIB, 132, 80 * GIB, 50 * MIB),
        Target("sm_100", "B200", 227 * KIB, 148, 180 * GIB, 126 * MIB),
        Target("sm_103", "B300", 227 * KIB, 148, 268 * GIB, 126 * MIB),
        Target("sm_120", "RTX 5090", 99 * KIB, 170, 32 * GIB, 96 * MIB),
        Target("gfx942", "MI300X", 64 * KIB, 304, 192 * GIB, 4 * MIB),
        Target("gfx950", "MI355X", 160 * KIB, 256, 288 * GIB, 4 * MIB),
    )
}


def excess(metadata: Any, target: Target) -> tuple[int, int, str] | None:
    """Returns what a kernel needs too much of: the amount, the GPU's limit, and its name."""
    needs = (
        (metadata.shared, target.shared_bytes, "shared memory"),
        (getattr(metadata, "tmem_size", None) or 0, _TENSOR_MEMORY_COLUMNS, "tensor memory"),
    )
    return next((need for need in needs if need[0] > need[1]), None)


def target_named(name: str) -> Target:
    """Finds a target by name. It also takes the spellings sm90 and sm_90a."""
    for target in TARGETS.values():
        if name.lower().replace("_", "").removesuffix("a") == target.name.replace("_", ""):
            return target
    raise unknown("architecture", name, TARGETS)


def virtual_architecture(name: str) -> str:
    """Returns the canonical name of a GPU that can be virtual."""
    target = target_named(name)
    if not target.is_nvidia:
        raise UsageError(f"only an NVIDIA GPU can be virtual, and {name} is not one")
    return target.name


def require_virtual_device(device: str | None) -> None:
    if device is not None and not re.fullmatch(r"cuda|(cuda:)?\d+", device):
        raise UsageError(f"--arch gives the devices cuda:0 and cuda:1, not {device}")
