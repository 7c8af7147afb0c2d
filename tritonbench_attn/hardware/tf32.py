"""Reads and sets the precision of fp32 matmuls.

torch has an old switch for this and a new one for each library, and raises when they disagree. So
they are always saved and set together.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

State = tuple[str | None, str, str]
_CUDA: Any = torch.backends.cuda.matmul
_CPU: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]


def read_state() -> State:
    try:
        old = torch.get_float32_matmul_precision()
    except RuntimeError:  # only the new switches have been used
        old = None
    return old, _CUDA.fp32_precision, _CPU.fp32_precision


def write_state(state: State) -> None:
    torch.set_float32_matmul_precision(state[0] or "highest")
    _CUDA.fp32_precision, _CPU.fp32_precision = state[1:]


@contextlib.contextmanager
def true_fp32(device: torch.device) -> Iterator[None]:
    """Turns tf32 off. A yardstick that ran in it would hand that error to every kernel's budget."""
    before = read_state()
    write_state(("highest", "ieee", "ieee"))
    try:
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        write_state(before)
