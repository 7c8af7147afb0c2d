"""Tells the frames of a user's code from those of torch, Triton and the harness."""

import sys
from types import FrameType

_LIBRARIES = ("torch", "triton", "tritonbench_attn")


def is_users(frame: FrameType) -> bool:
    """Whether it is a backend's code, or that of a kernel library which the backend calls."""
    return package_of(frame) not in _LIBRARIES and package_of(frame) not in sys.stdlib_module_names


def kernel_line() -> str:
    """Returns the file and line of the innermost user's code that is running."""
    frame = sys._getframe(1)
    while frame.f_back and not is_users(frame):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
