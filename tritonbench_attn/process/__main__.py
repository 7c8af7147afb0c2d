"""The worker process: loads torch, then answers requests until it is killed."""

import bdb
import contextlib
import os
import resource
import subprocess
import sys
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tritonbench_attn.errors import (
    DebuggerWanted,
    GpuTakenError,
    MixedRevisionsError,
    RunError,
    UsageError,
    summarize,
)
from tritonbench_attn.process.protocol import Failure, Reply, Stream
from tritonbench_attn.process.startup import import_modules, open_session
from tritonbench_attn.process.watch import Watch

if TYPE_CHECKING:
    from tritonbench_attn.process.session import Session

_OUR_ERRORS = (MixedRevisionsError, UsageError, GpuTakenError, RunError)  # subclasses first
_HOW_TO_DEBUG = "stops for a debugger, and a worker has no terminal: use `check --debug`"


def main(connection: "Connection[Any, Any]", watch: Watch) -> None:
    try:
        config = connection.recv()
        import_modules(config)
        connection.recv()  # the parent's word that it may open its device
        _serve(connection, open_session(config, watch))
    except DebuggerWanted as stop:
        connection.send(Failure(UsageError(f"{stop} {_HOW_TO_DEBUG}")))
    except (UsageError, RunError) as error:
        # A subclass from the user's code could not be unpickled in the parent.
        kind = next(k for k in _OUR_ERRORS if isinstance(error, k))
        connection.send(Failure(kind(str(error))))
    except Exception as error:
        traceback.print_exc()
        connection.send(Failure(f"outside any backend: {summarize(error)}"))


def _serve(connection: "Connection[Any, Any]", session: "Session") -> None:
    def reply(value: object, *, is_last: bool = True) -> None:
        session.exit_if_forked()
        imported, touched = session.imports.new(), session.new_touches()
        connection.send(Reply(value, is_last, session.is_healthy, imported, touched))

    reply(None)
    while True:
        request = connection.recv()
        if isinstance(request, Stream):
            for value in request.answers(session):
                session.check_imports()
                reply(value, is_last=False)
            reply(None)
        else:
            value = request.answer(session)
            if not request.is_between_samples:
                session.check_imports()
            reply(value)


def _die_with_the_parent() -> "subprocess.Popen[bytes]":
    """Starts a shell that kills this process group when stdin closes with the parent.

    A thread could not: a kernel that hangs may be holding the GIL.
    """
    guard = subprocess.Popen(
        ["/bin/sh", "-c", "read _; kill -s KILL 0"],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    os.dup2(os.open(os.devnull, os.O_RDONLY), sys.stdin.fileno())
    return guard


def _refuse_breakpoint(*_: object, **__: object) -> None:
    raise bdb.BdbQuit  # as pdb would, once it had found that nobody is there


def _be_expendable() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a sweep's core dumps would fill the disk
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


if __name__ == "__main__":
    _guard = _die_with_the_parent()
    _be_expendable()
    if "PYTHONBREAKPOINT" not in os.environ:  # which may name a remote debugger, or none
        sys.breakpointhook = _refuse_breakpoint
    _connection, _watch = map(int, sys.argv[1:])
    del sys.argv[1:]  # a user's file may parse arguments when it is imported
    main(Connection(_connection), Watch(_watch))
