"""`check`: the accuracy gate."""

import argparse
import dataclasses

from tritonbench_attn.cli.parser import Parser
from tritonbench_attn.config import CheckConfig
from tritonbench_attn.errors import exit_code
from tritonbench_attn.gate.catalog import all_probes
from tritonbench_attn.progress import log
from tritonbench_attn.results.complaints import check_complaints
from tritonbench_attn.results.writer import default_path

_NOTE = """\
With no case given, the probes choose their own, in every dtype that a kernel claims, forward and
backward. Shape flags, --op, --model, --shapes, --inputs, --suite or --case gate those instead.

probes:
"""


def add_arguments(parser: Parser) -> None:
    gate = parser.group("gate")
    parser.add_options(CheckConfig)
    gate.add_argument(
        "--verbose", action="store_true", help="for a pass too, list each probe and each skip"
    )
    parser.add_workload()
    parser.epilog = _NOTE + "\n".join(f"  {p.name:17}{p.looks_for}" for p in all_probes().values())


def config_from(args: argparse.Namespace) -> CheckConfig:
    config = CheckConfig.from_flags(args.flags, command_line=args.command_line)
    return dataclasses.replace(config, save=config.save or default_path("check"))


def main(args: argparse.Namespace) -> int:
    from tritonbench_attn.gate.check import check
    from tritonbench_attn.report.gate_text import render_gate
    from tritonbench_attn.report.text import banner

    config, rows, coverage = config_from(args), [], []
    for index, checked in enumerate(check(config)):
        if index == 0:
            print(*banner(checked.environment, timed=False), sep="\n")
        report = render_gate(
            checked.rows, checked.plan, checked.coverage, checked.causes, verbose=args.verbose
        )
        print(f"\n{report}", flush=True)
        rows += checked.rows
        coverage.append(checked.coverage)
    complaints = list(check_complaints(rows, coverage, strict=config.strict))
    for _, complaint in complaints:
        log(complaint)
    return exit_code(complaints)
