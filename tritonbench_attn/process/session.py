"""A worker's state: its device, the user's code in it, and each backend's time."""

import contextlib
import dataclasses
import importlib
import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from time import monotonic  # by name, so that a kernel cannot replace it
from types import ModuleType

import torch

from tritonbench_attn.backends.backend import BACKENDS, Backend
from tritonbench_attn.backends.plugins import (
    load_installed_plugins,
    load_kernel,
    origin_of,
)
from tritonbench_attn.bench.plan import registered_name
from tritonbench_attn.config import Config
from tritonbench_attn.emulator import interpreter
from tritonbench_attn.emulator.virtual_gpu import computes_on_cpu, no_machine_code, runtime
from tritonbench_attn.errors import CaptureError, MachineCodeError, UsageError
from tritonbench_attn.families.softmax.case import digest
from tritonbench_attn.hardware import nvml
from tritonbench_attn.hardware.devices import open_device
from tritonbench_attn.hardware.memory import keep_freed_memory, limit_host_memory
from tritonbench_attn.hardware.switches import Defaults
from tritonbench_attn.process.caller.exporting import is_exported, saved_function
from tritonbench_attn.process.exclusive_mode import INSTALLED, Sources
from tritonbench_attn.process.imports import Imports
from tritonbench_attn.process.protocol import FILE, Load, Loaded
from tritonbench_attn.process.watch import Watch
from tritonbench_attn.revisions.git import Checkout
from tritonbench_attn.revisions.old_code import Guard
from tritonbench_attn.user_code.links import as_typed, follow, through_current_folder
from tritonbench_attn.user_code.loading import (
    is_file,
    kernel_location,
    load_module,
    portable_location,
    split_spec,
)
from tritonbench_attn.workloads.operator import OPERATORS

_IMPORT_SECONDS = 60  # a short --timeout is meant for kernels, not for loading their libraries


class Session:
    def __init__(self, config: Config, watch: Watch) -> None:
        self._timeout, self._watch, self._pid = config.timeout, watch, os.getpid()
        self._time_used: dict[str, float] = defaultdict(float)
        self._their_defaults, self._lossy = Defaults.current(), config.lossy
        self._imported_machine_code, self._threads = False, torch.get_num_threads()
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
        # A compiled backward that reuses its saved tensors' memory could run only once.
        importlib.import_module("torch._functorch.config").donated_buffer = False  # type: ignore[attr-defined]
        self._checkout = config.checkout
        self._old_folder = _current_folder_in(config.checkout) if config.checkout else None
        self.guard = Guard(config.checkout) if config.checkout else None
        self.imports = Imports()
        self.warnings = load_installed_plugins()
        self._sources = Sources() if nvml.is_exclusive(self.device) else None
        self._source_of: dict[str, str] = {}  # each of the user's backends
        if self.guard:
            self.guard.start()
        for backend in BACKENDS.values():
            self.imports.add_own(getattr(backend.function, "__module__", None) or "")

    def backend(self, name: str) -> Backend:
        """That of a row's name."""
        suffix = self._checkout.suffix if self._checkout else ""
        return BACKENDS[registered_name(name).removesuffix(suffix)]

    def require_distinct_modules(self) -> None:
        """Raises UsageError if a backend may have been given a module of another file's."""
        if self._sources:
            self._sources.require_distinct_modules()

    def require_revision_in(self, backend: str) -> None:
        """Once it has been called."""
        if self.guard:
            file = origin_of(self.backend(backend)).rpartition(":")[0] or os.devnull
            self.guard.require_use(self.backend(backend).name, file)

    def load(self, request: Load) -> Loaded:
        location = kernel_location(request.spec) if request.is_kernel else request.spec
        start = request.spec.rindex(f"{location}:") if request.is_kernel else 0
        before, after = request.spec[:start], request.spec[start + len(location) :]
        source = self._in_checkout(location)
        backends, operators, refusals = set(BACKENDS), len(OPERATORS), runtime.refusals()
        whole = str(Path(source).expanduser().resolve()) if is_file(source) else source
        with self._users_code(location, whole, max(self._timeout, _IMPORT_SECONDS)):
            module = load_module(source)
            kernel = load_kernel(before + source + after) if request.is_kernel else None
        self._imported_machine_code |= runtime.refusals() != refusals
        added, has_operators = BACKENDS.keys() - backends, len(OPERATORS) > operators
        self._source_of |= dict.fromkeys(added, whole)
        if self._sources and not (kernel or added or has_operators):  # it is there to set things up
            self._sources.apply_to_all()
        for name in added if self._lossy else ():
            BACKENDS[name] = dataclasses.replace(BACKENDS[name], lossy=self._lossy)
        self.imports.add_own(module.__name__)
        file = saved_function(Path(source)) if is_exported(module) else _file_of(module)
        portable: str | None = None
        if not is_exported(module):
            portable = self._portable(location, source)
        elif module.RERUN_SPEC:  # it is its file's function, with the caller's caches
            location, function = split_spec(module.RERUN_SPEC)
            portable = location if is_file(location) else portable_location(location)
            after = f":{function}"
            file = Path(location) if is_file(location) else _file_of(load_module(location))
        identity = {"the function": after.removeprefix(":")} if kernel else {}
        if file:
            with contextlib.suppress(OSError):
                identity[FILE] = digest(file.read_bytes())
        flag = "--kernel" if kernel else "--plugin"
        return Loaded(
            location=location,
            flag=(flag, before + portable + after) if portable else (),
            kernel=kernel,
            backends={name: origin_of(BACKENDS[name]) for name in BACKENDS if name not in backends},
            identity=identity,
            has_operators=has_operators,
        )

    def _portable(self, location: str, source: str) -> str:
        """For a rerun from any folder. One with --against has to pass through the same links."""
        portable = portable_location(source)
        if not self._checkout:
            return portable
        return str(as_typed(location)) if is_file(location) else through_current_folder(portable)

    def _in_checkout(self, location: str) -> str:
        if not (self._checkout and self._checkout.commit and is_file(location)):
            return location
        moved = self._checkout.moved(location)
        if moved and not moved.exists():
            tree = self._checkout.work_tree
            if links := [link for link in follow(location).links if link.is_relative_to(tree)]:
                raise UsageError(
                    f"there is no {location}. Today the link {links[0]} leads to it, but each "
                    "revision follows its own links"
                )
            raise UsageError(
                f"there is no {location}. To use today's wrapper around the old code, keep it "
                "outside the repository"
            )
        return str(self._checkout.resolve(location))

    @contextlib.contextmanager
    def running(self, backend: str) -> Iterator[None]:
        """Call a backend."""
        if self._imported_machine_code:  # it may have chosen a fallback for good
            raise MachineCodeError("what it ran when it was imported")
        with self.blaming(backend):
            yield

    @contextlib.contextmanager
    def blaming(self, backend: str) -> Iterator[None]:
        """A crash in here is the backend's, and so is the time. Its declarations run in here too.

        The device is synchronised on the way out, as a GPU reports faults late.
        """
        started = monotonic()
        source = self._source_of.get(self.backend(backend).name, INSTALLED)
        with self._users_code(backend, source, self.time_left(backend)):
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

    def changed_threads(self) -> list[str]:
        """A warning if the header's number of CPU threads no longer holds in this process."""
        now = torch.get_num_threads()
        if self.device.type != "cpu" or now == self._threads:
            return []
        return [f"it was timed on {now} thread(s), not on the run's {self._threads}"]

    def time_left(self, backend: str) -> float:
        return self._timeout - self._time_used[backend]

    def restart_timeouts(self) -> None:
        self._time_used.clear()

    def exit_if_forked(self) -> None:
        """A child that a kernel forked, and did not end, must not go on as the worker."""
        if os.getpid() != self._pid:
            os._exit(0)

    @contextlib.contextmanager
    def _users_code(self, name: str, source: str, seconds: float) -> Iterator[None]:
        ours = Defaults.current()
        self._their_defaults.apply()
        if self._sources:
            self._sources.switch_to(source)
        self._watch.set(name, monotonic() + seconds)
        watching = self.guard.watching() if self.guard else contextlib.nullcontext()
        try:
            with torch.enable_grad(), self._their_folder(), watching:
                yield
        except KeyboardInterrupt as error:  # a real Ctrl-C goes to the parent alone
            raise RuntimeError("it raised KeyboardInterrupt") from error
        finally:
            self.exit_if_forked()
            self._watch.clear()
            self._their_defaults = Defaults.current()
            ours.apply()

    def _their_folder(self) -> contextlib.AbstractContextManager[None]:
        """A file that old code opens by a relative path has to be old too."""
        return contextlib.chdir(self._old_folder) if self._old_folder else contextlib.nullcontext()


def _file_of(module: ModuleType) -> Path | None:
    file = getattr(module, "__file__", None)  # a built-in module has none
    return Path(file) if file else None


def _current_folder_in(checkout: Checkout) -> Path | None:
    """What stands for the current folder at that revision. None if it stands for itself."""
    folder = checkout.moved(".")
    if folder and folder.is_relative_to(checkout.folder) and not folder.exists():
        folder.mkdir(parents=True, exist_ok=True)  # git holds no empty folder
    if folder and not folder.is_dir():
        raise UsageError(f"at {checkout.label}, {as_typed('.')} is not a folder")
    return folder
