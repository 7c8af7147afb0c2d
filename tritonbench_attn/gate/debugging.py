"""--debug: stops in pdb where a kernel raises."""

import bdb
import contextlib
import pdb
import traceback
from collections.abc import Iterator
from types import TracebackType

from tritonbench_attn.errors import summarize
from tritonbench_attn.progress import log
from tritonbench_attn.user_code.frames import is_users
from tritonbench_attn.verify.exceptions import frames_of, stop_of


@contextlib.contextmanager
def stopping_at_exceptions() -> Iterator[None]:
    """Opens pdb at an exception that would fail the trial. A kernel may still refuse a case."""
    try:
        yield
    except bdb.BdbQuit:
        raise
    except Exception as error:
        if stop_of(error).status == "error" and (users := _users_traceback(error)):
            log("".join([*traceback.format_tb(users), summarize(error)]))
            pdb.post_mortem(users)
        raise


def _users_traceback(error: BaseException) -> TracebackType | None:
    """Returns only the user's own frames, so that pdb opens in the kernel and not in Triton."""
    inner = None
    for frame, line in reversed(frames_of(error)):
        if is_users(frame):
            inner = TracebackType(inner, frame, frame.f_lasti, line)
    return inner
