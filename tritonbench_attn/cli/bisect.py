"""`bisect`: the first commit at which a kernel is wrong, or slower."""

import argparse

from tritonbench_attn.cli import check, run
from tritonbench_attn.cli.parser import Parser
from tritonbench_attn.config import CheckConfig, RunConfig
from tritonbench_attn.errors import ExitCode, UsageError
from tritonbench_attn.report.text import one_line

# Each commit's rows are thrown away, and --good is what they are held against.
_REFUSED = (
    *("--save", "--against", "--format", "--plot", "--dry-run", "--csv", "--output"),
    *("--dump", "--debug"),
)


EXAMPLES = """\
  tritonbench-attn bisect --good v1.2 check --kernel k.py:attention --probe window
  tritonbench-attn bisect --good v1.2 run --kernel k.py:attention --seq-len 4096
"""


def add_arguments(parser: Parser) -> None:
    parser.add_argument("--good", required=True, metavar="REF", help="a revision that is fine")
    parser.add_argument("--bad", default="HEAD", metavar="REF", help="default: HEAD")
    parser.add_argument(
        "test", choices=("run", "check"), help="run: slower than --good. check: fails the gate"
    )
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="FLAGS", help="of that command")
    parser.epilog = (
        "exit codes:\n"
        "  0  the first bad commit is found, and confirmed against its parent\n"
        "  2  bad flags, or an end that is not what it was said to be\n"
        "  3  skipped commits leave several suspects, or the answer was not confirmed"
    )


def main(args: argparse.Namespace) -> int:
    from tritonbench_attn.revisions.bisect import Bisector

    culprit = Bisector(_config(args), args.good, args.bad).search()
    commits = [f"{commit} {title.partition(' ')[2]}" for commit, title in culprit.suspects.items()]
    print(one_line(culprit.evidence), end="\n\n")
    if len(commits) == 1:
        print(one_line(f"The first bad commit is {commits[0]}"))
    else:
        print("The first bad commit is one of:", *map(one_line, commits), sep="\n  ")
    return ExitCode.OK if culprit.is_confirmed else ExitCode.COULD_NOT_RUN


def _config(args: argparse.Namespace) -> RunConfig | CheckConfig:
    for word in args.words:
        if (flag := word.partition("=")[0]) in _REFUSED:
            raise UsageError(f"bisect takes no {flag}")
        if flag in ("--good", "--bad"):
            raise UsageError(f"{flag} goes before `{args.test}`")
    parser = Parser(args.test)
    if args.test == "run":
        run.add_arguments(parser)
        return run.config_from(parser.parse([*args.words, f"--against={args.good}"]), _REFUSED)
    check.add_arguments(parser)
    return check.config_from(parser.parse(args.words), _REFUSED)
