"""`inspect`: compile a backend's Triton kernels for a named GPU, and show what came out."""

import argparse
import dataclasses
import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from tritonbench_attn.cli.parser import Parser, argument_type
from tritonbench_attn.compiler.figures import Figures
from tritonbench_attn.compiler.inspect import DEFAULT_BACKEND, inspect
from tritonbench_attn.config import Config
from tritonbench_attn.errors import ExitCode, UsageError
from tritonbench_attn.files import write_atomically
from tritonbench_attn.launches.targets import TARGETS, target_named
from tritonbench_attn.options import names
from tritonbench_attn.process.workers import Workers
from tritonbench_attn.progress import log
from tritonbench_attn.report.compiled import render_figures, title_of
from tritonbench_attn.report.text import one_line
from tritonbench_attn.results.repeats import group_by
from tritonbench_attn.revisions.two_revisions import TwoRevisions
from tritonbench_attn.workloads.case_options import COMMON_CASE_FLAGS
from tritonbench_attn.workloads.workload import Workload

DEFAULT_ARCH = "sm_90"
DEFAULT_LENGTH = 4096


EXAMPLES = """\
  tritonbench-attn inspect --kernel k.py:attention --arch sm_80,sm_90 --bwd
  tritonbench-attn inspect --kernel k.py:attention --against main --fail-on-spill
"""


def add_arguments(parser: Parser) -> None:
    parser.add_options(Config, "only", "kernels", "plugins", "device", "timeout")
    add = parser.group("what to compile").add_argument
    add(
        "--arch",
        type=argument_type(names),
        action="extend",
        default=[],
        metavar="GPU,...",
        help=f"{', '.join(TARGETS)} (default: {DEFAULT_ARCH})",
    )
    add("--against", metavar="REF", help="show the change since a git revision")
    add("--first-config", action="store_true", help="of each autotuned kernel, rather than all")
    add = parser.group("output").add_argument
    add("--json", action="store_true", help="print a list with an object for each compiled kernel")
    add("--dump", type=Path, metavar="FOLDER", help="write each kernel's IR and assembly there")
    add("--fail-on-spill", action="store_true", help="exit 1 on any spill; with --against, on more")
    parser.add_workload()
    parser.show_only(
        *("--kernel", "--only", "--arch", "--against", "--first-config", "--json", "--dump"),
        *("--fail-on-spill", "--dtype", "--bwd", "--model", *COMMON_CASE_FLAGS),
    )
    parser.epilog = f"Without --only, --kernel or --plugin, it compiles {DEFAULT_BACKEND}."


def main(args: argparse.Namespace) -> int:
    targets = list(dict.fromkeys(map(target_named, args.arch or [DEFAULT_ARCH])))
    config = Config.from_flags(args.flags, against=args.against)
    if config.device not in (None, "cpu"):
        raise UsageError("inspect uses no device: name the GPU with --arch")
    if args.dump and args.dump.exists() and not args.dump.is_dir():
        raise UsageError(f"--dump takes a folder, and {args.dump} is a file")
    found = inspect(
        dataclasses.replace(config, workload=_with_one_length(config.workload)),
        targets,
        Workers if args.against is None else TwoRevisions,
        all_configs=not args.first_config,
        with_listings=bool(args.dump),
    )
    if args.dump:
        for kernel, listings in zip(found.kernels, found.listings, strict=True):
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
    """Gives the default sweep one length, as more would compile the same kernels again."""
    if not workload.sweeps_default_lengths:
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
    """Names each kernel that has no configuration which fits. An autotuner needs only one."""
    rivals = group_by(kernels, lambda k: (k["backend"], k["kernel"], k["arch"], k["case_id"]))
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
        if "before" in kernel:
            spill += f", up from {_spilled_before(kernel)}"
        log(one_line(spill))
    for complaint in complaints:
        log(one_line(complaint))
    if spills:
        return ExitCode.VERDICT_FAILED
    return ExitCode.COULD_NOT_RUN if complaints else ExitCode.OK


def _spilled_before(kernel: Figures) -> int:
    before = kernel.get("before")
    return before["spill_bytes"] if before else 0
