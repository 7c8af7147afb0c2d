"""`report`: tables, charts and exports from saved rows."""

import argparse
import sys
from pathlib import Path

from tritonbench_attn.cli.compare import add_rule_arguments
from tritonbench_attn.cli.parser import Parser, argument_type
from tritonbench_attn.errors import ExitCode, UsageError, warn
from tritonbench_attn.files import deliver, refuse_to_replace
from tritonbench_attn.options import names
from tritonbench_attn.progress import log
from tritonbench_attn.report.formats import FORMATS, OPTIONS, SUFFIXES, ReportRequest
from tritonbench_attn.report.portable import portable_run
from tritonbench_attn.results.reader import Run
from tritonbench_attn.results.runs import BASELINE_FILE, gaps, load_runs, require_reference

EXAMPLES = """\
  tritonbench-attn report results/runs -o report.html
  tritonbench-attn report check.jsonl --format junit -o junit.xml
"""


def add_arguments(parser: Parser) -> None:
    parser.add_argument(
        "files", type=Path, nargs="+", metavar="FILE", help="results files, or folders of them"
    )
    parser.add_argument(
        "--format",
        choices=FORMATS,
        metavar="FORMAT",
        help=f"{', '.join(FORMATS)} (default: by -o's suffix, or table)",
    )
    parser.add_argument("-o", "--output", type=Path, metavar="OUT", help="default: stdout")
    parser.add_argument(
        "--metrics",
        type=argument_type(names),
        default=(),
        metavar="A,B",
        help="the columns of table and markdown; `list` names them",
    )
    parser.add_argument(
        "--benchmark-name",
        default=ReportRequest.benchmark_name,
        metavar="NAME",
        help="what hud files the records under (default: %(default)s)",
    )
    history = parser.add_argument_group("regressions among several runs")
    history.add_argument(
        "--baseline",
        type=Path,
        metavar="FILE",
        help=f"what the newest run is held to (default: {BASELINE_FILE}, else the oldest run)",
    )
    add_rule_arguments(history)


def main(args: argparse.Namespace) -> int:
    from tritonbench_attn.report.overview import Overview

    name = args.format or _format_of(args.output)
    if name in ("png", "svg", "html") and args.output is None and sys.stdout.isatty():
        raise UsageError(f"{name} is not for a terminal: name a file, as in -o report.{name}")
    for option, formats in OPTIONS.items():
        if option in args.given and name not in formats:
            warn(f"{args.given[option]} has no effect on {name}: it is for {', '.join(formats)}")
    runs = load_runs(args.files)
    baseline = load_runs([args.baseline]) if args.baseline else []
    refuse_to_replace(args.output, (run.path for run in runs + baseline))
    if not any(run.rows for run in runs) and not (name == "junit" and gaps(runs)):
        raise UsageError(f"{runs[0].path}, line 2: there are no rows after the header")
    if args.relative_to is not None:
        require_reference(args.relative_to, "these files", runs)
    for sentence in gaps(runs):
        warn(f"incomplete: {sentence}")
    if any(run.environment.get("virtual") for run in runs):
        warn("results from a virtual GPU have verdicts and no times")
    if name != "table":  # which alone stays on this machine
        runs, baseline = (list(map(portable_run, each)) for each in (runs, baseline))
    if name in OPTIONS["baseline"] and not baseline:
        runs, baseline = _without_baseline(runs)
    overview = Overview(runs, baseline, args.threshold, args.relative_to)
    request = ReportRequest(overview, args.metrics, args.benchmark_name)
    deliver(FORMATS[name](request), args.output)
    if args.output:
        log(f"wrote {args.output}")
    return ExitCode.OK


def _without_baseline(runs: list[Run]) -> tuple[list[Run], list[Run]]:
    """Splits off the newest file that is named as a baseline, unless there is no other file."""
    paths = [run.path for run in runs if run.path.name == BASELINE_FILE]
    others = [run for run in runs if run.path not in paths[-1:]]
    if not others:
        return runs, []
    return others, [run for run in runs if run.path in paths[-1:]]


def _format_of(output: Path | None) -> str:
    if output is None or not output.suffix:
        return "table"
    if output.suffix.lower() not in SUFFIXES:
        raise UsageError(
            f"cannot tell the format of {output}: pass --format ({', '.join(FORMATS)})"
        )
    return SUFFIXES[output.suffix.lower()]
