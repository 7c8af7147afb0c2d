"""What `inspect` asks of its worker and gets back, as plain data."""

import operator
from dataclasses import dataclass, field
from typing import NotRequired, TypedDict

from tritonbench_attn.launches.targets import Target


class Loop(TypedDict):
    instructions: int
    scores: int | None
    instructions_per_score: float | None
    spill_instructions: int


_Pass = TypedDict("_Pass", {"pass": str})  # a keyword, so no class can declare it


class Figures(_Pass):
    """One object of `inspect --json`."""

    kernel: str
    arch: str
    hash: str
    config: dict[str, int | float | str | None]
    first_config: bool
    warps: int
    stages: int
    grid: list[int]
    registers: int
    spill_bytes: int
    shared_bytes: int
    shared_limit_bytes: int
    cannot_launch: str | None
    instructions: int
    tensor_core: str | None
    tensor_core_instructions: int
    wgmma_serialised: bool
    tma_instructions: int
    async_copy_instructions: int
    instructions_per_score: float | None
    loops: list[Loop]
    backend: str
    case_id: str
    files: NotRequired[list[str]]  # with --dump
    before: NotRequired["Figures | None"]  # with --against: the same kernel at that revision


@dataclass(frozen=True)
class Compilation:
    backend: str
    target: Target
    all_configs: bool
    with_listings: bool
    is_shared_out: bool = False  # other processes compile some of its launches


@dataclass
class Inspection:
    kernels: list[Figures] = field(default_factory=list)
    listings: list[dict[str, str]] = field(default_factory=list)  # in the same order
    failure: str | None = None  # why the backend stopped, perhaps after some launches


def with_before(new: list[Figures], old: list[Figures]) -> list[Figures]:
    """Pairs each new kernel with an old one. If its tiles or name changed, it gets a leftover."""
    left = list(old)
    before: dict[int, Figures] = {}  # by the index of the new kernel
    same_kernel = ("pass", "kernel")
    for keys in ((*same_kernel, "config", "warps", "stages"), same_kernel, ("pass",)):
        key = operator.itemgetter(*keys)
        for index, kernel in enumerate(new):
            alike = [each for each in left if key(each) == key(kernel)]
            if alike and index not in before:
                before[index] = alike[0]
                left.remove(alike[0])
    return [{**kernel, "before": before.get(index)} for index, kernel in enumerate(new)]
