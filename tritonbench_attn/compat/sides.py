"""Our commands for tritonbench's A/B test, whose two sides are two sets of flags."""

import argparse
import shlex
from collections.abc import Sequence

from tritonbench_attn.config import PROGRAM
from tritonbench_attn.errors import UsageError

SIDES = ("--side-a", "--side-b")


def answer_to_sides(command_line: Sequence[str]) -> str:
    sides, common = _take(command_line, *SIDES)
    try:
        a, b = shlex.split(sides.side_a or ""), shlex.split(sides.side_b or "")
    except ValueError as error:
        raise UsageError(f"cannot read --side-a or --side-b: {error}") from error
    (first, rest_a), (second, rest_b) = _take(a, "--only"), _take(b, "--only")
    if first.only and second.only and rest_a == rest_b and "," not in first.only:
        only = ["--only", f"{first.only},{second.only}", "--baseline", first.only]
        commands = [[*common, *rest_a, *only]]  # which times them in the same rounds
    else:
        commands = [[*common, *a, "--save", "a.jsonl"], [*common, *b, "--save", "b.jsonl"]]
        commands.append([PROGRAM, "compare", "a.jsonl", "b.jsonl", "--allow-mismatch"])
    return "\n".join(
        [
            "tritonbench's --side-a and --side-b are not supported. Use",
            *(f"  {shlex.join(command)}" for command in commands),
            "For two revisions of one kernel, use `run --against REF`.",
        ]
    )


def _take(words: Sequence[str], *flags: str) -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for flag in flags:
        parser.add_argument(flag, nargs="?")
    return parser.parse_known_args(words)
