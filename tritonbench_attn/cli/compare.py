"""`compare`: the regression gate between two runs."""

import argparse
import gc
from pathlib import Path

from tritonbench_attn.cli.parser import Parser, argument_type
from tritonbench_attn.config import DEFAULT_THRESHOLD
from tritonbench_attn.options import positive
from tritonbench_attn.progress import log

_FORMATS = {".md": "markdown", ".json": "json"}


EXAMPLES = """\
  tritonbench-attn compare base.jsonl new.jsonl
  tritonbench-attn compare base/ new/ --relative-to sdpa -o comment.md
"""


def add_arguments(parser: Parser) -> None:
    parser.add_argument("base", type=Path, metavar="BASE", help="a results file, or a folder")
    parser.add_argument("new", type=Path, metavar="NEW", help="a results file, or a folder")
    add_rule_arguments(parser)
    parser.add_argument(
        "--allow-mismatch",
        action="store_true",
        help="compare even if the devices, timers or cache policies differ",
    )
    parser.add_argument("--strict", action="store_true", help="any undecided or failing row counts")
    parser.add_argument(
        "--format", choices=("table", "markdown", "json"), help="default: table, or by -o"
    )
    parser.add_argument("--all", action="store_true", help="list every row, not only the worst 50")
    parser.add_argument("-o", "--output", type=Path, metavar="OUT", help="default: stdout")
    parser.epilog = (
        "exit codes:\n"
        "  0  no regression\n"
        "  1  a row is slower, less accurate, broken or missing; with --strict, failing\n"
        "  2  a bad file, or runs that are not comparable\n"
        "  3  undecided: a row is unchecked, an undecided row's estimate is past the threshold,\n"
        "     most rows are undecided (with --strict, any), a side is incomplete, or the sides\n"
        "     have no rows in common"
    )


def add_rule_arguments(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--threshold",
        type=argument_type(_percent),
        default=DEFAULT_THRESHOLD,
        metavar="PCT",
        help="the smallest change in time that matters, in percent (default: %(default)g)",
    )
    parser.add_argument(
        "--relative-to",
        metavar="BACKEND",
        help="judge each time as a ratio to this backend's, which cancels a slower machine",
    )


def _percent(text: str) -> float:
    return positive(float, or_zero=True)(text.removesuffix("%"))


def main(args: argparse.Namespace) -> int:
    gc.disable()  # rows hold no cycles, and searching a large file's for them is slow
    try:
        return _compare(args)
    finally:
        gc.enable()


def _compare(args: argparse.Namespace) -> int:
    from tritonbench_attn.files import deliver, refuse_to_replace
    from tritonbench_attn.report.as_json import compare_json
    from tritonbench_attn.report.comparison import comparison_markdown, comparison_table
    from tritonbench_attn.report.outcomes import outcome_of_comparison
    from tritonbench_attn.report.portable import portable_run
    from tritonbench_attn.results.runs import load_runs, require_reference
    from tritonbench_attn.revisions.compare import compare

    base, new = load_runs([args.base]), load_runs([args.new])
    refuse_to_replace(args.output, (run.path for run in base + new))
    suffix = args.output.suffix.lower() if args.output else ""
    chosen = args.format or _FORMATS.get(suffix)
    if chosen == "markdown":
        base, new = (list(map(portable_run, side)) for side in (base, new))
    comparison = compare(
        base,
        new,
        threshold_pct=args.threshold,
        relative_to=args.relative_to,
        allow_mismatch=args.allow_mismatch,
        strict=args.strict,
    )
    if args.relative_to is not None and comparison.common_rows:
        require_reference(args.relative_to, "BASE", base)
        if not comparison.regressions:  # a reference that broke is a regression, not a bad flag
            require_reference(args.relative_to, "NEW", new)
    outcome = outcome_of_comparison(comparison)
    if chosen == "json":
        deliver(compare_json(comparison, outcome), args.output)
    else:
        render = comparison_markdown if chosen == "markdown" else comparison_table
        deliver(render(comparison, show_all=args.all), args.output)
    if args.output:
        log(f"{outcome.headline}: see {args.output}")
    return outcome.exit_code
