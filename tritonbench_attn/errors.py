"""Errors and warnings that reach the user as one message, and the exit codes."""

import contextlib
import difflib
import importlib
import sys
from collections.abc import Collection, Iterable, Iterator
from contextvars import ContextVar
from enum import IntEnum
from types import ModuleType
from typing import ClassVar

from tritonbench_attn.reasons import Stop

VIRTUAL_GPU_HINT = "add --arch sm_90 for a virtual GPU"
EXCLUSIVE_MODE = "EXCLUSIVE_PROCESS"  # as nvidia-smi names it
_place = ContextVar("place", default="")


class ExitCode(IntEnum):
    OK = 0
    VERDICT_FAILED = 1
    BAD_INPUT = 2
    COULD_NOT_RUN = 3
    INTERRUPTED = 130


class UsageError(ValueError):
    """Bad flags or a bad input file."""


class MixedRevisionsError(UsageError):
    """A kernel takes code or data from another revision than its own."""


class NoOldSelfError(UsageError):
    """The revision of --against has no such kernel, or none that can be loaded."""


class RunError(RuntimeError):
    """The harness cannot go on, through no fault of the input: a full disk, say."""


class GpuTakenError(RunError):
    """The GPU serves one process at a time, and another has it."""


class DebuggerWanted(BaseException):
    """A backend stopped for a debugger in a worker. It is no Exception, as it is no verdict."""


class CaptureError(RuntimeError):
    """A CUDA graph's capture failed, which leaves the process unfit for more work.

    torch stays on the capture's stream, and its allocator and generators may still be capturing.
    """


class DoesNotCompileError(Exception):
    """Triton's compiler rejects a kernel. `place` is the file and line that it names."""

    def __init__(self, message: str, place: tuple[str, int] | None = None) -> None:
        super().__init__(message)
        self.place = place


class NeedsGpuError(NotImplementedError):
    """A backend did something that only a real GPU can. That is neither a fault nor a limit."""

    stop: ClassVar[Stop]
    obstacle: ClassVar[str]

    def __init__(self, what: str) -> None:
        super().__init__(f"{self.obstacle}: {what} needs a real GPU")


class MachineCodeError(NeedsGpuError):
    stop = Stop.MACHINE_CODE
    obstacle = "the virtual GPU runs no machine code"


class InterpreterLimitError(NeedsGpuError):
    stop = Stop.INTERPRETER_LIMIT
    obstacle = "Triton's interpreter cannot run it"


class NoCudaError(NeedsGpuError):
    stop = Stop.ASKS_FOR_CUDA
    obstacle = "it asks for CUDA, and this is a CPU"

    def __init__(self, what: str) -> None:
        NotImplementedError.__init__(self, f"{self.obstacle}: {VIRTUAL_GPU_HINT} ({what})")


@contextlib.contextmanager
def at(place: str) -> Iterator[None]:
    """Says where a UsageError or a warning in the block comes from."""
    outer = _place.set(f"{_place.get()}{place}: ")
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{place}: {error}") from error
    finally:
        _place.reset(outer)


def warn(message: str) -> None:
    print(f"warning: {_place.get()}{message}", file=sys.stderr)


def unknown(kind: str, name: str, known: Iterable[str]) -> UsageError:
    """Makes the error for a name that is not among `known`, which suggests the nearest ones."""
    names = sorted(known)
    close = difflib.get_close_matches(name.lower(), names, n=2)
    hint = f" Did you mean {' or '.join(map(repr, close))}?" if close else ""
    return UsageError(f"unknown {kind} {name!r}.{hint} Known: {', '.join(names)}")


def require_known(kind: str, names: Iterable[str], known: Collection[str]) -> None:
    """Raises UsageError for the first name that is not among `known`."""
    for name in names:
        if name not in known:
            raise unknown(kind, str(name), known)


def summarize(error: BaseException, limit: int = 400) -> str:
    """Returns an exception as one line of limited length."""
    text = " ".join(str(error).split())
    if len(text) > limit:
        # Compilers put the cause last, most other code first.
        text = f"{text[: limit // 2]} ... {text[-limit // 2 :]}"
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def import_extra(module: str, extra: str) -> ModuleType:
    """Imports an optional dependency, or says how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(
            f"this needs {module}: run `pip install '.[{extra}]'` in the tritonbench-attn checkout"
        ) from error
