"""Compiles the launches that an interpreting process sends: see repairs/compile_client.py.

It does not import torch, which would take longer than most compiles.
"""

import contextlib
import functools
import importlib
import linecache
import os
import pickle
import signal
import sys
import traceback
from dataclasses import dataclass
from typing import Any

import triton
from triton.compiler import ASTSource, make_backend
from triton.compiler.errors import CompilationError, CompileTimeAssertionFailure
from triton.runtime.errors import PTXASError

from tritonbench_attn.emulator import front_end
from tritonbench_attn.emulator.stand_in import StandInDriver
from tritonbench_attn.errors import summarize
from tritonbench_attn.launches.targets import Target, excess

READY = "ready"


@dataclass(frozen=True)
class Request:
    kernel: bytes  # pickled
    launch: bytes  # pickled: the constants by name, Triton's specialisation, and the options
    target: Target
    is_full: bool  # whether to go on from the front end to machine code


@dataclass(frozen=True)
class Answer:
    error: str | None = None
    place: tuple[str, int] | None = None  # the user's file and line at which the error is
    fails_assertion: bool = False
    does_not_assemble: bool = False
    too_large: tuple[int, int, str] | None = None  # as OutOfResources takes it
    needs_allocator: bool = False  # it makes tensor descriptors, in memory that the host gives it
    unreadable: str | None = None  # why the launch could not be rebuilt, which is no fault of its


def answer(request: Request) -> Answer:
    try:
        kernel = _kernel(request.kernel)
        constants, specialization, options = pickle.loads(request.launch)
    except Exception as error:
        return Answer(unreadable=summarize(error))
    try:
        return _compile(kernel, constants, specialization, options, request)
    except Exception as error:
        _kernel.cache_clear()  # A kernel whose hash raised would not raise again.
        causes: list[Any] = [error]
        while isinstance(causes[-1], CompilationError) and causes[-1].__cause__:
            causes.append(causes[-1].__cause__)
        return Answer(
            error=_described(causes, kernel),
            place=_users_place(causes),
            fails_assertion=isinstance(causes[-1], CompileTimeAssertionFailure),
            does_not_assemble=isinstance(error, PTXASError),
        )


@functools.cache
def _kernel(pickled: bytes) -> Any:
    return pickle.loads(pickled)


def _compile(
    kernel: Any,
    constants: dict[str, Any],
    specialization: list[Any],
    given_options: dict[str, Any],
    request: Request,
) -> Answer:
    driver = StandInDriver(request.target)
    triton.runtime.driver.set_active(driver)  # A kernel may ask which GPU it is compiled for.
    gpu = driver.get_current_target()
    backend = make_backend(gpu)
    options, signature, constexprs, attributes = kernel._pack_args(
        backend, given_options, constants, specialization, given_options
    )
    source = ASTSource(kernel, signature, constexprs, attributes)
    source.hash()  # This refuses a kernel that names a plain Python function.
    if not request.is_full:
        front_end.require_accepted(source, backend, options)
        return Answer()
    metadata = triton.compile(source, target=gpu, options=vars(options)).metadata
    return Answer(
        too_large=excess(metadata, request.target),
        needs_allocator=getattr(metadata, "global_scratch_size", 0) > 0,
    )


def _described(causes: list[Any], kernel: Any) -> str:
    """Gives the innermost cause, after the innermost line of the user's that the compiler names."""
    text = getattr(causes[-1], "error_message", None) or summarize(causes[-1])
    if isinstance(causes[-1], CompileTimeAssertionFailure):
        text = f"static assertion failed. {causes[-1].error_message}".strip()
    if place := _users_place(causes):
        file, line = place
        return f"{file}:{line}: `{linecache.getline(file, line).strip()}`: {text}"
    return f"{kernel.fn.__code__.co_filename}:{kernel.fn.__code__.co_firstlineno}: {text}"


def _users_place(causes: list[Any]) -> tuple[str, int] | None:
    for file, line in filter(None, map(_place, reversed(causes))):
        if not file.startswith(os.path.dirname(triton.__file__) + os.sep):
            return file, line
    return None


def _place(error: Any) -> tuple[str, int] | None:
    """Returns an error's file and line. It holds only a line within a function's source."""
    if not isinstance(error, CompilationError) or not hasattr(error.node, "lineno"):
        return None
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        generator = frame.f_locals.get("self")
        if type(generator).__name__ == "CodeGenerator":
            return generator.file_name, generator.begin_line + error.node.lineno  # type: ignore[union-attr]
    return None


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # It ends when its input closes.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # A kernel may print as it is compiled.
    reply: object = READY
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            pickle.dump(reply, replies)
            replies.flush()
            reply = answer(pickle.load(sys.stdin.buffer))


if __name__ == "__main__":
    # By its own name, so that the other side can find the class of its answers.
    importlib.import_module(__spec__.name).serve()
