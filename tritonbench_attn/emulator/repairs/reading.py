"""Reads a tile from memory. numpy does that several times as fast as the interpreter."""

from types import SimpleNamespace

import numpy as np
from triton.runtime import interpreter

from tritonbench_attn.emulator.repairs.floats import Array
from tritonbench_attn.emulator.repairs.races import Allocation

_FEWEST_LANES = 512  # For fewer, the interpreter's own loop is as fast.


def read(addresses: Array, mask: Array, other: Array, allocation: Allocation | None) -> Array:
    """Returns what the addresses hold, or `other` where the mask is off.

    The lanes that are on must have been checked to lie inside `allocation`, if that is known.
    """
    size = other.itemsize
    if allocation and allocation.nbytes >= size and addresses.size >= _FEWEST_LANES:
        offsets = addresses.view(np.int64) - allocation.start
        is_aligned = np.bitwise_or.reduce(offsets, axis=None) % size == 0
        if is_aligned:
            elements = offsets >> (size.bit_length() - 1)
            return np.where(mask, _memory(allocation, other).take(elements, mode="clip"), other)
    loaded: Array = interpreter._interpreter.load(addresses, mask, other, other.dtype)
    return loaded


def _memory(allocation: Allocation, like: Array) -> Array:
    """Views an allocation as an array of `like`'s type."""
    interface = {
        "version": 3,
        "data": (allocation.start, True),
        "shape": (allocation.nbytes // like.itemsize,),
        "typestr": like.dtype.str,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
