"""What a backend's exception means, and where in its code it was raised."""

import dis
import linecache
import re
import traceback
from types import FrameType
from typing import NamedTuple

import torch

from tritonbench_attn.errors import DoesNotCompileError, NeedsGpuError, NoCudaError, summarize
from tritonbench_attn.reasons import Stop
from tritonbench_attn.user_code.frames import is_users, package_of
from tritonbench_attn.verify.attempt import CouldNotFail, NotApplicable

_OOM_PHRASES = ("out of memory", "can't allocate memory", "not enough memory", "alloc_failed")

_TRITON_WANTS_A_GPU = ("active drivers", "cannot be accessed from Triton")
_SAYS_CUDA = re.compile(
    r"(?i)(?<![\w/.-])(cuda|nvidia|gpus?)(?![\w/-])|is_cuda|libcuda|torch\.cuda"
)


class Place(NamedTuple):
    """A line of a backend's code."""

    where: str  # file:line
    code: str

    def __str__(self) -> str:
        return f"{self.where}: {self.code}"


def stop_of(error: BaseException) -> Stop:
    """Classifies what a backend raised. Libraries tell some cases apart only by their message."""
    if isinstance(error, NeedsGpuError):
        return error.stop
    if isinstance(error, NotApplicable):
        return Stop.COULD_NOT_FAIL if isinstance(error, CouldNotFail) else Stop.NOT_APPLICABLE
    if is_refusal(error):
        return Stop.REFUSED
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return Stop.OUT_OF_MEMORY
    message = str(error)
    if isinstance(error, RuntimeError) and any(text in message.lower() for text in _OOM_PHRASES):
        return Stop.OUT_OF_MEMORY
    if any(text in message for text in _TRITON_WANTS_A_GPU):
        return Stop.NOT_INTERPRETED
    return Stop.IMPORT_FAILED if isinstance(error, ImportError) else Stop.RAISED


def as_seen_on(device: torch.device, error: BaseException) -> BaseException:
    """Turns an error that only asks for CUDA on a CPU into NoCudaError, as it is no fault."""
    frames = frames_of(error)
    is_failure = stop_of(error) in (Stop.RAISED, Stop.IMPORT_FAILED)
    if device.type != "cpu" or not is_failure or not frames:
        return error
    if str(frames[-1][0].f_globals.get("__package__")).startswith("tritonbench_attn."):
        return error
    if isinstance(error, NotImplementedError):  # the dispatcher's lists CUDA whatever it lacks
        asks = "from the 'CPU' backend" in str(error)
    else:
        is_bare = isinstance(error, AssertionError) and not str(error)
        asks = bool(_SAYS_CUDA.search(_source(*frames[-1]) if is_bare else str(error)))
    return NoCudaError(summarize(error, limit=120)) if asks else error


def places(error: BaseException) -> list[Place]:
    """Returns the backend's line that raised, and the user's own if that one is in a library."""
    lines = [
        Place(f"{frame.f_code.co_filename}:{line}", _source(frame, line))
        for frame, line in reversed(frames_of(error))
        if is_users(frame) and _source(frame, line)
    ]
    if isinstance(error, DoesNotCompileError) and error.place:
        file, line = error.place
        lines.insert(0, Place(f"{file}:{line}", linecache.getline(file, line).strip()))
    own = [line for line in lines if "site-packages" not in line.where]
    return list(dict.fromkeys([*lines[:1], *own[:1]]))


def frames_of(error: BaseException | None) -> list[tuple[FrameType, int]]:
    """Lists the frames, outermost first. Those inside an interpreted kernel are in the cause."""
    frames: list[tuple[FrameType, int]] = []
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        frames += traceback.walk_tb(error.__traceback__)
        error = error.__cause__
    return frames


def _source(frame: FrameType, line: int) -> str:
    return linecache.getline(frame.f_code.co_filename, line or 0).strip()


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
    return package_of(last.tb_frame) not in ("torch", "triton") and instruction == "RAISE_VARARGS"
