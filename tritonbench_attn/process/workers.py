"""The workers on one device, and which of them holds each backend.

Each --kernel and each --plugin gets a process of its own, so that none can meet another's modules
or torch switches. The installed backends share one. A GPU in exclusive mode allows only one in all.
"""

import contextlib
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Self

from tritonbench_attn.backends.selection import Selection
from tritonbench_attn.config import PROGRAM, Config
from tritonbench_attn.errors import EXCLUSIVE_MODE, GpuTakenError, UsageError, warn
from tritonbench_attn.family import DEFAULT_FAMILY
from tritonbench_attn.problem import Problem
from tritonbench_attn.process.compile_ahead import CompileAhead
from tritonbench_attn.process.local_worker import LocalWorker
from tritonbench_attn.process.pool import ParallelPool, Pool
from tritonbench_attn.process.protocol import (
    BuildProblems,
    Describe,
    Installed,
    Load,
    Loaded,
    SuitWorkload,
)
from tritonbench_attn.process.supervisor import Worker
from tritonbench_attn.progress import log
from tritonbench_attn.results.records import Code
from tritonbench_attn.results.row import registered_name
from tritonbench_attn.user_code.loading import name_and_target

if TYPE_CHECKING:
    from tritonbench_attn.revisions.git import Checkout

_INSTALLED = "the installed backends"


class _LoadedFile(NamedTuple):
    """A --kernel or a --plugin, and the worker that has loaded it."""

    worker: Worker
    request: Load
    loaded: Loaded


class Workers:
    """The workers on one device. Entering starts them, and `load` waits until they are ready."""

    revision: "Checkout | None" = None  # of the old selves of its backends, if it holds any

    def __init__(self, config: Config, *, runs_installed: bool = False) -> None:
        self._config, self._runs_installed = config, runs_installed
        self.shared = Worker(config)  # of the installed backends; started when it is first needed
        if config.debug:
            self.shared = LocalWorker(config)
        self._plugins = {spec: self._own_worker() for spec in config.plugins}
        self._kernels = {spec: self._own_worker() for spec in config.kernels}
        self._all = [*self._plugins.values(), *self._kernels.values(), self.shared]
        self._early_twins: dict[Worker, list[Worker]] = {}
        self._homes: dict[str, Worker] = {}
        self._sources: dict[str, Loaded] = {}  # of each user's backend
        self._shared_flags: list[tuple[str, ...]] = []
        self.kernels: dict[str, str] = {}  # the backend of each --kernel
        self.plugin_backends: list[str] = []
        self._other_files: Code = {}  # the plugins that hold no backend

    def __enter__(self) -> Self:
        for worker in self._all:
            if self._runs_installed or worker is not self.shared:
                worker.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def backends(self) -> dict[str, str]:
        """Each backend, with its family."""
        own = {name: loaded.families[name] for name, loaded in self._sources.items()}
        return self.installed_backends | own

    def own(self) -> list[str]:
        """Returns the user's backends, which take part unless --only leaves them out."""
        if self.kernels or self._config.only:
            return list(self.kernels.values())
        family = self._config.workload.family
        of_the_family = [name for name in self.plugin_backends if self.backends[name] == family]
        return of_the_family if of_the_family and family != DEFAULT_FAMILY else self.plugin_backends

    @property
    def definitions(self) -> dict[str, str]:
        """The file and line of each of the user's backends."""
        return {name: loaded.backends[name] for name, loaded in self._sources.items()}

    def is_unchanged(self, backend: str) -> bool:
        """Whether a backend has so far loaded only what its old self has, byte for byte."""
        return False

    def paired(self, selection: Selection) -> Selection:
        """Adds the old selves of the backends. Only the workers of --against have any."""
        return selection

    def of(self, backend: str) -> Worker:
        return self._homes[registered_name(backend)]

    def start_twins(self, count: int) -> None:
        """Has twins of the first worker import torch while it does, for its pool to take over."""
        twins = self._early_twins[self._all[0]] = [self._all[0].twin() for _ in range(count)]
        for twin in twins:
            twin.start(opens_device=False)  # a real GPU will want none of them

    def pool(self, backend: str, jobs: int) -> Pool:
        """Returns up to `jobs` workers that hold a backend. A real GPU is never shared."""
        worker = self.of(backend)
        if jobs == 1 or self.has_real_gpu:
            self._close_early_twins()
            return Pool(worker)
        twins = self._early_twins.pop(worker, [])
        twins += [worker.twin() for _ in range(jobs - 1 - len(twins))]
        return ParallelPool(worker, twins)

    def compile_ahead(self, backend: str, jobs: int) -> CompileAhead | None:
        """Returns what can compile a backend's Triton kernels on other cores, for a real GPU."""
        if jobs == 1 or not self.has_real_gpu:
            return None
        return CompileAhead(self.of(backend), jobs)

    @property
    def has_real_gpu(self) -> bool:
        return self.environment["device_type"] != "cpu" and not self.environment["virtual"]

    def kernel_spec(self, backend: str) -> str | None:
        """Returns `location:function` for the backend of a --kernel, to load from any folder."""
        loaded = self._sources.get(backend)
        if loaded is None or loaded.kernel != backend or not loaded.flag:
            return None
        return name_and_target(loaded.flag[1])[1]

    def load(self) -> None:
        self.first = self.shared if self._runs_installed else self._all[0]  # it knows the device
        installed = self._describe()
        self.environment = installed.environment
        self.installed_backends = installed.backends
        for warning in installed.warnings:
            warn(warning)
        self._homes = dict.fromkeys(installed.backends, self.shared)
        files = [*self._load_plugins(), *self._load_kernels()]
        for _, _, loaded in files:
            if not (loaded.backends or loaded.kernel):
                self._other_files[loaded.location] = loaded.identity
        self.planner = self._planner([file for file in files if file.loaded.has_operators])

    def problems(self, named: Sequence[str], *, with_gpu_sizes: bool = False) -> list[Problem]:
        """Lists the workload's problems. The backends that the user named fill in its defaults."""
        workload = self._config.workload
        named = [name for name in named if name in self._homes]
        suited = [self.of(name).ask(SuitWorkload(name, workload)) for name in named] or [workload]
        problems: dict[Problem, None] = {}
        for index, each in enumerate(suited):
            if each not in suited[:index]:
                problems |= dict.fromkeys(self.planner.ask(BuildProblems(each, with_gpu_sizes)))
        families = {self.backends[name] for name in named}
        taken = [problem for problem in problems if problem.case.family in families]
        if taken and len(taken) < len(problems):
            log(f"note: the backends compute {taken[0].case.family} attention, so only that runs")
        return taken or list(problems)

    def rerun_command(
        self, command: str, backend: str, *more: str, settings: Config | None = None
    ) -> tuple[str, ...]:
        """Returns a command that loads this backend from any folder, with the config's flags.

        It is empty if no command can.
        """
        own = [self._sources[backend].flag] if backend in self._sources else []
        if not all(own):
            return ()
        loads = dict.fromkeys([*self._shared_flags, *self._operator_flags, *own])
        flags = [*itertools.chain(*loads), *(settings or self._config).rerun_flags()]
        return (PROGRAM, command, *flags, "--device", self.environment["device"], *more)

    def code(self, backends: Sequence[str]) -> Code:
        """Returns what the workers of these backends have imported so far."""
        code = dict(self._other_files)
        for name in map(registered_name, backends):
            source, imported = self._sources.get(name), dict(self.of(name).imported)
            code[name if source else _INSTALLED] = imported | (source.identity if source else {})
        return code

    def keep_only(self, backends: Sequence[str]) -> None:
        """Stops the processes that these backends do not need, to free their memory."""
        needed = [self.planner, *map(self.of, backends)]
        for worker in self._all:
            if worker not in needed:
                worker.stop()
        files = {self._sources[n].location if n in self._sources else None for n in backends}
        if self.environment["exclusive"] and len(files) > 1:
            warn(
                f"{self.environment['device']} is in {EXCLUSIVE_MODE} mode, so all backends share "
                "one process, and one that patches a module affects the others"
            )

    def restart(self, backends: Sequence[str]) -> None:
        running = [worker for worker in dict.fromkeys(map(self.of, backends)) if worker.is_running]
        for worker in running:
            worker.stop()
        for worker in running:
            worker.start()

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for worker in self._all:
                stack.callback(worker.close)
            stack.callback(self._close_early_twins)

    def _close_early_twins(self) -> None:
        for twin in itertools.chain(*self._early_twins.values()):
            twin.close()
        self._early_twins.clear()

    def _own_worker(self) -> Worker:
        """Returns the worker for a --kernel or a --plugin. With --debug all are this process."""
        return self.shared if self._config.debug else Worker(self._config)

    def _describe(self) -> Installed:
        try:
            installed = self.first.ask(Describe())
        except GpuTakenError:  # perhaps by one of the others, which started at the same time
            self._use_one_process()
            return self.first.ask(Describe())
        if installed.environment["exclusive"]:
            self._use_one_process()
        return installed

    def _use_one_process(self) -> None:
        for worker in self._all:
            if worker is not self.first:
                worker.close()
        self._plugins = dict.fromkeys(self._plugins, self.first)
        self._kernels = dict.fromkeys(self._kernels, self.first)
        self.shared, self._all = self.first, [self.first]

    def _load_plugins(self) -> list[_LoadedFile]:
        found, others = [], list(self._all)
        for spec, worker in self._plugins.items():
            others = [other for other in others if other is not worker]
            request = Load(spec, is_kernel=False)
            loaded = worker.load(request)
            found.append(_LoadedFile(worker, request, loaded))
            for name in loaded.backends:
                if self._add(name, worker, loaded):
                    self.plugin_backends.append(name)
            if not (loaded.backends or loaded.has_operators):  # it is there to set things up
                self._shared_flags.append(loaded.flag)
                for other in others:
                    other.load_later(request)
        return found

    def _load_kernels(self) -> list[_LoadedFile]:
        found = []
        for spec, worker in self._kernels.items():
            request = Load(spec, is_kernel=True)
            loaded = worker.load(request)
            assert loaded.kernel is not None
            found.append(_LoadedFile(worker, request, loaded))
            if loaded.kernel in loaded.backends:  # else it is an installed backend's function
                self._add(loaded.kernel, worker, loaded)
            self.kernels[spec] = loaded.kernel
        # What else their files register can be named too, unless two files use one name.
        for worker, _, loaded in found:
            for name in (name for name in loaded.backends if name not in self._homes):
                origins = {file.loaded.backends.get(name) for file in found} - {None}
                if len(origins) == 1:
                    self._add(name, worker, loaded)
        return found

    def _add(self, name: str, worker: Worker, loaded: Loaded) -> bool:
        """Gives a backend its worker. Returns False if this very function already has one."""
        if name not in self._homes:
            self._homes[name], self._sources[name] = worker, loaded
            return True
        if name not in self._sources or self._sources[name].backends[name] != loaded.backends[name]:
            hint = ": give this one another name with --kernel NAME=..." if loaded.kernel else ""
            raise UsageError(f"there is already a backend named {name!r}{hint}")
        return False

    def _planner(self, with_operators: list[_LoadedFile]) -> Worker:
        """Returns a worker that knows every operator: a new one, if no other has them all."""
        files = list({file.loaded.digest: file for file in with_operators}.values())
        self._operator_flags = [file.loaded.flag for file in files]
        if not files:
            return self.first
        if len({file.worker for file in files}) == 1:
            return files[0].worker
        planner = Worker(self._config)
        self._all.append(planner)
        for file in files:
            planner.load_later(file.request)
        return planner
