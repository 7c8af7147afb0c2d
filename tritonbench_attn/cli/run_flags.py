"""The flags of `run`, and what they come to."""

import argparse
import re
import tempfile
from pathlib import Path

from tritonbench_attn.bench.sampler import Policy
from tritonbench_attn.bench.timers import TIMERS
from tritonbench_attn.cli import common, workload_flags
from tritonbench_attn.cli.common import positive
from tritonbench_attn.config import DEFAULT_MINUTES, DEFAULT_THRESHOLD, RunConfig
from tritonbench_attn.errors import UsageError

_MAX_DEVICES = 64
_TRACES = Path("results/runs/traces")
_CONFLICTS = [
    ("device", "devices"),
    ("slurm", "shard"),
    ("slurm", "resume"),
    *(("nvtx", other) for other in ("profile", "max_slowdown", "cudagraph", "timer", "plot")),
    ("no_check", "rtol"),
    ("no_check", "atol"),
    ("dry_run", "resume"),
    *(("against", other) for other in ("baseline", "resume", "slurm", "nvtx", "each_config")),
    ("against", "no_check"),
    # A verdict on speed needs the shared rounds that cancel drift.
    ("sleep", "against"),
    ("sleep", "max_slowdown"),
]
# A virtual GPU gives verdicts alone, so these could not be honoured.
_NOT_WITH_ARCH = ("timer", "cudagraph", "max_slowdown", "profile", "nvtx", "plot", "no_check")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_backend_arguments(parser)
    workload_flags.add_arguments(parser)
    milliseconds = positive(float, or_zero=True)

    add = parser.add_argument_group("measuring").add_argument
    add("--baseline", metavar="NAME", help="what speedups are against (default: aten)")
    add(
        "--max-slowdown",
        type=positive(float, or_zero=True),
        metavar="PCT",
        help="exit 1 if a backend is, beyond doubt, this much slower than --baseline, or than at "
        f"--against (there by default {DEFAULT_THRESHOLD:g})",
    )
    add("--against", metavar="REF", help="compare your kernels with themselves at a git revision")
    add(
        "--minutes",
        type=positive(float, or_zero=True),
        metavar="N",
        help=f"with --against, for repeating undecided cases (default: {DEFAULT_MINUTES:g})",
    )
    add("--timer", choices=TIMERS, help="default: events on a GPU, wall on a CPU")
    add("--cudagraph", action="store_true", help="the same as --timer cudagraph")
    add("--warm-cache", action="store_true", help="do not flush L2 before each sample")
    add("--warmup", type=milliseconds, metavar="MS", help="default: until times settle")
    add("--rep", type=milliseconds, metavar="MS", help="default: until precise, at most 1000")
    add(
        "--sleep",
        type=positive(float, or_zero=True),
        metavar="SECONDS",
        help="time each backend alone, after this long idle, rather than in shared rounds",
    )
    add("--repeats", type=positive(int), default=1, metavar="N", help="each in a fresh worker")
    add("--each-config", action="store_true", help="add a row for each autotuner configuration")
    add("--no-check", action="store_true", help="time without checking accuracy")
    add(
        "--profile",
        type=Path,
        nargs="?",
        const=_TRACES,
        metavar="FOLDER",
        help="write a Chrome trace of each row (default: results/runs/traces)",
    )
    add("--nvtx", action="store_true", help="time nothing; run once inside NVTX ranges, for ncu")

    add = parser.add_argument_group("sweeps").add_argument
    add("--dry-run", action="store_true", help="print the plan with its skips; measure nothing")
    add("--resume", type=Path, metavar="FILE", help="run only what this results file lacks")
    add("--devices", type=_devices, metavar="0-3", help="spread cases over these local GPUs")
    add("--shard", type=_shard, metavar="K/N", help="run the K-th of N parts, K from 1")
    add(
        "--slurm",
        type=positive(int),
        nargs="?",
        const=1,
        metavar="N",
        help="submit N shards to Slurm and wait for them; --save then names a new folder",
    )
    add(
        "--slurm-option",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="an sbatch option, such as partition=h100; repeatable",
    )

    add = parser.add_argument_group("output").add_argument
    add("--format", choices=("table", "markdown"), help="of the comparison of --against")
    add("--metrics", type=common.names, default=[], metavar="A,B", help="columns; see `list`")
    add(
        "--plot",
        type=Path,
        nargs="?",
        const=Path(),
        metavar="FILE",
        help="draw a .png, .svg or .html chart (default: a .png beside the results)",
    )


def _validate(args: argparse.Namespace) -> None:
    for pair in (*_CONFLICTS, *(("arch", name) for name in _NOT_WITH_ARCH)):
        values = [getattr(args, name) for name in pair]
        if all(value is not None and value is not False for value in values):
            first, second = (f"--{name.replace('_', '-')}" for name in pair)
            why = ": a virtual GPU gives verdicts, and no times" * (first == "--arch")
            raise UsageError(f"{first} and {second} cannot be combined{why}")
    if args.cudagraph and args.timer not in (None, "cudagraph"):
        raise UsageError(f"--cudagraph and --timer {args.timer} cannot be combined")
    if args.resume and args.save and args.resume.resolve() != args.save.resolve():
        raise UsageError("--resume appends to its own file: --save cannot name another")
    if args.max_slowdown is not None and not args.baseline and args.against is None:
        raise UsageError("--max-slowdown needs --baseline NAME or --against REF")
    for name in ("minutes", "format"):
        if getattr(args, name) is not None and args.against is None:
            raise UsageError(f"--{name} needs --against REF")
    if args.slurm_option and not args.slurm:
        raise UsageError("--slurm-option needs --slurm")
    if args.plot and args.plot.name and args.plot.suffix.lower() not in (".png", ".svg", ".html"):
        raise UsageError(f"--plot writes .png, .svg or .html, not {args.plot.name!r}")
    files = [path for path in (args.output, args.output_json, args.plot) if path and path.name]
    for path in files:
        if path.is_dir() or path.resolve() == (args.resume or args.save or Path()).resolve():
            raise UsageError(f"cannot write {path}: it is a folder, or the results file")
    saved = [args.save] if args.save and args.dry_run else []  # a real run finds out by itself
    for folder in (*(path.parent for path in (*files, *saved)), args.output_dir, args.profile):
        if folder:
            _require_writable(folder)


def _require_writable(folder: Path) -> None:
    """Now, rather than after a night's sweep."""
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise UsageError(f"cannot write to {folder}: {error.strerror}") from error


def config_from(args: argparse.Namespace) -> RunConfig:
    """`args` are in our own terms: see `compat.flags.translate`."""
    _validate(args)
    return RunConfig(
        **common.backend_fields(args),
        workload=workload_flags.workload_from(args),
        save=args.resume or args.save,
        baseline=args.baseline,
        matches_prefixes=args.only_match_mode == "prefix-with-baseline",
        check=not args.no_check,
        rtol=args.rtol,
        atol=args.atol,
        max_slowdown=args.max_slowdown,
        against=args.against,
        minutes=DEFAULT_MINUTES if args.minutes is None else args.minutes,
        timer="cudagraph" if args.cudagraph else args.timer,
        cold_cache=not args.warm_cache,
        policy=Policy(warmup_ms=args.warmup, rep_ms=args.rep, sleep_s=args.sleep or 0),
        max_autotune=args.max_autotune,
        each_config=args.each_config,
        metrics=tuple(args.metrics),
        trace_folder=args.profile or (_TRACES if "trace" in args.metrics else None),
        nvtx=args.nvtx,
        repeats=args.repeats,
        devices=tuple(args.devices or ()),
        shard=args.shard,
        resume=bool(args.resume),
        stops_at_error=args.exit_on_exception,
        slurm_shards=args.slurm,
        slurm_options=tuple(args.slurm_option),
    )


def _shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,6})/(\d{1,6})", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise argparse.ArgumentTypeError(f"expected K/N with K from 1 to N, not {text!r}")
    return int(match[1]), int(match[2])


def _devices(text: str) -> list[str]:
    """`0-3`, `0,2`, or whole device names. A bare index is one of the default accelerator."""
    devices: list[str] = []
    for part in common.names(text):
        if span := re.fullmatch(r"(\d{1,3})(?:-(\d{1,3}))?", part):
            indices = range(int(span[1]), int(span[2] or span[1]) + 1)
            if not 0 < len(indices) <= _MAX_DEVICES:
                raise argparse.ArgumentTypeError(f"{part!r} is not a range of devices")
            devices += map(str, indices)
        else:
            devices.append(part)
    return devices
