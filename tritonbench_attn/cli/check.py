"""`check`: the accuracy gate."""

import argparse

from tritonbench_attn.cli import workload_flags
from tritonbench_attn.cli.common import add_backend_arguments, backend_fields, names, positive
from tritonbench_attn.config import CheckConfig
from tritonbench_attn.gate.catalog import LEVELS, PROBES
from tritonbench_attn.progress import log
from tritonbench_attn.results.complaints import check_complaints, exit_code
from tritonbench_attn.results.writer import default_path

_NOTE = """\
With no case given, the probes choose their own, in every dtype that a kernel claims, forward and
backward. Shape flags, --op, --model, --shapes, --inputs, --suite or --case gate those instead.

probes:
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("gate").add_argument
    add("--probe", type=names, action="extend", default=[], metavar="A,B", help="just these probes")
    add("--skip-probe", type=names, action="extend", default=[], metavar="A,B", help="not these")
    add("--waivers", metavar="FILE", help="known failures, with reasons, that do not fail the gate")
    add("--trial", type=positive(int), metavar="N", help="just this trial of one --probe")
    add("--level", choices=LEVELS, default=LEVELS[0], help="full adds the slow probes and trials")
    add(
        "--minutes",
        type=positive(float),
        metavar="N",
        help="then search on for this long, on newly generated cases",
    )
    add("--strict", action="store_true", help="exit 1 on `imprecise`, and on undefined loads, too")
    add(
        "--batch-invariant",
        action="store_true",
        help="also require the same bits alone or in any batch, and decoded or prefilled",
    )
    add("--fail-fast", action="store_true", help="stop at the first failure")
    add("--verbose", action="store_true", help="for a pass too, list each probe and each skip")
    add_backend_arguments(parser)
    workload_flags.add_arguments(parser)
    parser.epilog = _NOTE + "\n".join(f"  {name:17}{aim}" for name, aim in PROBES.items())


def config_from(args: argparse.Namespace) -> CheckConfig:
    return CheckConfig(
        **backend_fields(args),
        workload=workload_flags.workload_from(args),
        save=args.save or default_path("check"),
        probes=tuple(args.probe),
        skipped_probes=tuple(args.skip_probe),
        waivers=args.waivers,
        trial=args.trial,
        level=args.level,
        minutes=args.minutes or 0.0,
        strict=args.strict,
        batch_invariant=args.batch_invariant,
        fail_fast=args.fail_fast,
    )


def main(args: argparse.Namespace) -> int:
    from tritonbench_attn.gate.check import check
    from tritonbench_attn.report.gate_text import render_gate
    from tritonbench_attn.report.text import banner

    config, rows, coverage = config_from(args), [], []
    for index, checked in enumerate(check(config)):
        if index == 0:
            print(*banner(checked.environment, timed=False), sep="\n")
        report = render_gate(
            checked.rows, checked.outline, checked.coverage, checked.causes, verbose=args.verbose
        )
        print(f"\n{report}", flush=True)
        rows += checked.rows
        coverage.append(checked.coverage)
    complaints = list(check_complaints(rows, coverage, strict=config.strict))
    for _, complaint in complaints:
        log(complaint)
    return exit_code(complaints)
