"""argparse, with errors that are UsageErrors, and room for a plugin operator's own flags."""

import argparse
import difflib
from collections.abc import Sequence
from typing import Any, NoReturn

from tritonbench_attn.config import PROGRAM
from tritonbench_attn.errors import UsageError, warn


class _Last(argparse.Action):
    """Of a flag that is given twice the last value counts, but not in silence."""

    def __call__(self, parser: Any, args: Any, value: Any, flag: str | None = None) -> None:
        if self.dest in args.given and getattr(args, self.dest) != value:
            warn_of_repeat(flag, getattr(args, self.dest), value)
        args.given[self.dest] = flag
        setattr(args, self.dest, value)


def warn_of_repeat(flag: str | None, dropped: object, kept: object) -> None:
    first, last = (
        ",".join(map(str, v)) if isinstance(v, list | tuple) else v for v in (dropped, kept)
    )
    warn(f"{flag} is given more than once: {first} is dropped, and {last} is used")


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str | None = None) -> None:
        super().__init__(
            prog=f"{PROGRAM} {command}",
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,  # an abbreviation would break when a later release adds a flag
        )
        self._command = command
        self.register("action", None, _Last)

    def error(self, message: str) -> NoReturn:
        raise UsageError(message)

    def parse(self, arguments: Sequence[str]) -> argparse.Namespace:
        args, unknown = self.parse_known_args(arguments, argparse.Namespace(given={}))
        if unknown and not (unknown[0].startswith("--") and _may_have_own_flags(args)):
            flag = unknown[0].partition("=")[0]
            close = difflib.get_close_matches(flag, self._option_string_actions, n=1)
            hint = f"Did you mean {close[0]}?" if close else f"See `{self.prog} --help`."
            self.error(f"unrecognized argument {flag!r}. {hint}")
        args.operator_flags = unknown  # only a worker can tell whether the operator takes them
        args.command_line = [PROGRAM, self._command, *arguments]  # for the results file
        return args


def _may_have_own_flags(args: argparse.Namespace) -> bool:
    from importlib.metadata import entry_points

    from tritonbench_attn.backends.plugins import ENTRY_POINT_GROUP

    if not getattr(args, "op", None):
        return False
    return bool(args.plugin or args.kernel) or len(entry_points(group=ENTRY_POINT_GROUP)) > 1
