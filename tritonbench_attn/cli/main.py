"""The entry point: picks the command, and turns errors and signals into exit codes."""

import contextlib
import io
import itertools
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TextIO

from tritonbench_attn.cli.commands import COMMANDS, module_of, parser_of
from tritonbench_attn.config import PROGRAM
from tritonbench_attn.errors import ExitCode, RunError, UsageError, summarize, unknown
from tritonbench_attn.progress import log

RUN_CONFIG = "TRITONBENCH_RUN_CONFIG"
_PURPOSE = "Checks attention kernels against a float64 reference, then times them."
_EXAMPLES = f"""\
  {PROGRAM} check --kernel k.py:attention    # is it right?
  {PROGRAM} --kernel k.py:attention --bwd    # how fast is it?
  {PROGRAM} check --help                     # each command has its own
"""


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    has_own_streams = sys.stdout is sys.__stdout__ and sys.stderr is sys.__stderr__
    if has_own_streams and sys.stdout and sys.stderr:
        sys.stdout, sys.stderr = _reopened(sys.stdout), _reopened(sys.stderr)
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        code = dispatch(arguments)
        sys.stdout.flush()
        return code
    except (UsageError, RunError, OSError) as error:  # OSError: a full disk behind stdout, say
        log(f"{PROGRAM}: error: {error}")
        code = ExitCode.BAD_INPUT if isinstance(error, UsageError) else ExitCode.COULD_NOT_RUN
        return _stopped(arguments, code, str(error))
    except KeyboardInterrupt:
        log(f"{PROGRAM}: interrupted")
        return _stopped(arguments, ExitCode.INTERRUPTED, "interrupted")
    except Exception as error:  # a bug of ours: Python's own exit code, 1, would blame the kernel
        traceback.print_exc()
        return _stopped(arguments, ExitCode.COULD_NOT_RUN, summarize(error))
    finally:
        signal.signal(signal.SIGTERM, previous)


def _stopped(arguments: list[str], code: ExitCode, message: str) -> ExitCode:
    """Gives a script that asked for JSON its object, even if the flags could not be read."""
    command, rest = _command_of(arguments)
    asks_for_json = "--format=json" in rest or ("--format", "json") in itertools.pairwise(rest)
    if asks_for_json and command in ("check", "run", "compare"):
        from tritonbench_attn.report.as_json import error_json

        with contextlib.suppress(OSError):
            print(error_json(command, code, message), end="", flush=True)
    return code


def _command_of(arguments: list[str]) -> tuple[str, list[str]]:
    """Splits off the command, which is `run` if none is named."""
    if not arguments or arguments[0].startswith("-"):
        return "run", arguments
    return arguments[0], arguments[1:]


class _Output(io.FileIO):
    """A stream that ignores a reader's leaving early, as `head` does, so the exit code stands."""

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            return len(data)


def _reopened(stream: TextIO) -> TextIO:
    stream.flush()
    raw = _Output(stream.fileno(), "w", closefd=False)
    return io.TextIOWrapper(
        io.BufferedWriter(raw), "utf-8", "backslashreplace", line_buffering=True
    )


def dispatch(arguments: list[str]) -> int:
    command, rest = _command_of(arguments)
    is_implied = rest == arguments
    if command not in COMMANDS:
        raise unknown("command", command, COMMANDS)
    parser = parser_of(command)
    if is_implied:
        listing = "\n".join(f"  {name:12}{job}" for name, job in COMMANDS.items())
        parser.prog, parser.usage = PROGRAM, "%(prog)s [COMMAND] [options]"
        parser.description = f"{_PURPOSE}\n\ncommands:\n{listing}\n\nexamples:\n{_EXAMPLES}"
    args = parser.parse(rest)
    if command == "run" and (config := os.environ.get(RUN_CONFIG)):
        from tritonbench_attn.cli.run_many import run_all

        if args.format == "json":
            raise UsageError(f"--format json prints one object, so it cannot go with {RUN_CONFIG}")
        return run_all(Path(config), rest, parser.parse)
    code: int = module_of(command).main(args)
    return code
