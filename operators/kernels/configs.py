"""The configurations that each kernel may use. The first of a list is its default.

They were chosen by what the compiler shows: see README.md. Each table gives, for a kernel
and the largest head dim that a list serves, (queries, keys, warps, pipeline stages).
"""

from typing import NamedTuple

import triton

Table = dict[str, dict[int, list[tuple[int, int, int, int]]]]


class Tile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int

    @property
    def constants(self) -> dict[str, int]:
        return {"BLOCK_M": self.queries, "BLOCK_N": self.keys}

    def __str__(self) -> str:
        return f"{self.queries}x{self.keys} w{self.warps} s{self.stages}"


# The lists of `decode_split` keep to one number of queries, on which the number of splits depends.
_AMPERE: Table = {
    "flash_forward": {
        64: [(128, 64, 4, 3), (128, 64, 8, 3)],
        128: [(128, 64, 8, 3)],
        256: [(64, 64, 8, 2)],
    },
    "flash_backward_dq": {
        64: [(128, 64, 8, 3)],
        128: [(128, 32, 8, 3)],
        256: [(64, 32, 8, 2)],
    },
    "flash_backward_dkdv": {
        64: [(64, 128, 8, 2)],
        128: [(32, 64, 4, 2), (32, 128, 8, 3)],
        256: [(32, 64, 8, 2)],
    },
    "decode_split": {
        128: [(64, 64, 4, 3), (64, 128, 8, 2)],
        256: [(32, 64, 8, 2)],
        576: [(16, 32, 8, 2)],
    },
}
_HOPPER: Table = {
    "flash_forward": {
        64: [(128, 128, 8, 3), (64, 128, 4, 3), (128, 64, 8, 3)],
        128: [(128, 128, 8, 3), (128, 128, 8, 2), (64, 64, 4, 3)],
        256: [(128, 64, 8, 2)],
    },
    "flash_forward_tma": {
        64: [(128, 128, 8, 3), (64, 128, 4, 3)],
        128: [(128, 128, 8, 2), (128, 64, 8, 3)],
        256: [(128, 64, 8, 2)],
    },
    "flash_backward_dq": {
        64: [(128, 128, 8, 3), (128, 64, 8, 3)],
        128: [(128, 64, 8, 3), (64, 64, 4, 2)],
        256: [(128, 32, 8, 2)],
    },
    "flash_backward_dkdv": {
        64: [(64, 128, 8, 2), (64, 64, 4, 3)],
        128: [(32, 128, 8, 3), (32, 64, 4, 3)],
        256: [(64, 64, 8, 2)],
    },
}
_HOPPER_POINTERS: Table = _AMPERE | {
    "flash_forward": _AMPERE["flash_forward"] | {128: [(128, 128, 8, 2), (128, 64, 8, 3)]},
    "flash_backward_dq": _AMPERE["flash_backward_dq"] | {128: [(128, 64, 8, 3)]},
}
_BLACKWELL: Table = {
    "flash_forward": {
        128: [(128, 128, 8, 2), (128, 64, 8, 2)],
        256: [(128, 64, 8, 2)],
    },
    "flash_forward_tma": {
        128: [(128, 128, 8, 2), (128, 64, 8, 2)],
        256: [(128, 64, 8, 2)],
    },
    "flash_backward_dq": {128: [(128, 64, 8, 2)], 256: [(64, 32, 8, 2)]},
    "flash_backward_dkdv": {128: [(64, 128, 8, 2)], 256: [(32, 64, 8, 2)]},
}
_SMALL: Table = {
    "flash_forward": {
        64: [(128, 64, 8, 3), (128, 64, 4, 3)],
        128: [(128, 32, 8, 3), (128, 64, 8, 2)],
        256: [(64, 32, 4, 2)],
    },
    "flash_forward_tma": {64: [(128, 64, 8, 2)], 128: [(128, 32, 8, 2)], 256: [(64, 16, 4, 2)]},
    "flash_backward_dq": {64: [(128, 64, 8, 3)], 128: [(128, 32, 8, 2)], 256: [(32, 32, 8, 2)]},
    "flash_backward_dkdv": {64: [(64, 128, 8, 2)], 128: [(32, 64, 4, 2)], 256: [(32, 32, 8, 2)]},
    "decode_split": {128: [(64, 64, 4, 2)], 256: [(32, 32, 4, 2)], 576: [(16, 16, 4, 2)]},
}
_CDNA: Table = {
    "flash_forward": {128: [(128, 64, 4, 1), (128, 32, 4, 2)], 256: [(64, 32, 4, 1)]},
    "flash_backward_dq": {128: [(128, 32, 4, 1)], 256: [(64, 16, 4, 1)]},
    "flash_backward_dkdv": {128: [(32, 128, 4, 1)], 256: [(16, 64, 4, 1)]},
    "decode_split": {128: [(64, 64, 4, 1)], 256: [(32, 32, 4, 1)], 576: [(16, 16, 4, 1)]},
}
# True fp32 products use no tensor cores, and are there to check results, so any GPU gets these.
_FP32 = {128: [(32, 32, 4, 1)], 576: [(16, 16, 4, 1)]}
# A tile's product with V is held apart from the running sum, which takes registers.
_FP8 = {128: [(128, 64, 8, 2)], 256: [(64, 32, 8, 2)]}

TABLES = {
    "sm_80": _AMPERE,
    "sm_90": _HOPPER,
    "sm_100": _BLACKWELL,
    "small": _SMALL,  # 99 KiB of shared memory: sm_86, sm_89 and sm_120
    "gfx942": _CDNA,
}
# These GPUs prefer descriptors. Where those will not do, pointers need tiles that spare registers.
POINTER_TABLES = {"sm_90": _HOPPER_POINTERS, "sm_100": _AMPERE}
# Latent attention beyond 256 columns loads no tile of V, which leaves room for larger ones of K.
# Before triton 3.8 they spill.
_IS_RECENT = tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 8)
LATENT_TILES = dict.fromkeys(("sm_90", "sm_100") if _IS_RECENT else (), Tile(32, 64, 8, 2))


def family_of(backend: str, arch: int | str) -> str:
    """The table for one of Triton's targets. An unknown GPU gets its maker's smallest tiles."""
    if backend != "cuda":
        return "gfx942"
    known: dict[int | str, str] = {80: "sm_80", 90: "sm_90", 100: "sm_100", 103: "sm_100"}
    return known.get(arch, "small")


def candidates(
    kernel: str, family: str, head_dim: int, itemsize: int, *, descriptors: bool
) -> tuple[Tile, ...]:
    table = TABLES[family] if descriptors else POINTER_TABLES.get(family, TABLES[family])
    by_head_dim = {1: _FP8, 4: _FP32}.get(itemsize) or table[kernel]
    return tuple(Tile(*tile) for tile in by_head_dim[min(n for n in by_head_dim if n >= head_dim)])
