"""The commands. Each is a module of this folder, with `add_arguments`, `main` and `EXAMPLES`."""

import importlib
from types import ModuleType

from tritonbench_attn import __version__
from tritonbench_attn.cli.parser import Parser
from tritonbench_attn.config import PROGRAM

COMMANDS = {
    "run": "check, then time, kernels (the default command)",
    "check": "the accuracy gate: hundreds of trials, and no timing",
    "list": "operators, metrics, and backends with what they support",
    "compare": "the regression gate between two saved runs",
    "bisect": "the first commit at which a kernel is wrong, or slower",
    "report": "a page, a table or an export, from saved runs",
    "inspect": "compile Triton kernels for a named GPU, with or without one",
    "capture": "record a real model's attention calls",
    "completion": "a script with which your shell completes these flags",
}


def module_of(command: str) -> ModuleType:
    return importlib.import_module(f"tritonbench_attn.cli.{command}")


def parser_of(command: str) -> Parser:
    module = module_of(command)
    parser = Parser(command, f"{COMMANDS[command]}\n\nexamples:\n{module.EXAMPLES}")
    parser.add_argument("--version", action="version", version=f"{PROGRAM} {__version__}")
    module.add_arguments(parser)
    return parser
