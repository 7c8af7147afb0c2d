"""tritonbench's flags: each is translated to ours, or refused by name. None is ignored."""

import argparse
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tritonbench_attn.errors import UsageError, unknown
from tritonbench_attn.tritonbench.their_metrics import THEIR_METRICS

_SPELLINGS = {
    "--n-heads-q": "--n-heads",
    "--head-q": "--n-heads",
    "--head-kv": "--n-heads-kv",
    "--head-d": "--d-head",
    "--seq-len-q": "--seq-len",
    "--sm-scale": "--scale",
}
_BLACKWELL = "blackwell_attentions"
_INPUT_TYPES = ("CUSTOMIZED_SHAPES", "FA3_PAPER_SHAPES", "SWEEP_SHAPES")
_FA3_PAPER_SHAPES = Path(__file__).with_name("fa3_paper_shapes.yaml")
_SWEEP_SHAPES = {
    "--batch": "1,2,4,8,16,32",
    "--n-heads": "1,4,8,16",
    "--seq-len": "512,1024,2048,4096,8192,16384",
}
_TIMERS = {
    "triton_do_bench": None,
    "inductor_benchmarker": None,
    "gpu_events": "events",
    "profiler": "profiler",
}
_INSTEAD_OF_SIDES = (
    "--only A,B --baseline A for two backends, --against REF for two revisions of one, or "
    "`compare` on two saved runs"
)

_INSTEAD = {
    "--op-collection": "--op with a comma list, or --suite",
    "--ci": "--suite nightly",
    "--side-a": _INSTEAD_OF_SIDES,
    "--side-b": _INSTEAD_OF_SIDES,
    "--test-only": "the `check` command",
    "--dump-ir": "the `inspect` command",
    "--tritonparse": "the `inspect` command",
    "--gpu-lockdown": "nvidia-smi before the run: clocks are recorded here, never set",
    "--operator-loader": "--kernel or --plugin",
    "--metrics-gpu-backend": "--metrics gpu_peak_mem, which reads torch's allocator",
    "--compile-cold-start": "--metrics compile_time with an empty TRITON_CACHE_DIR",
    "--shuffle-shapes": "--shapes FILE, in the order that you want",
    "--input-sample-mode": "--input-id with a list",
    "--input-loader": "--shapes FILE",
    "--prod-shapes": "--model NAME or --shapes FILE",
    "--export": "the `capture` command and --inputs",
    "--export-dir": "the `capture` command and --inputs",
    "--logging-group": "--benchmark-name, or `report --format hud`",
    "--log-scuba": "`report --format hud`",
    "--power-chart": "the clocks and throttling on each row",
    "--repcnt": "--rep, which is a time",
    "--entropy-criterion": "the default, which samples until the interval is narrow",
    "--bitwise": "--deterministic",
    "--n-heads-q-per-kv": "--n-heads and --n-heads-kv",
    "--gen-cache-size-inputs": "the default, which flushes L2 before each sample",
    "--max-inputs-per-iter": "the default, which flushes L2 before each sample",
    "--pt2-sdpa": "--only sdpa,flex_attention",
    "--additional-inputs": "--shapes FILE",
    "--ragged-shapes": "--op varlen_attention",
    "--dynamic": "the default, which compiles each case for its own shape",
}


class _Refuse(argparse.Action):
    """`translate` gives the answer, which may need the whole command line."""

    def __call__(self, parser: Any, namespace: Any, values: Any, flag: str | None = None) -> None:
        namespace.refused = flag


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Call this last: some of these are second spellings of flags that must exist."""
    add = parser.add_argument_group(
        "tritonbench's flags", "These and most others work: see docs/from-tritonbench.md."
    ).add_argument
    add("--csv", action="store_true", help="print its semicolon-separated table")
    add("--output", type=Path, metavar="FILE", help="write that table")
    add("--output-json", type=Path, metavar="FILE", help="write its flat JSON")
    add("--output-dir", type=Path, metavar="FOLDER", help="write OP.json, or OP.csv with --csv")

    def hidden(*flags: str, **options: Any) -> None:
        add(*flags, help=argparse.SUPPRESS, **options)

    for switch in (
        *("--force", "--list-backends", "--list-metrics", "--skip-print", "--simple-output"),
        *("--keep-going", "--bypass-fail", "--isolate", "--exit-on-exception"),
        *("--native-sdpa", "--max-autotune"),
    ):
        hidden(switch, action="store_true")
    for theirs in _SPELLINGS:
        hidden(theirs)
    hidden("--iter", type=_amount)
    hidden("--rtol", type=_amount)
    hidden("--atol", type=_amount)
    hidden("--skip-cache-clearing", dest="warm_cache", action="store_true")
    hidden("--only-match-mode", choices=("exact", "prefix-with-baseline"), default="exact")
    hidden("--latency-measure-mode", choices=_TIMERS)
    hidden("--benchmark-name")
    hidden("--input-types", choices=_INPUT_TYPES)
    for flag in _INSTEAD:
        hidden(flag, action=_Refuse, nargs="*", dest="refused")


def translate(args: argparse.Namespace) -> list[str]:
    """Rewrite `args` in our own terms. Returns notices of what will differ."""
    if args.refused:
        instead = _INSTEAD[args.refused]
        raise UsageError(f"tritonbench's {args.refused} is not supported. Use {instead}")
    for theirs, ours in (_SPELLINGS | {"--iter": "--rep"}).items():
        _carry_over(args, theirs, ours, getattr(args, _dest(theirs)))
    _carry_over(args, "--latency-measure-mode", "--timer", _TIMERS.get(args.latency_measure_mode))
    if args.op == _BLACKWELL:
        _blackwell_shapes(args)
    elif args.input_types:
        raise UsageError(f"--input-types needs --op {_BLACKWELL}, and no other operator")
    if args.exit_on_exception and (args.keep_going or args.bypass_fail):
        raise UsageError(
            "--exit-on-exception cannot be combined with --keep-going or --bypass-fail"
        )

    for name in args.metrics:
        if name not in THEIR_METRICS:
            raise unknown("metric", name, THEIR_METRICS)
    args.their_metrics = list(dict.fromkeys(args.metrics)) or ["latency", "speedup"]
    args.metrics = list(dict.fromkeys(THEIR_METRICS[name].ours for name in args.metrics))
    args.names_typed = {*args.only, args.baseline}
    return list(_notices(args))


def _blackwell_shapes(args: argparse.Namespace) -> None:
    if args.input_types == "FA3_PAPER_SHAPES":
        args.shapes = [*args.shapes, str(_FA3_PAPER_SHAPES)]
    elif args.input_types == "SWEEP_SHAPES":
        for flag, values in _SWEEP_SHAPES.items():
            _carry_over(args, "--input-types SWEEP_SHAPES", flag, values)
    elif all(re.fullmatch(r"[1-9]\d{0,8}", text or "") for text in (args.seq_len, args.num_inputs)):
        # There, each further input doubles the one length. 32 doublings pass any limit on sizes.
        doublings = range(min(int(args.num_inputs), 32))
        args.seq_len = ",".join(str(int(args.seq_len) << n) for n in doublings)


def _notices(args: argparse.Namespace) -> Iterator[str]:
    if args.rtol is not None or args.atol is not None:
        yield "--rtol and --atol add a test against float64; they never loosen the error budget"
    if args.sleep:
        yield "--sleep times each backend alone, so drift between them shows in their speedups"
    if args.force:
        yield "--force changes nothing: no backend is disabled, and --only forces a backward"
    if args.latency_measure_mode and not _TIMERS[args.latency_measure_mode]:
        yield f"our default timer runs in place of {args.latency_measure_mode}; each row names it"


def _carry_over(args: argparse.Namespace, theirs: str, ours: str, value: object) -> None:
    if value is None:
        return
    if getattr(args, _dest(ours)) not in (None, value):
        raise UsageError(f"{theirs} and {ours} set the same thing, differently")
    setattr(args, _dest(ours), value)


def _dest(flag: str) -> str:
    return flag.removeprefix("--").replace("-", "_")


def _amount(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number of 0 or more, not {text!r}")
