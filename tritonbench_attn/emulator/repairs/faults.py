"""The faults that the interpreter finds on purpose in a kernel that compiles."""

import functools
from typing import Any

from triton.runtime.interpreter import InterpreterBuilder, TensorDescHandle


class KernelFaultError(Exception):
    """A kernel did what a GPU would stop it for, or leaves undefined."""


class OutOfBoundsError(KernelFaultError, IndexError):
    """A kernel touched memory outside the allocation that its pointer came from."""


def _report(owner: type, method: str, kind: type[Exception], fault: str) -> None:
    """Has a method of the interpreter raise KernelFaultError in place of `kind`."""
    original = getattr(owner, method)

    @functools.wraps(original)
    def reporting(*args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        except kind as error:
            raise KernelFaultError(f"{fault}: {error}") from None

    setattr(owner, method, reporting)


def install() -> None:
    _report(InterpreterBuilder, "create_assert", AssertionError, "an assertion failed")
    _report(InterpreterBuilder, "create_assume", AssertionError, "`tl.assume` is false")
    _report(InterpreterBuilder, "create_gather", IndexError, "`tl.gather` is out of bounds")
    for method in ("validate", "materialize_pointers"):
        _report(TensorDescHandle, method, AssertionError, "a tensor descriptor is misused")
