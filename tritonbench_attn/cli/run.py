"""`run`: check, then time, backends over cases."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from tritonbench_attn.cli.parser import Parser
from tritonbench_attn.config import RunConfig, no_times_with_arch
from tritonbench_attn.errors import ExitCode, UsageError, exit_code
from tritonbench_attn.files import require_writable
from tritonbench_attn.options import dashed
from tritonbench_attn.progress import log
from tritonbench_attn.tritonbench import flags as their_flags

if TYPE_CHECKING:
    from tritonbench_attn.bench.run import Finished
    from tritonbench_attn.revisions.paired import Against

_THEIRS = "tritonbench's flags (these and most others work: see docs/from-tritonbench.md)"
_PRINT_SOMETHING_ELSE = ("dry_run", "list_backends", "list_metrics", "csv", "simple_output")


def add_arguments(parser: Parser) -> None:
    parser.add_options(RunConfig)
    parser.add_workload()
    # The rest say what to print or export, so `benchmark()` has no keywords for them.
    add = parser.group("output").add_argument
    add("--dry-run", action="store_true", help="print the plan with its skips; measure nothing")
    add(
        "--format",
        choices=("table", "markdown", "json"),
        help="markdown: the comparison of --against. json: one object, for scripts",
    )
    add(
        "--plot",
        type=Path,
        nargs="?",
        const=Path(),
        metavar="FILE",
        help="draw a .png, .svg or .html chart (default: a .png beside the results)",
    )
    add = parser.group(_THEIRS).add_argument
    add("--csv", action="store_true", help="print its semicolon-separated table")
    add("--output", type=Path, metavar="FILE", help="write that table")
    add("--output-json", type=Path, metavar="FILE", help="write its flat JSON")
    add("--output-dir", type=Path, metavar="FOLDER", help="write OP.json, or OP.csv with --csv")
    add("--benchmark-name", help=argparse.SUPPRESS)
    for switch in (
        "--list-backends",
        "--list-metrics",
        "--skip-print",
        "--simple-output",
        "--native-sdpa",
    ):
        add(switch, action="store_true", help=argparse.SUPPRESS)
    for flag, nargs in their_flags.NARGS.items():
        parser.add_flag(_THEIRS, flag, nargs=nargs)


def config_from(args: argparse.Namespace) -> RunConfig:
    config = RunConfig.from_flags(their_flags.translate(args.flags), command_line=args.command_line)
    _check_output_arguments(args, config)
    return config


def _check_output_arguments(args: argparse.Namespace, config: RunConfig) -> None:
    if args.dry_run and config.resume:
        raise UsageError("--dry-run and --resume cannot be combined")
    if args.format == "markdown" and config.against is None:
        raise UsageError("--format markdown needs --against")
    for name in _PRINT_SOMETHING_ELSE:
        if args.format == "json" and getattr(args, name):
            raise UsageError(f"--format json and {dashed(name)} cannot be combined")
    if args.plot and config.nvtx:
        raise UsageError("--nvtx and --plot cannot be combined")
    if args.plot and config.arch:
        raise no_times_with_arch("--plot")
    if args.plot and args.plot.name and args.plot.suffix.lower() not in (".png", ".svg", ".html"):
        raise UsageError(f"--plot writes .png, .svg or .html, not {args.plot.name!r}")
    results = config.resume or config.save
    for path in (args.output, args.output_json, args.plot):
        if path and path.name:
            if path.is_dir() or (results and path.resolve() == results.resolve()):
                raise UsageError(f"cannot write {path}: it is a folder, or the results file")
            require_writable(path.parent)
    if args.output_dir:
        require_writable(args.output_dir)
    if args.dry_run and config.save:  # a real run finds out by itself
        require_writable(config.save.parent)


def main(args: argparse.Namespace) -> int:
    config = config_from(args)
    for notice in their_flags.notices(args.flags, config):
        log(f"note: {notice}")
    if args.list_backends or args.list_metrics:
        from tritonbench_attn.cli.list import show

        return show(config, ["backends"] if args.list_backends else ["metrics"])
    if args.plot:
        from tritonbench_attn.report.chart import require_charts

        require_charts()
    if args.dry_run:
        print(_plan(config))
        return ExitCode.OK

    finished, against = _run(config)
    _show(args, config, finished, against)
    if args.plot:
        _plot(finished, args.plot)
    if args.format == "json":  # last, so that an error on the way prints no second object
        print(_as_json(finished, against), end="")
    for _, complaint in finished.complaints:
        log(complaint)
    return exit_code(finished.complaints)


def _run(config: RunConfig) -> tuple["Finished", "Against | None"]:
    """Imports only what this run needs, as its workers cannot start before that."""
    if config.against is None:
        from tritonbench_attn.bench.run import run

        return run(config), None
    from tritonbench_attn.revisions.against import run_against

    return run_against(config)


def _plan(config: RunConfig) -> str:
    from tritonbench_attn.bench.run import dry_run
    from tritonbench_attn.report.dry_run import render_plan
    from tritonbench_attn.revisions.two_revisions import TwoRevisions

    planned = dry_run(config) if config.against is None else dry_run(config, TwoRevisions)
    return render_plan(*planned)


def _show(
    args: argparse.Namespace, config: RunConfig, finished: "Finished", against: "Against | None"
) -> None:
    from tritonbench_attn.tritonbench import outputs

    rows = finished.rows
    wanted = outputs.Wanted(
        csv=args.csv,
        simple_output=args.simple_output,
        skip_print=args.skip_print or args.format == "json",
        output=args.output,
        output_json=args.output_json,
        output_dir=args.output_dir,
        benchmark_name=args.benchmark_name,
        native_sdpa=args.native_sdpa,
        metrics=their_flags.metrics_in(args.flags) or ["latency", "speedup"],
        names_typed={*config.only, config.baseline},
    )
    if rows and args.format != "json":
        table = _render(config, finished, against, is_markdown=args.format == "markdown")
        if wanted.replaces_our_table:  # theirs have no place for skips, failures or the CPU notice
            log(table)
        else:
            print(table, flush=True)
    outputs.write_outputs(wanted, rows, finished.environment)
    for notice in outputs.sdpa_notices(wanted, rows):
        log(f"note: {notice}")
    log(f"results: {finished.path}")
    if config.profile:
        log(f"traces: {config.profile}")


def _as_json(finished: "Finished", against: "Against | None") -> str:
    from tritonbench_attn.report.as_json import run_json

    rows, complaints = finished.rows, finished.complaints
    return run_json(rows, complaints, finished.environment, finished.path, against)


def _render(
    config: RunConfig, finished: "Finished", against: "Against | None", *, is_markdown: bool
) -> str:
    from tritonbench_attn.report.since_revision import against_markdown, against_table
    from tritonbench_attn.report.terminal import render_table

    environment = finished.environment
    if against and is_markdown:
        return against_markdown(against, environment)
    parts = []
    # The comparison has no place for other backends or metrics, nor for why nothing ran.
    if not (against and against.changes) or config.metrics or against.has_others:
        parts.append(render_table(finished.rows, environment, metrics=config.metrics))
    if against:
        parts.append(against_table(against, environment))
    return "\n\n".join(parts)


def _plot(finished: "Finished", asked: Path) -> None:
    from tritonbench_attn.report.chart import save_chart

    if not any(row.has_valid_time for row in finished.rows):
        log("no chart: nothing was timed")
        return
    path = asked if asked.name else finished.path.with_suffix(".png")
    save_chart(finished.rows, finished.environment, path)
    log(f"chart: {path}")
