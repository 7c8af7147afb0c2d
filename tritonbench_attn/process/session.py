"""A worker's state: its device, the user's code in it, and each backend's time."""

import bdb
import contextlib
import dataclasses
import importlib
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from time import monotonic  # by name, so that a kernel cannot replace it
from types import ModuleType
from typing import NamedTuple

import torch

from tritonbench_attn.backends.backend import BACKENDS, BaseBackend
from tritonbench_attn.backends.plugins import (
    load_installed_plugins,
    load_kernel,
    origin_of,
)
from tritonbench_attn.config import Config
from tritonbench_attn.emulator import interpreter
from tritonbench_attn.emulator.virtual_gpu import computes_on_cpu, no_machine_code, runtime
from tritonbench_attn.errors import CaptureError, DebuggerWanted, MachineCodeError
from tritonbench_attn.hardware import nvml
from tritonbench_attn.hardware.devices import open_device
from tritonbench_attn.hardware.environment import describe_environment
from tritonbench_attn.hardware.memory import keep_freed_memory, limit_host_memory
from tritonbench_attn.hardware.switches import Defaults
from tritonbench_attn.launches import compiles
from tritonbench_attn.problem import Problem, digest
from tritonbench_attn.process.caller.exporting import is_exported, saved_function
from tritonbench_attn.process.exclusive_mode import INSTALLED, Sources
from tritonbench_attn.process.imports import Imports
from tritonbench_attn.process.protocol import Installed, Load, Loaded, Touch
from tritonbench_attn.process.watch import Watch
from tritonbench_attn.results.records import FILE
from tritonbench_attn.results.row import registered_name
from tritonbench_attn.user_code.links import as_typed, through_current_folder
from tritonbench_attn.user_code.loading import (
    allow_imports_from,
    is_file,
    load_module,
    name_and_target,
    portable_location,
    split_spec,
)
from tritonbench_attn.workloads.build import build_problems
from tritonbench_attn.workloads.operator import OPERATORS
from tritonbench_attn.workloads.rerun import with_whole_paths
from tritonbench_attn.workloads.workload import Workload

_IMPORT_SECONDS = 60  # a short --timeout is meant for kernels, not for loading their libraries


class Session:
    def __init__(self, config: Config, watch: Watch) -> None:
        self._timeout = config.timeout
        self._lossy = config.lossy
        self._defaults = config.defaults
        self._is_debugging = config.debug
        self._watch = watch
        self._pid = os.getpid()
        self._time_used: dict[str, float] = defaultdict(float)
        self._their_defaults = Defaults.current()
        self._imported_machine_code = False
        self._threads = torch.get_num_threads()
        self.is_healthy = True  # once false, the worker is replaced
        self.hardware = open_device(config.device)
        self.device = self.hardware.torch_device
        if computes_on_cpu(self.device) and config.interpret:  # `inspect` writes little of its own
            limit_host_memory()
        if self.device.type == "cpu":
            keep_freed_memory()
        # Unrepaired, an interpreter that the user switched on would be wrong, and would be timed.
        if config.interpret and (self.device.type == "cpu" or os.getenv("TRITON_INTERPRET") == "1"):
            interpreter.enable()
        # For each backend that has had Triton compile a kernel for a real GPU, its architecture.
        self.compiled_for: dict[str, str] = {}
        if not computes_on_cpu(self.device):
            compiles.listen()
        # A compiled backward that reuses its saved tensors' memory could run only once.
        importlib.import_module("torch._functorch.config").donated_buffer = False  # type: ignore[attr-defined]
        if config.defaults:  # so that a command works in every folder of the project
            allow_imports_from(Path(config.defaults["file"]).parent)
        self._checkout = config.checkout
        self._guard = config.checkout.guard() if config.checkout else None
        self.imports = Imports()
        self.warnings = load_installed_plugins()
        self._sources = Sources() if nvml.is_exclusive(self.device) else None
        self._source_of: dict[str, str] = {}  # each of the user's backends
        if self._guard:
            self._guard.start()
        for backend in BACKENDS.values():
            self.imports.add_own(getattr(backend.function, "__module__", None) or "")

    def backend(self, name: str) -> BaseBackend:
        """Returns the backend that a row's name stands for."""
        suffix = self._checkout.suffix if self._checkout else ""
        return BACKENDS[registered_name(name).removesuffix(suffix)]

    def describe(self) -> Installed:
        environment = describe_environment(self.device, self._defaults)
        return Installed(environment, _families(BACKENDS), self.warnings)

    def new_touches(self) -> frozenset[Touch]:
        return self._guard.new_touches() if self._guard else frozenset()

    def build_problems(self, workload: Workload, *, with_gpu_sizes: bool) -> list[Problem]:
        on_cpu = computes_on_cpu(self.device) and not with_gpu_sizes
        problems = build_problems(workload, on_cpu=on_cpu)
        return list(map(with_whole_paths, problems)) if self._guard else problems

    def check_imports(self) -> None:
        """Raises UsageError if a backend may have got another file's or another revision's code."""
        if self._sources:
            self._sources.require_distinct_modules()
        if self._guard:
            self._guard.check()

    def require_revision_in(self, backend: str) -> None:
        """With --against, requires that a called backend has used its revision's code."""
        if self._guard:
            file = origin_of(self.backend(backend)).rpartition(":")[0] or os.devnull
            self._guard.require_use(self.backend(backend).name, file)

    def load(self, request: Load) -> Loaded:
        """Imports a --kernel or a --plugin, and reports what it registered."""
        name, function, location = None, None, request.spec
        if request.is_kernel:
            name, target = name_and_target(request.spec)
            location, function = split_spec(target)
        source = self._guard.source_of(location) if self._guard else location
        whole = str(Path(source).expanduser().resolve()) if is_file(source) else source

        backends_before = set(BACKENDS)
        operators_before = len(OPERATORS)
        refusals_before = runtime.refusals()
        with self._users_code(location, whole, max(self._timeout, _IMPORT_SECONDS)):
            module = load_module(source)
            kernel = load_kernel(_spec(name, source, function)) if function else None
        self._imported_machine_code |= runtime.refusals() != refusals_before
        added = [each for each in BACKENDS if each not in backends_before]
        has_operators = len(OPERATORS) > operators_before
        self._adopt(added, whole)
        if self._sources and not (kernel or added or has_operators):  # it is there to set things up
            self._sources.apply_to_all()
        self.imports.add_own(module.__name__)

        if is_exported(module):
            origin = _origin_of_exported(module, location, function)
        else:
            origin = _Origin(location, function, self._portable(location, source), _file_of(module))
        flag = "--kernel" if kernel else "--plugin"
        return Loaded(
            location=origin.location,
            flag=(flag, _spec(name, origin.portable, origin.function)) if origin.portable else (),
            kernel=kernel,
            backends={each: origin_of(BACKENDS[each]) for each in added},
            families=_families(added),
            identity=origin.identity(),
            has_operators=has_operators,
        )

    def _adopt(self, backends: Sequence[str], source: str) -> None:
        """Notes where the user's backends are from, and gives them what --lossy declares."""
        for name in backends:
            self._source_of[name] = source
            if self._lossy:
                BACKENDS[name] = dataclasses.replace(BACKENDS[name], lossy=self._lossy)

    def _portable(self, location: str, source: str) -> str:
        """Returns a location for a rerun from any folder."""
        portable = portable_location(source)
        if not self._checkout:
            return portable
        # A rerun with --against has to pass through the same links.
        return str(as_typed(location)) if is_file(location) else through_current_folder(portable)

    @contextlib.contextmanager
    def running(self, backend: str) -> Iterator[None]:
        """Surrounds a call of a backend."""
        if self._imported_machine_code:  # it may have chosen a fallback for good
            raise MachineCodeError("what it ran when it was imported")
        with self.blaming(backend):
            yield

    @contextlib.contextmanager
    def blaming(self, backend: str, least_seconds: float = 0) -> Iterator[None]:
        """Charges the block's time to a backend, and blames it for a crash in there.

        The device is synchronised on the way out, as a GPU reports faults late.
        """
        started = monotonic()
        source = self._source_of.get(self.backend(backend).name, INSTALLED)
        with self._users_code(backend, source, max(self.time_left(backend), least_seconds)):
            try:
                with no_machine_code():
                    yield
                self.hardware.synchronize()
            except BaseException as error:
                if isinstance(error, CaptureError) or isinstance(error.__cause__, CaptureError):
                    self.is_healthy = False
                self.is_healthy = self.is_healthy and self.hardware.is_usable()
                raise
            finally:
                self._time_used[backend] += monotonic() - started
                if architecture := compiles.take_architecture():
                    self.compiled_for[backend] = architecture

    @contextlib.contextmanager
    def one_thread(self) -> Iterator[None]:
        """Keeps torch to one thread inside the block, as the other cores may have workers too."""
        before = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(before)

    def changed_threads(self) -> list[str]:
        """Returns a warning if this process no longer has the header's number of threads."""
        now = torch.get_num_threads()
        if self.device.type != "cpu" or now == self._threads:
            return []
        return [f"it was timed on {now} thread(s), not on the run's {self._threads}"]

    def time_left(self, backend: str) -> float:
        return self._timeout - self._time_used[backend]

    def restart_timeouts(self) -> None:
        self._time_used.clear()

    def exit_if_forked(self) -> None:
        """Ends a child that a kernel forked, which must not go on as the worker."""
        if os.getpid() != self._pid:
            os._exit(0)

    @contextlib.contextmanager
    def _users_code(self, name: str, source: str, seconds: float) -> Iterator[None]:
        ours = Defaults.current()
        self._their_defaults.apply()
        if self._sources:
            self._sources.switch_to(source)
        self._watch.set(name, monotonic() + seconds)
        watching = self._guard.watching() if self._guard else contextlib.nullcontext()
        try:
            with torch.enable_grad(), watching:
                yield
        except bdb.BdbQuit:
            raise (KeyboardInterrupt if self._is_debugging else DebuggerWanted)(name) from None
        except KeyboardInterrupt as error:
            if self._is_debugging:
                raise
            # A real Ctrl-C goes to the parent alone.
            raise RuntimeError("it raised KeyboardInterrupt") from error
        finally:
            self.exit_if_forked()
            self._watch.clear()
            self._their_defaults = Defaults.current()
            ours.apply()


def _families(backends: Iterable[str]) -> dict[str, str]:
    return {name: BACKENDS[name].family for name in backends}


def _file_of(module: ModuleType) -> Path | None:
    file = getattr(module, "__file__", None)  # a built-in module has none
    return Path(file) if file else None


class _Origin(NamedTuple):
    """Where a loaded --kernel or --plugin is from."""

    location: str  # as the user gave it
    function: str | None
    portable: str | None  # the location that a rerun loads; None if no command can
    file: Path | None

    def identity(self) -> dict[str, str]:
        identity = {"the function": self.function} if self.function else {}
        if self.file:
            with contextlib.suppress(OSError):
                identity[FILE] = digest(self.file.read_bytes())
        return identity


def _origin_of_exported(module: ModuleType, location: str, function: str | None) -> _Origin:
    """Finds the origin of a Python caller's function. Only its file's version can be rerun."""
    if not module.RERUN_SPEC:
        return _Origin(location, function, None, saved_function(Path(location)))
    location, function = split_spec(module.RERUN_SPEC)
    if is_file(location):
        return _Origin(location, function, location, Path(location))
    return _Origin(location, function, portable_location(location), _file_of(load_module(location)))


def _spec(name: str | None, location: str, function: str | None) -> str:
    """Joins the parts of `[NAME=]location[:function]`."""
    target = f"{location}:{function}" if function else location
    return f"{name}={target}" if name else target
