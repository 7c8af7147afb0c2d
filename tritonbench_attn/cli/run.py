"""`run`: check, then time, backends over cases."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tritonbench_attn.cli import run_flags
from tritonbench_attn.cli.parser import Parser
from tritonbench_attn.config import RunConfig
from tritonbench_attn.errors import ExitCode
from tritonbench_attn.progress import log
from tritonbench_attn.results.complaints import exit_code
from tritonbench_attn.tritonbench import flags as compat_flags

if TYPE_CHECKING:
    from tritonbench_attn.bench.run import Finished


def add_arguments(parser: argparse.ArgumentParser) -> None:
    run_flags.add_arguments(parser)
    compat_flags.add_arguments(parser)


def config_from_arguments(arguments: Sequence[str]) -> RunConfig:
    parser = Parser("run")
    add_arguments(parser)
    args = parser.parse(arguments)
    compat_flags.translate(args)
    return run_flags.config_from(args)


def main(args: argparse.Namespace) -> int:
    from tritonbench_attn.bench.run import dry_run, run

    for notice in compat_flags.translate(args):
        log(f"note: {notice}")
    if args.list_backends or args.list_metrics:
        from tritonbench_attn.cli import list as list_command

        return list_command.show(args, ["backends"] if args.list_backends else ["metrics"])
    config = run_flags.config_from(args)
    if args.plot:
        from tritonbench_attn.report.chart import require_charts

        require_charts()
    if args.dry_run:
        from tritonbench_attn.report.dry_run import render_plan

        print(render_plan(*dry_run(config)))
        return ExitCode.OK
    finished = run(config)
    _show(args, finished)
    for _, complaint in finished.complaints:
        log(complaint)
    return exit_code(finished.complaints)


def _render(args: argparse.Namespace, finished: Finished) -> str:
    from tritonbench_attn.report.since_revision import against_markdown, against_table
    from tritonbench_attn.report.terminal import render_table

    environment, against = finished.environment, finished.against
    if against and args.format == "markdown":
        return against_markdown(against, environment)
    # The comparison has no place for other backends or metrics, nor for why nothing ran.
    is_whole = against and against.changes and not args.metrics and not against.has_others
    parts = [] if is_whole else [render_table(finished.rows, environment, metrics=args.metrics)]
    return "\n\n".join([*parts, *([against_table(against, environment)] if against else [])])


def _show(args: argparse.Namespace, finished: Finished) -> None:
    from tritonbench_attn.tritonbench import outputs

    rows, environment = finished.rows, finished.environment
    if rows and not outputs.replaces_our_table(args):
        print(_render(args, finished), flush=True)
    elif rows:  # their tables have no place for skips, failures or the CPU notice
        log(_render(args, finished))
    outputs.write_outputs(args, rows, environment)
    for notice in outputs.sdpa_notices(args, rows):
        log(f"note: {notice}")
    log(f"results: {finished.path}")
    if args.profile:
        log(f"traces: {args.profile}")
    if args.plot and not any(row.has_valid_time for row in rows):
        log("no chart: nothing was timed")
    elif args.plot:
        from tritonbench_attn.report.chart import save_chart

        path = args.plot if args.plot.name else finished.path.with_suffix(".png")
        save_chart(rows, environment, path)
        log(f"chart: {path}")
