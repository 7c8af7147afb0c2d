"""Talks to the process that compiles for this one, since no process can also interpret."""

import contextlib
import functools
import os
import pickle
import subprocess
import sys

from tritonbench_attn.emulator import compile_server
from tritonbench_attn.emulator.compile_server import Answer, Request


def ask(request: Request) -> Answer:
    """Sends a request and waits for its answer."""
    server = _server(os.getpid())
    if server is None:
        return Answer(unreadable="the compiling process did not start")
    assert server.stdin and server.stdout
    try:
        pickle.dump(request, server.stdin)
        server.stdin.flush()
        answer: Answer = pickle.load(server.stdout)
    except (EOFError, BrokenPipeError):
        _server.cache_clear()
        return Answer(error=f"the compiler died, with exit code {server.wait()}")
    except BaseException:  # After Ctrl-C, this answer would be taken for the next one.
        _server.cache_clear()
        server.kill()
        raise
    return answer


@functools.cache
def _server(owner: int) -> "subprocess.Popen[bytes] | None":
    """Starts the server of the process `owner`. A forked child may not share its parent's."""
    server = subprocess.Popen(
        [sys.executable, "-P", "-W", "ignore", "-m", compile_server.__name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)},
    )
    assert server.stdout
    with contextlib.suppress(EOFError, pickle.UnpicklingError):
        if pickle.load(server.stdout) == compile_server.READY:
            return server
    server.kill()
    server.wait()
    return None
