"""`completion`: a script with which a shell completes the commands and their flags."""

import argparse
from collections.abc import Collection
from typing import Any

from tritonbench_attn.cli.commands import COMMANDS, parser_of
from tritonbench_attn.cli.parser import Parser
from tritonbench_attn.config import LEVELS, PROGRAM, TIMERS
from tritonbench_attn.errors import ExitCode
from tritonbench_attn.gate.catalog import probe_names
from tritonbench_attn.launches.targets import TARGETS
from tritonbench_attn.problem import DTYPE_BYTES, Mode

EXAMPLES = f"""\
  source <({PROGRAM} completion bash)   # in ~/.bashrc
  {PROGRAM} completion zsh > ~/.zfunc/_{PROGRAM}
  {PROGRAM} completion fish > ~/.config/fish/completions/{PROGRAM}.fish
"""
_PATH_WORDS = ("FILE", "FOLDER", "DIR", "OUT", "BASE", "NEW")


def add_arguments(parser: Parser) -> None:
    parser.add_argument("shell", choices=("bash", "zsh", "fish", "tcsh"))


def main(args: argparse.Namespace) -> int:
    import shtab

    # Without a command, the flags are those of `run`.
    whole = argparse.ArgumentParser(
        PROGRAM, parents=[_described("run", shtab.FILE)], add_help=False
    )
    commands = whole.add_subparsers()
    for name, job in COMMANDS.items():
        commands.add_parser(name, parents=[_described(name, shtab.FILE)], add_help=False, help=job)
    print(shtab.complete(whole, args.shell))
    return ExitCode.OK


def _described(command: str, any_file: Any) -> Parser:
    """Returns a command's parser, with the values to offer for each flag."""
    values: dict[str, Collection[str]] = {
        "--arch": list(TARGETS),
        "--dtype": list(DTYPE_BYTES),
        "--level": LEVELS,
        "--mode": [mode.value for mode in Mode],
        "--probe": probe_names(),
        "--skip-probe": probe_names(),
        "--timer": TIMERS,
    }
    parser = parser_of(command)
    for action in parser.arguments:
        if action.option_strings and action.option_strings[0] in values:
            action.choices = values[action.option_strings[0]]
        elif str(action.metavar).startswith(_PATH_WORDS):
            vars(action)["complete"] = any_file  # where shtab looks for it
    return parser
