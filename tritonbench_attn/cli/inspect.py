"""`inspect`: compile a backend's Triton kernels for a named GPU, and show what came out."""

import argparse
import dataclasses
import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from tritonbench_attn.cli import workload_flags
from tritonbench_attn.cli.common import add_loading_arguments, names, positive
from tritonbench_attn.compiler.figures import Figures
from tritonbench_attn.compiler.inspect import DEFAULT_BACKEND, inspect
from tritonbench_attn.config import DEFAULT_TIMEOUT, Config
from tritonbench_attn.errors import ExitCode, UsageError
from tritonbench_attn.launches.targets import TARGETS, target_named
from tritonbench_attn.progress import log
from tritonbench_attn.report.compiled import render_figures, title_of
from tritonbench_attn.report.files import write_atomically
from tritonbench_attn.report.text import one_line
from tritonbench_attn.workloads.workload import DEFAULT_OP, Workload

DEFAULT_ARCH = "sm_90"
DEFAULT_LENGTH = 4096


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("what to compile")
    for flag, metavar, text in (
        (
            "--only",
            "A,B",
            f"backends (default: those of --kernel or --plugin, else {DEFAULT_BACKEND})",
        ),
        ("--arch", "GPU,...", f"{', '.join(TARGETS)} (default: {DEFAULT_ARCH})"),
    ):
        group.add_argument(
            flag, type=names, action="extend", default=[], metavar=metavar, help=text
        )
    add_loading_arguments(group)
    group.add_argument("--against", metavar="REF", help="show the change since a git revision")
    group.add_argument(
        "--first-config", action="store_true", help="of each autotuned kernel, rather than all"
    )
    group.add_argument(
        "--timeout",
        type=positive(float),
        default=DEFAULT_TIMEOUT,
        metavar="SECONDS",
        help="for one backend on one case (default: %(default)g)",
    )
    add = parser.add_argument_group("output").add_argument
    add("--json", action="store_true", help="print a list with an object for each compiled kernel")
    add("--dump", type=Path, metavar="FOLDER", help="write each kernel's IR and assembly there")
    add("--fail-on-spill", action="store_true", help="exit 1 on any spill; with --against, on more")
    workload_flags.add_arguments(parser)


def main(args: argparse.Namespace) -> int:
    targets = list(dict.fromkeys(map(target_named, args.arch or [DEFAULT_ARCH])))
    workload = _with_one_length(workload_flags.workload_from(args))
    if args.device not in (None, "cpu"):
        raise UsageError("inspect uses no device: name the GPU with --arch")
    if args.dump and args.dump.exists() and not args.dump.is_dir():
        raise UsageError(f"--dump takes a folder, and {args.dump} is a file")
    config = Config(
        workload=workload,
        only=tuple(args.only),
        plugins=tuple(args.plugin),
        kernels=tuple(args.kernel),
        against=args.against,
        timeout=args.timeout,
    )
    found = inspect(
        config, targets, all_configs=not args.first_config, with_listings=bool(args.dump)
    )
    for kernel, listings in zip(found.kernels, found.listings, strict=True) if args.dump else ():
        kernel["files"] = _write(args.dump, kernel, listings)
    kernels = sorted(found.kernels, key=lambda kernel: found.backends.index(kernel["backend"]))
    if not kernels and not found.failures:
        raise UsageError(_not_triton(" or ".join(found.backends)))
    silent = set(found.backends) - {kernel["backend"] for kernel in kernels} - set(found.failures)
    complaints = [*itertools.chain(*found.failures.values()), *map(_not_triton, sorted(silent))]
    complaints += _unlaunchable(kernels)
    if args.json:
        print(json.dumps(kernels, indent=2))
    elif kernels:
        print(render_figures(kernels, found.environment or {}))
    return _conclude(kernels, complaints, args.fail_on_spill)


def _with_one_length(workload: Workload) -> Workload:
    """A sweep over lengths compiles the same kernels again and again."""
    sources = (workload.models, workload.shapes, workload.inputs, workload.suites, workload.cases)
    if any(sources) or workload.input_ids or workload.ops not in ((), (DEFAULT_OP,)):
        return workload
    return dataclasses.replace(workload, options={"seq_len": (DEFAULT_LENGTH,), **workload.options})


def _write(folder: Path, kernel: Figures, listings: dict[str, str]) -> list[str]:
    name = "".join(c if c.isalnum() else "_" for c in kernel["kernel"])[:100]
    paths = [folder / f"{name}.{kernel['arch']}.{kernel['hash'][:8]}.{stage}" for stage in listings]
    for path, text in zip(paths, listings.values(), strict=True):
        write_atomically(path, text)
    return list(map(str, paths))


def _not_triton(backend: str) -> str:
    return f"{backend} launches no Triton kernel, so there is nothing to inspect"


def _unlaunchable(kernels: Sequence[Figures]) -> Iterator[str]:
    """The autotuner passes over a configuration that does not fit, if another one does."""
    rivals: dict[tuple[str, ...], list[Figures]] = {}
    for kernel in kernels:
        key = kernel["backend"], kernel["kernel"], kernel["arch"], kernel["case_id"]
        rivals.setdefault(key, []).append(kernel)
    for (_, name, arch, _), configs in rivals.items():
        if all(config["cannot_launch"] for config in configs):
            yield f"{name} cannot launch on {arch}: {configs[0]['cannot_launch']}"


def _conclude(kernels: Sequence[Figures], complaints: Sequence[str], fail_on_spill: bool) -> int:
    spills = [
        kernel
        for kernel in kernels
        if fail_on_spill and kernel["spill_bytes"] > _spilled_before(kernel)
    ]
    for kernel in spills:
        spill = f"{title_of(kernel)} spills {kernel['spill_bytes']} bytes on {kernel['arch']}"
        log(one_line(spill + f", up from {_spilled_before(kernel)}" * ("before" in kernel)))
    for complaint in complaints:
        log(one_line(complaint))
    if spills:
        return ExitCode.VERDICT_FAILED
    return ExitCode.COULD_NOT_RUN if complaints else ExitCode.OK


def _spilled_before(kernel: Figures) -> int:
    before = kernel.get("before")
    return before["spill_bytes"] if before else 0
