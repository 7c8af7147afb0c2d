"""The sizes that the cases of every family have: their defaults, their rules and their ids."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from tritonbench_attn.errors import UsageError, unknown
from tritonbench_attn.problem import DTYPE_BYTES, MAX_SIZE, BaseCase, digest

SIZES = ("batch", "n_heads", "n_heads_kv", "seq_len", "seq_len_kv", "d_head", "d_head_v")
DEFAULT_SIZES = {"n_heads_kv": "n_heads", "seq_len_kv": "seq_len", "d_head_v": "d_head"}


def with_default_sizes(fields: Mapping[str, Any]) -> dict[str, Any]:
    filled = dict(fields)
    for name, like in DEFAULT_SIZES.items():
        if filled.get(name) is None and like in filled:
            filled[name] = filled[like]
    return filled


def require_valid_sizes(case: BaseCase, optional_sizes: Sequence[str]) -> None:
    used = [name for name in optional_sizes if getattr(case, name) is not None]
    for name in (*SIZES, *used):
        size = getattr(case, name)
        if type(size) is not int or not 0 < size <= MAX_SIZE:
            raise UsageError(f"{name} must be a whole number from 1 to 2^31 - 1, not {size!r}")
    if case.n_heads % case.n_heads_kv:
        raise UsageError(
            f"n_heads ({case.n_heads}) must be a multiple of n_heads_kv ({case.n_heads_kv})"
        )
    if case.dtype not in DTYPE_BYTES:
        raise unknown("dtype", str(case.dtype), DTYPE_BYTES)


def require_finite_scale(scale: float | None) -> None:
    if scale is not None and not math.isfinite(scale):
        raise UsageError(f"scale must be finite, not {scale}")


def shape_token(case: BaseCase) -> str:
    """Returns the part of a case's id that gives its sizes."""
    return (
        f"b{case.batch}-h{_pair(case.n_heads, case.n_heads_kv)}"
        f"-s{_pair(case.seq_len, case.seq_len_kv)}-d{_pair(case.d_head, case.d_head_v)}"
    )


def _pair(first: int, second: int) -> str:
    return str(first) if first == second else f"{first}x{second}"


def lengths_token(lens: tuple[int, ...]) -> str:
    if len(lens) <= 3:
        return "_".join(map(str, lens))
    return f"{min(lens)}to{max(lens)}.{digest(','.join(map(str, lens)).encode())}"


def real_token(value: float) -> str:
    return repr(float(value)).removesuffix(".0")


def head_tile_key(case: BaseCase) -> tuple[int, ...]:
    """Ranks cases by the shared memory that their head dims and dtype ask of a kernel."""
    width = (max(64, case.d_head, case.d_head_v) - 1).bit_length()
    is_aligned = case.d_head % 16 == 0  # aligned loads are pipelined
    return width, DTYPE_BYTES[case.dtype], is_aligned


def round_up(length: int, multiple: int) -> int:
    return (length + multiple - 1) // multiple * multiple
