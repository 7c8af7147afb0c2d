"""A module whose names a kernel reaches as attributes."""

import triton

GAIN = 4


@triton.jit
def plus_one(x):
    return x + 1
