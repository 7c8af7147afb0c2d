"""`kernel_options` for the cases that flex_attention's defaults cannot compile or launch.

Inductor picks its tiles by GPU, dtype and head dim alone. Each stage of its pipeline then holds a
tile of the bias too, which can overflow shared memory. A tile must also fit in a block of the
BlockMask. Other cases keep the defaults.
"""

from typing import Any

import torch
from torch import Tensor

from .flex_mods import BLOCK
from .library import architecture

Options = dict[str, int | bool]
_BACKWARD_TILES = tuple(f"bwd_BLOCK_{side}" for side in ("M1", "N1", "M2", "N2"))
_NARROW_BACKWARD: Options = dict.fromkeys(_BACKWARD_TILES, 32)


def kernel_options(
    q: Tensor, v: Tensor, block_mask: Any, bias: str | None, *, autotunes: bool
) -> Options:
    """`bias` is "full" or "relative" if one is read for each pair of a query and a key."""
    if (arch := architecture(q.device)) is None:
        return {}
    options: Options = {}
    queries, group = q.shape[2], q.shape[1] // v.shape[1]
    block = BLOCK if block_mask is None else block_mask.BLOCK_SIZE[0]
    shares_mask = block_mask is None or group == 1 or block_mask.kv_indices.shape[1] == 1
    decodes = queries < BLOCK and group.bit_count() == 1 and shares_mask
    # Its decoding kernel puts all of a group's queries in one tile, which must fit in a block.
    if decodes and queries * group > block:
        options["FORCE_USE_FLEX_ATTENTION"], decodes = True, False
    is_half = q.dtype != torch.float32
    tiles: Options = {}
    if block < (64 if autotunes else BLOCK):  # the autotuner has tiles of 64 to choose from
        tiles = _small_tiles(block, max(q.shape[3], v.shape[3]), is_half, decodes)
    if autotunes or arch < 80:  # the autotuner drops what does not fit
        return options | tiles
    if not decodes and _forward_overflows(arch, q.shape[3], v.shape[3], is_half, bias):
        options["fwd_num_stages"] = 2
    return options | (_backward_options(arch, q.shape[3], bias) if is_half else {}) | tiles


def _small_tiles(block: int, dim: int, is_half: bool, decodes: bool) -> Options:
    """Gives tiles that fit in a block of 64 or less, and the four warps that suit such tiles."""
    rows = min(block, 64 if is_half else 32)
    keys = min(block, (64 if is_half else 32) // (1 if dim <= 128 else 2))
    options: Options = dict.fromkeys(_BACKWARD_TILES, keys if is_half else 16)
    options["bwd_num_warps"] = 4
    if not decodes:  # the decoding kernel fits its own tiles to the block
        options |= {"fwd_BLOCK_M": rows, "fwd_BLOCK_N": keys, "fwd_num_warps": 4}
    return options


def _has_99_kib(arch: int) -> bool:
    return arch in (86, 89) or arch >= 120


def _forward_overflows(arch: int, dim: int, dim_v: int, is_half: bool, bias: str | None) -> bool:
    if _has_99_kib(arch):
        return dim > 128 or (bias is not None and dim >= 64)
    is_padded = is_half and 128 < dim < 256  # to 256, but with the tiles of a narrow head
    if arch < 90:  # 163 KiB
        return is_padded or (bias == "relative" and dim == (256 if is_half else 128))
    if arch == 90 and is_padded:
        return bias is not None and dim_v > 128
    return is_half and bias == "relative" and dim == 64


def _backward_options(arch: int, dim: int, bias: str | None) -> Options:
    if _has_99_kib(arch) and dim > 128:
        return _NARROW_BACKWARD
    if arch == 86:
        overflows = bias is not None and dim == 128
    else:
        overflows = 90 <= arch < 110 and bias == "relative" and 64 < dim <= 128
    return {"bwd_num_stages": 2} if overflows else {}
