"""`inspect`: compile a backend's Triton kernels for a named GPU, and show what came out."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import importlib.util
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tritonbench_attn import virtual_gpu
from tritonbench_attn.cli import workload_flags
from tritonbench_attn.cli.common import add_loading_arguments, names, positive
from tritonbench_attn.config import DEFAULT_TIMEOUT, Config
from tritonbench_attn.errors import ExitCode, RunError, UsageError, warn
from tritonbench_attn.registry.selection import select
from tritonbench_attn.report.files import write_atomically
from tritonbench_attn.report.text import one_line, wrap
from tritonbench_attn.runner.progress import log
from tritonbench_attn.triton_tools.inspection import Compilation, Figures, Inspection
from tritonbench_attn.triton_tools.targets import TARGETS, Target, target_named
from tritonbench_attn.worker.protocol import Inspect
from tritonbench_attn.workloads.request import DEFAULT_OP, Problem, Workload

if TYPE_CHECKING:
    from tritonbench_attn.runner.workers import Workers

DEFAULT_BACKEND = "triton_flash"
DEFAULT_ARCH = "sm_90"
DEFAULT_LENGTH = 4096
NOTICE = (
    "These are compiler figures, not speed. Spill is in bytes a thread; per score is the main "
    "loop's instructions for each query-key pair. * marks a kernel's first configuration."
)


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
    add("--fail-on-spill", action="store_true", help="exit with 1 if any kernel spills registers")
    workload_flags.add_arguments(parser)


def main(args: argparse.Namespace) -> int:
    targets = list(dict.fromkeys(map(target_named, args.arch or [DEFAULT_ARCH])))
    workload = _with_one_length(workload_flags.workload_from(args))
    if args.device not in (None, "cpu"):
        raise UsageError("inspect uses no device: name the GPU with --arch")
    if args.dump and args.dump.exists() and not args.dump.is_dir():
        raise UsageError(f"--dump takes a folder, and {args.dump} is a file")
    if importlib.util.find_spec("triton") is None:
        raise RunError("inspect needs triton 3.6 or later, which runs on Linux: pip install triton")
    config = Config(
        workload=workload,
        plugins=tuple(args.plugin),
        kernels=tuple(args.kernel),
        timeout=args.timeout,
        interpret=False,
    )
    kernels, failures = list[Figures](), dict[str, list[str]]()
    for target in targets:  # a library may ask which GPU it has as it is imported
        with _workers_for(config, target) as workers:
            problems = workers.problems(with_gpu_sizes=True)
            own = list(workers.kernels.values()) or ([] if args.only else workers.plugin_backends)
            only = args.only or ([] if own else [DEFAULT_BACKEND])
            backends = select(workers.backends, only=only, kernels=own).backends
            requests = [
                Compilation(backend, target, not args.first_config, args.dump is not None)
                for backend in backends
            ]
            kernels += _compile(workers, requests, problems, args.dump, failures)
    kernels.sort(key=lambda kernel: backends.index(kernel["backend"]))
    if not kernels and not failures:
        raise UsageError(_not_triton(" or ".join(backends)))
    silent = set(backends) - {kernel["backend"] for kernel in kernels} - set(failures)
    complaints = [*itertools.chain(*failures.values()), *map(_not_triton, sorted(silent))]
    complaints += _unlaunchable(kernels)
    if args.json:
        print(json.dumps(kernels, indent=2))
    elif kernels:
        print(_render(kernels, workers.environment))
    return _conclude(kernels, complaints, args.fail_on_spill)


@contextlib.contextmanager
def _workers_for(config: Config, target: Target) -> Iterator[Workers]:
    """On a virtual GPU. A machine that cannot have one still compiles, from CPU tensors."""
    from tritonbench_attn.runner.workers import Workers

    if lack := virtual_gpu.runtime.lack():
        warn(f"the virtual GPU needs {lack}; so host code gets CPU tensors")
    device, arch = ("cpu", None) if lack else (None, target.name)
    with Workers(dataclasses.replace(config, device=device, arch=arch)) as workers:
        workers.load()
        yield workers


def _with_one_length(workload: Workload) -> Workload:
    """A sweep over lengths compiles the same kernels again and again."""
    sources = (workload.models, workload.shapes, workload.inputs, workload.suites, workload.cases)
    if any(sources) or workload.input_ids or workload.ops not in ((), (DEFAULT_OP,)):
        return workload
    return dataclasses.replace(workload, options={"seq_len": (DEFAULT_LENGTH,), **workload.options})


def _compile(
    workers: Workers,
    requests: Sequence[Compilation],
    problems: Sequence[Problem],
    dump: Path | None,
    failures: dict[str, list[str]],
) -> list[Figures]:
    """Each distinct kernel of each backend. What goes wrong is added to `failures`."""
    from tritonbench_attn.worker.supervisor import WorkerLost

    kernels: dict[tuple[str, str], Figures] = {}
    for request, problem in itertools.product(requests, problems):
        title = f"{request.backend} for {request.target.name}, {problem.mode} {problem.case.id}"
        log(f"compiling {title}")
        try:
            found = workers.of(request.backend).ask(Inspect(problem, request))
        except WorkerLost as lost:
            found = Inspection(failure=lost.reason)
        if found.failure:
            outcome = "it stopped" if found.kernels else "no Triton kernel was compiled"
            failures.setdefault(request.backend, []).append(f"{title}: {outcome}: {found.failure}")
        for kernel, listings in zip(found.kernels, found.listings, strict=True):
            if kernels.setdefault((request.backend, kernel["hash"]), kernel) is kernel and dump:
                kernel["files"] = _write(dump, kernel, listings)
    return list(kernels.values())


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
    spills = [kernel for kernel in kernels if fail_on_spill and kernel["spill_bytes"]]
    for kernel in spills:
        what = f"{kernel['kernel']} ({_configuration(kernel)})"
        log(one_line(f"{what} spills {kernel['spill_bytes']} bytes on {kernel['arch']}"))
    for complaint in complaints:
        log(one_line(complaint))
    if spills:
        return ExitCode.VERDICT_FAILED
    return ExitCode.COULD_NOT_RUN if complaints else ExitCode.OK


def _render(kernels: Sequence[Figures], environment: Mapping[str, Any]) -> str:
    from tabulate import tabulate

    from tritonbench_attn.report.text import libraries

    headers = ["kernel", "config", "registers", "spill", "shared KiB", "tensor core", "TMA"]
    sections = []
    for (backend, arch, case_id), group in itertools.groupby(
        kernels, lambda kernel: (kernel["backend"], kernel["arch"], kernel["case_id"])
    ):
        members = list(group)
        table = tabulate(
            map(_cells, members), [*headers, "per score"], floatfmt=".1f", missingval="-"
        )
        notes = [wrap(note) for kernel in members for note in _notes(kernel)]
        sections.append("\n".join([f"{backend} for {arch}, {case_id}", table, *notes]))
    return "\n\n".join([*sections, wrap(f"{', '.join(libraries(environment))}. {NOTICE}", hang=0)])


def _configuration(kernel: Figures) -> str:
    tile = "x".join(map(str, kernel["config"].values()))
    return one_line(f"{tile} w{kernel['warps']} s{kernel['stages']}")


def _cells(kernel: Figures) -> list[object]:
    products = kernel["tensor_core_instructions"]
    return [
        one_line(kernel["kernel"]),
        _configuration(kernel) + ("*" if kernel["config"] and kernel["first_config"] else ""),
        kernel["registers"],
        kernel["spill_bytes"],
        kernel["shared_bytes"] / 1024,
        f"{products} {kernel['tensor_core']}" if products else "none",
        kernel["tma_instructions"],
        kernel["instructions_per_score"],
    ]


def _notes(kernel: Figures) -> Iterator[str]:
    what = f"{kernel['kernel']} ({_configuration(kernel)})"
    if kernel["cannot_launch"]:
        yield f"{what} cannot launch: {kernel['cannot_launch']}."
    if kernel["wgmma_serialised"]:
        yield f"{what} waits for each wgmma before it starts the next."
    if any(loop["spill_instructions"] for loop in kernel["loops"]):
        yield f"{what} spills inside a loop."
