"""Our commands for tritonbench's A/B test, whose two sides are two sets of flags."""

import argparse
import shlex
from collections.abc import Sequence

from tritonbench_attn.config import PROGRAM
from tritonbench_attn.errors import UsageError


def answer_to_sides(command_line: Sequence[str], side_a: str, side_b: str) -> str:
    _, common = _take(command_line, "--side-a", "--side-b")
    try:
        a, b = shlex.split(side_a), shlex.split(side_b)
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
