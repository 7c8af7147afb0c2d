"""What a backend's exception means, and where in its code it was raised."""

import linecache
import re
import traceback
from types import FrameType

import torch

from tritonbench_attn.errors import NoCudaError, is_refusal, is_users, summarize
from tritonbench_attn.verify.attempt import NotApplicable

_OOM_PHRASES = ("out of memory", "can't allocate memory", "not enough memory", "alloc_failed")
_SAYS_CUDA = re.compile(
    r"(?i)(?<![\w/.-])(cuda|nvidia|gpus?)(?![\w/-])|is_cuda|libcuda|torch\.cuda"
)


def status_of(error: BaseException) -> str:
    """The status of a row whose backend raised this."""
    if isinstance(error, NotApplicable) or is_refusal(error):
        return "skipped"
    says_so = isinstance(error, RuntimeError) and any(p in str(error).lower() for p in _OOM_PHRASES)
    return "oom" if says_so or isinstance(error, MemoryError | torch.OutOfMemoryError) else "error"


def as_seen_on(device: torch.device, error: BaseException) -> BaseException:
    """To ask for CUDA on a CPU is no fault of a kernel's."""
    frames = _frames(error)
    if device.type != "cpu" or status_of(error) != "error" or not frames:
        return error
    if str(frames[-1][0].f_globals.get("__package__")).startswith("tritonbench_attn."):
        return error
    if isinstance(error, NotImplementedError):  # the dispatcher's lists CUDA whatever it lacks
        asks = "from the 'CPU' backend" in str(error)
    else:
        is_bare = isinstance(error, AssertionError) and not str(error)
        asks = bool(_SAYS_CUDA.search(_source(*frames[-1]) if is_bare else str(error)))
    return NoCudaError(summarize(error, limit=120)) if asks else error


def places(error: BaseException) -> list[str]:
    """The backend's line that raised. If that is in an installed library, the user's own too."""
    lines = [
        f"{frame.f_code.co_filename}:{line}: {_source(frame, line)}"
        for frame, line in reversed(_frames(error))
        if is_users(frame) and _source(frame, line)
    ]
    own = [line for line in lines if "site-packages" not in line]
    return list(dict.fromkeys([*lines[:1], *own[:1]]))


def _frames(error: BaseException | None) -> list[tuple[FrameType, int]]:
    """Outermost first. The interpreter keeps those inside a kernel in its error's cause."""
    frames, seen = list[tuple[FrameType, int]](), set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        frames += traceback.walk_tb(error.__traceback__)
        error = error.__cause__
    return frames


def _source(frame: FrameType, line: int) -> str:
    return linecache.getline(frame.f_code.co_filename, line or 0).strip()
