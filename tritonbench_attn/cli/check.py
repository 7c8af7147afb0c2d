"""`check`: the accuracy gate."""

import argparse
import dataclasses
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from tritonbench_attn.cli.parser import Parser
from tritonbench_attn.config import PROGRAM, CheckConfig
from tritonbench_attn.defaults import config_with_defaults
from tritonbench_attn.family import FAMILIES
from tritonbench_attn.gate.catalog import probes_of
from tritonbench_attn.results.outcome import Complaint, Outcome, doubt, log_complaints
from tritonbench_attn.results.writer import default_path

if TYPE_CHECKING:
    from tritonbench_attn.gate.check import Checked

EXAMPLES = f"""\
  {PROGRAM} check --kernel k.py:attention
  {PROGRAM} check --kernel k.py:attention --level quick --fwd-no-grad
  {PROGRAM} check --kernel k.py:attention --arch sm_90 --against main

The probes choose their own cases, forward and backward. Flags that give cases,
such as --seq-len or --model, gate just those instead.
"""
_COMMON = (
    *("--kernel", "--only", "--device", "--arch", "--seed", "--save", "--probe", "--waivers"),
    *("--level", "--strict", "--against", "--dump", "--debug", "--verbose", "--format"),
    *("--dtype", "--fwd-no-grad", "--model"),
)


def add_arguments(parser: Parser) -> None:
    parser.add_options(CheckConfig)
    gate = parser.group("gate")
    gate.add_argument(
        "--verbose", action="store_true", help="for a pass too, list each probe and each skip"
    )
    gate.add_argument("--format", choices=("table", "json"), help="json: one object, for scripts")
    parser.add_workload()
    parser.show_only(*_COMMON)
    lines = []
    for family in FAMILIES:
        lines.append(f"\nprobes of {family} attention:")
        lines += [f"  {each.name:17}{each.looks_for}" for each in probes_of(family).values()]
    parser.epilog = "\n".join(lines)


def config_from(args: argparse.Namespace, ignoring: Collection[str] = ()) -> CheckConfig:
    config = config_with_defaults(
        CheckConfig, args.flags, ignoring=ignoring, command_line=args.command_line
    )
    return dataclasses.replace(config, save=config.save or default_path("check"))


def main(args: argparse.Namespace) -> int:
    return execute(args, config_from(args)).exit_code


def execute(args: argparse.Namespace, config: CheckConfig) -> Outcome:
    from tritonbench_attn.revisions.check_against import check_in_workers

    finished: list[Checked] = []
    interruption = []
    try:
        for checked in check_in_workers(config):
            finished.append(checked)
    except KeyboardInterrupt:
        interruption.append(doubt("interrupted before the gate had finished", "Run it again."))
    return _report(args, config, finished, interruption)


def _report(
    args: argparse.Namespace,
    config: CheckConfig,
    finished: Sequence["Checked"],
    interruption: Sequence[Complaint],
) -> Outcome:
    from tritonbench_attn.report.as_json import check_json
    from tritonbench_attn.report.gate_text import outcome_of, render_checked
    from tritonbench_attn.report.text import banner, opening

    outcome = outcome_of(finished, interruption)
    if args.format == "json":
        print(check_json(finished, outcome, config.level, config.save), end="")
    else:
        heading = banner(finished[0].environment, timed=False) if finished else []
        reports = [render_checked(each, verbose=args.verbose) for each in finished]
        print("\n".join([opening(outcome), *heading]), *reports, sep="\n\n", flush=True)
    log_complaints(outcome)
    return outcome
