"""Compiles the launches that an interpreting process sends: see repairs/launchable.py."""

import contextlib
import importlib
import operator
import os
import pickle
import sys
from dataclasses import dataclass
from typing import Any

import triton
from triton.compiler.errors import CompilationError, CompileTimeAssertionFailure
from triton.runtime.errors import PTXASError

from tritonbench_attn.emulator.compiling import compile_launches, excess
from tritonbench_attn.errors import summarize
from tritonbench_attn.launches.targets import TARGETS, Target


@dataclass(frozen=True)
class Answer:
    too_large: tuple[int, int, str] | None = None  # as OutOfResources takes it
    error: str | None = None
    does_not_assemble: bool = False
    fails_assertion: bool = False
    unreadable: str | None = None  # why the launch could not be rebuilt, which is no fault of its


def hollow_tensor(dtype: Any, address: int) -> Any:
    import torch

    if not isinstance(dtype, torch.dtype):  # of `triton.reinterpret`
        return triton.reinterpret(torch.empty(16), dtype)
    return torch.empty(16, dtype=dtype)[address // dtype.itemsize :]


def find(module: str, name: str) -> Any:
    return operator.attrgetter(name)(importlib.import_module(module))


def answer(request: bytes, target: Target) -> Answer:
    try:
        kernel, args, kwargs = pickle.loads(request)
    except Exception as error:
        return Answer(unreadable=summarize(error))
    try:
        with compile_launches(target):
            compiled = kernel.run(*args, grid=(1,), warmup=True, **kwargs)
    except Exception as error:
        causes: list[Any] = [error]
        while isinstance(causes[-1], CompilationError) and causes[-1].__cause__:
            causes.append(causes[-1].__cause__)
        if any(isinstance(cause, CompileTimeAssertionFailure) for cause in causes):
            return Answer(fails_assertion=True)
        return Answer(error=_described(causes), does_not_assemble=isinstance(error, PTXASError))
    return Answer(too_large=excess(compiled.metadata, target))


def _described(causes: list[Any]) -> str:
    """Gives the innermost cause, and the innermost line that the compiler names."""
    text = getattr(causes[-1], "error_message", None) or summarize(causes[-1])
    for error in reversed(causes):
        if isinstance(error, CompilationError) and error.src and hasattr(error.node, "lineno"):
            return f"{text}, at `{error.src.splitlines()[error.node.lineno - 1].strip()}`"
    return text


def serve(target: Target) -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a kernel may print as it is compiled
    with contextlib.suppress(EOFError):
        while True:
            pickle.dump(answer(pickle.load(sys.stdin.buffer), target), replies)
            replies.flush()


if __name__ == "__main__":
    # By its own name, so that the other side can find the class of its answers.
    importlib.import_module(__spec__.name).serve(TARGETS[sys.argv[1]])
