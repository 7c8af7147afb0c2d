"""Errors and warnings that reach the user as one message, and the exit codes."""

import contextlib
import difflib
import dis
import importlib
import sys
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from enum import IntEnum
from types import FrameType, ModuleType

VIRTUAL_GPU_HINT = "add --arch sm_90 for a virtual GPU"
EXCLUSIVE_MODE = "EXCLUSIVE_PROCESS"  # as nvidia-smi names it
_LIBRARIES = ("torch", "triton", "tritonbench_attn")
_place = ContextVar("place", default="")


class ExitCode(IntEnum):
    OK = 0
    VERDICT_FAILED = 1
    BAD_INPUT = 2
    COULD_NOT_RUN = 3
    INTERRUPTED = 130


class UsageError(ValueError):
    """Bad flags or a bad input file."""


class RunError(RuntimeError):
    """The harness cannot go on, through no fault of the input: a full disk, say."""


class GpuTakenError(RunError):
    """The GPU serves one process at a time, and another has it."""


class CaptureError(RuntimeError):
    """A CUDA graph's capture failed, which leaves the process unfit for more work.

    torch stays on the capture's stream, and its allocator and generators may still be capturing.
    """


class NeedsGpuError(NotImplementedError):
    """A backend did something that only a real GPU can. That is neither a fault nor a limit."""

    REASON: str

    def __init__(self, what: str) -> None:
        super().__init__(f"{self.REASON}: {what} needs a real GPU")


class MachineCodeError(NeedsGpuError):
    REASON = "the virtual GPU runs no machine code"


class InterpreterLimitError(NeedsGpuError):
    REASON = "Triton's interpreter cannot run it"


class NoCudaError(NeedsGpuError):
    REASON = "it asks for CUDA, and this is a CPU"

    def __init__(self, what: str) -> None:
        NotImplementedError.__init__(self, f"{self.REASON}: {VIRTUAL_GPU_HINT} ({what})")


def is_refusal(error: BaseException) -> bool:
    """Whether a backend declined a case: its own code, not torch's, raised NotImplementedError."""
    if isinstance(error, NeedsGpuError):
        return True
    if not isinstance(error, NotImplementedError):
        return False
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if last is None:
        return False
    # An error from compiled code has no frame of its own, and so ends at a call.
    instruction = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]]
    return _package(last.tb_frame) not in ("torch", "triton") and instruction == "RAISE_VARARGS"


def is_users(frame: FrameType) -> bool:
    """Whether it is a backend's code, or that of a kernel library which the backend calls."""
    return _package(frame) not in _LIBRARIES and _package(frame) not in sys.stdlib_module_names


def kernel_line() -> str:
    """The file and line of the innermost user's code that is running."""
    frame = sys._getframe(1)
    while frame.f_back and not is_users(frame):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


@contextlib.contextmanager
def at(place: str) -> Iterator[None]:
    """Say where a UsageError or a warning in the block comes from."""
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
    """The error for a name that is not among `known`, with the nearest ones."""
    names = sorted(known)
    close = difflib.get_close_matches(name.lower(), names, n=2)
    hint = f" Did you mean {' or '.join(map(repr, close))}?" if close else ""
    return UsageError(f"unknown {kind} {name!r}.{hint} Known: {', '.join(names)}")


def summarize(error: BaseException, limit: int = 400) -> str:
    """An exception as one bounded line."""
    text = " ".join(str(error).split())
    if len(text) > limit:
        # Compilers put the cause last, most other code first.
        text = f"{text[: limit // 2]} ... {text[-limit // 2 :]}"
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(
            f"this needs {module}: run `pip install '.[{extra}]'` in the tritonbench-attn checkout"
        ) from error
