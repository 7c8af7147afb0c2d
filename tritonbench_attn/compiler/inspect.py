"""`inspect`: from a config to the compiler's figures for each kernel that a backend launches."""

import contextlib
import dataclasses
import importlib.util
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tritonbench_attn.backends.selection import select
from tritonbench_attn.compiler.figures import Compilation, Figures, Inspection, with_before
from tritonbench_attn.config import Config
from tritonbench_attn.emulator import virtual_gpu
from tritonbench_attn.errors import RunError, warn
from tritonbench_attn.launches.targets import Target
from tritonbench_attn.problem import Problem
from tritonbench_attn.process.protocol import Request
from tritonbench_attn.process.supervisor import WorkerLost
from tritonbench_attn.process.workers import Workers
from tritonbench_attn.progress import log, progress
from tritonbench_attn.results.records import Environment

if TYPE_CHECKING:
    from tritonbench_attn.process.session import Session

DEFAULT_BACKEND = "triton_flash"


@dataclass(frozen=True)
class Inspect(Request[Inspection]):
    problem: Problem
    compilation: Compilation

    def answer(self, session: "Session") -> Inspection:
        from tritonbench_attn.compiler.dry_call import inspect_backend

        session.restart_timeouts()
        found = inspect_backend(session, self.problem, self.compilation)
        session.require_revision_in(self.compilation.backend)
        return found


@dataclass
class Inspected:
    backends: Sequence[str] = ()
    environment: Environment | None = None
    kernels: list[Figures] = field(default_factory=list)  # each distinct one of each backend
    listings: list[dict[str, str]] = field(default_factory=list)  # in the same order
    failures: dict[str, list[str]] = field(default_factory=dict)  # by backend
    _seen: set[tuple[str, str, str]] = field(default_factory=set)

    def add(self, backend: str, new: Inspection) -> None:
        """Adds the kernels that the backend's earlier cases did not launch."""
        for kernel, listings in zip(new.kernels, new.listings, strict=True):
            key = backend, kernel["hash"], (kernel.get("before") or kernel)["hash"]
            if key not in self._seen:
                self._seen.add(key)
                self.kernels.append(kernel)
                self.listings.append(listings)


def inspect(
    config: Config,
    targets: Sequence[Target],
    make_workers: Callable[[Config], Workers] = Workers,
    *,
    problems: Sequence[Problem] = (),
    all_configs: bool = True,
    with_listings: bool = False,
) -> Inspected:
    """Compiles for each target. The default problems are the workload's, at a GPU's sizes."""
    if importlib.util.find_spec("triton") is None:
        raise RunError("inspect needs triton 3.6 or later, which runs on Linux: pip install triton")
    found = Inspected()
    for target in targets:  # a library may ask which GPU it has as it is imported
        with _workers_for(config, target, make_workers) as workers:
            only = config.only or (() if workers.own() else (DEFAULT_BACKEND,))
            selection = select(workers.backends, (), only=only, kernels=workers.own())
            found.backends, found.environment = selection.backends, workers.environment
            olds = workers.paired(selection).olds
            cases = problems or workers.problems(selection.backends, with_gpu_sizes=True)
            with progress(len(selection.backends) * len(cases)) as advance:
                for backend, problem in itertools.product(selection.backends, cases):
                    request = Compilation(backend, target, all_configs, with_listings)
                    new = _compile(workers, request, problem, found.failures)
                    if backend in olds:
                        request = Compilation(olds[backend], target, all_configs, False)
                        old = _compile(workers, request, problem, found.failures)
                        new.kernels = with_before(new.kernels, old.kernels)
                    found.add(backend, new)
                    advance(f"{backend} for {target.name}")
    return found


@contextlib.contextmanager
def _workers_for(
    config: Config, target: Target, make_workers: Callable[[Config], Workers]
) -> Iterator[Workers]:
    """Starts workers on a virtual GPU, or on the CPU if this machine cannot have one."""
    if lack := virtual_gpu.runtime.lack():
        warn(f"the virtual GPU needs {lack}; so host code gets CPU tensors")
    device, arch = ("cpu", None) if lack else (None, target.name)
    compiling = dataclasses.replace(config, device=device, arch=arch, interpret=False)
    with make_workers(compiling) as workers:
        workers.load()
        yield workers


def _compile(
    workers: Workers, request: Compilation, problem: Problem, failures: dict[str, list[str]]
) -> Inspection:
    """Has a worker compile one backend for one problem, and adds any failure to `failures`."""
    title = f"{request.backend} for {request.target.name}, {problem.mode} {problem.case.id}"
    log(f"compiling {title}")
    try:
        found = workers.of(request.backend).ask(Inspect(problem, request))
    except WorkerLost as lost:
        found = Inspection(failure=lost.reason.text)
    if found.failure:
        how_far = "it stopped" if found.kernels else "no Triton kernel was compiled"
        failures.setdefault(request.backend, []).append(f"{title}: {how_far}: {found.failure}")
    return found
