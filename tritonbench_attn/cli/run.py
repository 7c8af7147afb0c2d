"""`run`: check, then time, backends over cases."""

import argparse
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

from tritonbench_attn.cli.parser import Parser
from tritonbench_attn.config import PROGRAM, RunConfig, no_times_with_arch
from tritonbench_attn.defaults import config_with_defaults
from tritonbench_attn.errors import ExitCode, UsageError
from tritonbench_attn.files import require_writable, write_atomically
from tritonbench_attn.options import dashed
from tritonbench_attn.progress import log
from tritonbench_attn.results.outcome import Outcome, log_complaints
from tritonbench_attn.tritonbench import flags as their_flags
from tritonbench_attn.workloads.case_options import COMMON_CASE_FLAGS

if TYPE_CHECKING:
    from tritonbench_attn.bench.run import Finished
    from tritonbench_attn.report.overview import Overview
    from tritonbench_attn.revisions.paired import Against

EXAMPLES = f"""\
  {PROGRAM} --model llama3-8b --bwd
  {PROGRAM} --kernel k.py:attention --causal --seq-len 1024,4096
  {PROGRAM} --kernel k.py:attention --against main
  {PROGRAM} --op decoding_attention --page-size 64 --dry-run
"""
_COMMON = (
    *("--kernel", "--only", "--device", "--save", "--against", "--op", "--dtype", "--bwd"),
    *("--fwd-no-grad", "--model", *COMMON_CASE_FLAGS, "--dry-run", "--format", "--plot"),
)
_THEIRS = "tritonbench's spellings"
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
        help="markdown is for a pull request, and json for scripts",
        metavar="FORMAT",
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
    add("--benchmark-name", metavar="NAME", help="the name in its JSON")
    add("--list-backends", action="store_true", help="the same as `list backends`")
    add("--list-metrics", action="store_true", help="the same as `list metrics`")
    add("--skip-print", action="store_true", help="print no table")
    add("--simple-output", action="store_true", help="print its short table")
    add("--native-sdpa", action="store_true", help="file `sdpa` under that name, whatever it chose")
    for flag, nargs in their_flags.NARGS.items():
        metavar = "VALUE" if nargs is None else None
        parser.add_flag(
            _THEIRS, flag, nargs=nargs, metavar=metavar, help=their_flags.HELP.get(flag)
        )
    parser.show_only(*_COMMON)


def config_from(args: argparse.Namespace, ignoring: Collection[str] = ()) -> RunConfig:
    flags = their_flags.translate(args.flags)
    config = config_with_defaults(
        RunConfig, flags, ignoring=ignoring, command_line=args.command_line
    )
    _check_output_arguments(args, config)
    return config


def _check_output_arguments(args: argparse.Namespace, config: RunConfig) -> None:
    if args.dry_run and config.resume:
        raise UsageError("--dry-run and --resume cannot be combined")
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
    return execute(args, config).exit_code


def execute(args: argparse.Namespace, config: RunConfig) -> Outcome:
    finished, against = _run(config)
    from tritonbench_attn.report.as_json import run_json
    from tritonbench_attn.report.outcomes import outcome_of_run

    outcome = outcome_of_run(finished.rows, finished.complaints, against)
    _show(args, config, outcome, finished, against)
    if args.plot:
        _plot(finished, args.plot)
    if args.format == "json":  # last, so that an error on the way prints no second object
        rows, environment = finished.rows, finished.environment
        print(run_json(rows, outcome, environment, finished.path, against), end="")
    log_complaints(outcome)
    return outcome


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
    args: argparse.Namespace,
    config: RunConfig,
    outcome: Outcome,
    finished: "Finished",
    against: "Against | None",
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
    if args.format != "json":
        if args.format == "markdown":
            table = _markdown(finished, against)
        else:
            table = _table(config, outcome, finished, against)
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


def _table(
    config: RunConfig, outcome: Outcome, finished: "Finished", against: "Against | None"
) -> str:
    from tritonbench_attn.report.since_revision import against_table
    from tritonbench_attn.report.terminal import render_table
    from tritonbench_attn.report.text import banner, opening, wrap

    rows, environment = finished.rows, finished.environment
    if not rows:
        return opening(outcome)
    # The comparison has no place for other backends or metrics, nor for why nothing ran.
    if against and against.changes and not (config.metrics or against.has_others):
        is_timed = any(change.effect for change in against.changes)
        body = "\n".join(map(wrap, banner(environment, timed=is_timed)))
    else:
        body = render_table(rows, environment, metrics=config.metrics)
    text = f"{opening(outcome)}\n{body}"
    return f"{text}\n\n{against_table(against, environment)}" if against else text


def _markdown(finished: "Finished", against: "Against | None") -> str:
    """Reports the saved file, and adds the compiler's figures, which that does not hold."""
    from tritonbench_attn.report import markdown
    from tritonbench_attn.report.job_summary import render_markdown

    compiled = against.compiled if against else ()
    overview = _overview(finished)
    return render_markdown(
        overview, compiled=compiled, most_bytes=markdown.MAX_COMMENT_BYTES
    ).rstrip()


def _overview(finished: "Finished") -> "Overview":
    from tritonbench_attn.report.overview import Overview
    from tritonbench_attn.report.portable import portable_run
    from tritonbench_attn.results.runs import load_runs

    return Overview([portable_run(run) for run in load_runs([finished.path])])


def _plot(finished: "Finished", asked: Path) -> None:
    from tritonbench_attn.report.formats import FORMATS, SUFFIXES, ReportRequest

    if not any(row.has_valid_time for row in finished.rows):
        log("no chart: nothing was timed")
        return
    path = asked if asked.name else finished.path.with_suffix(".png")
    render = FORMATS[SUFFIXES[path.suffix.lower()]]
    write_atomically(path, render(ReportRequest(_overview(finished))))
    log(f"chart: {path}")
