"""`check`: the accuracy gate."""

import argparse
import dataclasses
from typing import TYPE_CHECKING

from tritonbench_attn.cli.parser import Parser
from tritonbench_attn.config import CheckConfig
from tritonbench_attn.errors import Complaint, ExitCode, exit_code
from tritonbench_attn.family import FAMILIES
from tritonbench_attn.gate.catalog import probes_of
from tritonbench_attn.progress import log
from tritonbench_attn.results.complaints import check_complaints
from tritonbench_attn.results.writer import default_path

if TYPE_CHECKING:
    from tritonbench_attn.gate.check import Checked

_NOTE = """\
With no case given, the probes choose their own, in every dtype that a kernel claims, forward and
backward. Shape flags, --op, --model, --shapes, --inputs, --suite or --case gate those instead.
"""


def add_arguments(parser: Parser) -> None:
    gate = parser.group("gate")
    parser.add_options(CheckConfig)
    gate.add_argument(
        "--verbose", action="store_true", help="for a pass too, list each probe and each skip"
    )
    gate.add_argument("--format", choices=("table", "json"), help="json: one object, for scripts")
    parser.add_workload()
    lines = [_NOTE.rstrip()]
    for family in FAMILIES:
        lines.append(f"\nprobes of {family} attention:")
        lines += [f"  {each.name:17}{each.looks_for}" for each in probes_of(family).values()]
    parser.epilog = "\n".join(lines)


def config_from(args: argparse.Namespace) -> CheckConfig:
    config = CheckConfig.from_flags(args.flags, command_line=args.command_line)
    return dataclasses.replace(config, save=config.save or default_path("check"))


def main(args: argparse.Namespace) -> int:
    from tritonbench_attn.report.as_json import check_json
    from tritonbench_attn.revisions.check_against import check_in_workers

    config = config_from(args)
    finished: list[Checked] = []
    interruption: list[Complaint] = []
    try:
        for checked in check_in_workers(config):
            finished.append(checked)
            if args.format != "json":
                _print(checked, is_first=len(finished) == 1, verbose=args.verbose)
    except KeyboardInterrupt:
        interruption.append((ExitCode.COULD_NOT_RUN, "interrupted before the gate had finished"))

    rows = [row for each in finished for row in each.rows]
    coverage = [each.coverage for each in finished]
    complaints = list(check_complaints(rows, coverage, strict=config.strict)) if finished else []
    complaints += interruption
    if args.format == "json":
        print(check_json(finished, complaints, config.level, config.save), end="")
    for _, complaint in complaints:
        log(complaint)
    return exit_code(complaints)


def _print(checked: "Checked", *, is_first: bool, verbose: bool) -> None:
    from tritonbench_attn.report.gate_text import render_checked
    from tritonbench_attn.report.text import banner

    if is_first:
        print(*banner(checked.environment, timed=False), sep="\n")
    print(f"\n{render_checked(checked, verbose=verbose)}", flush=True)
