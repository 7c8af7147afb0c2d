"""What a command is asked to do. The command line and the Python API both build these."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from tritonbench_attn.bench.sampler import Policy
from tritonbench_attn.revisions.git import Checkout
from tritonbench_attn.user_code.loading import kernel_location
from tritonbench_attn.workloads.workload import Workload

PROGRAM = "tritonbench-attn"
DEFAULT_TIMEOUT = 600.0
DEFAULT_BASELINE = "aten"
DEFAULT_RIVAL = "sdpa"  # what a user would call if they had no kernel of their own
DEFAULT_THRESHOLD = 5.0  # percent
DEFAULT_MINUTES = 1.0


@dataclass(frozen=True, kw_only=True)
class Config:
    """Which backends, on which device, and on which cases."""

    workload: Workload = field(default_factory=Workload)
    only: tuple[str, ...] = ()
    skip: tuple[str, ...] = ()
    plugins: tuple[str, ...] = ()
    kernels: tuple[str, ...] = ()
    device: str | None = None  # None: the accelerator that torch finds, else the CPU
    arch: str | None = None  # of a virtual GPU to use, in place of any real one
    lossy: str | None = None  # declared for the user's own backends
    configs: tuple[str, ...] = ()  # which Triton's autotuners are to take
    against: str | None = None  # a git revision, at which the user's backends are loaded too
    checkout: Checkout | None = None  # where their code comes from, if not from where it lies
    timeout: float = DEFAULT_TIMEOUT  # seconds, for one backend on one case
    seed: int = 0
    save: Path | None = None
    interpret: bool = True  # on a CPU, Triton kernels run in the interpreter
    import_path: tuple[str, ...] = ()  # a Python caller's sys.path
    command_line: tuple[str, ...] = ()  # for the results file

    @property
    def locations(self) -> list[str]:
        """The files and modules that hold the user's backends."""
        return [*self.plugins, *map(kernel_location, self.kernels)]

    def worker_environment(self) -> Mapping[str, str]:
        return {} if self.interpret else {"TRITON_INTERPRET": "0"}

    def rerun_flags(self) -> list[str]:
        """What a rerun needs besides its backend, its case and its device."""
        timeout = None if self.timeout == DEFAULT_TIMEOUT else self.timeout
        flags = _flags(arch=self.arch, lossy=self.lossy, timeout=timeout, seed=self.seed or None)
        return flags + config_flags(self.configs)


@dataclass(frozen=True, kw_only=True)
class RunConfig(Config):
    baseline: str | None = None  # None: the default, for which another backend may stand in
    # Names or specs of backends that run, in this order. Unlike `only`, it forces no backward.
    chosen: tuple[str, ...] = ()
    matches_prefixes: bool = False  # `only` holds the starts of names, as in tritonbench
    check: bool = True
    rtol: float | None = None  # these two add a test on top of the error budget
    atol: float | None = None
    max_slowdown: float | None = None  # percent
    minutes: float = DEFAULT_MINUTES  # with `against`, for repeats of what is undecided

    timer: str | None = None  # None: events on a GPU, the wall clock on a CPU
    cold_cache: bool = True
    policy: Policy = field(default_factory=Policy)
    max_autotune: bool = False
    each_config: bool = False
    metrics: tuple[str, ...] = ()  # wall_time and repeatable cost extra calls
    trace_folder: Path | None = None
    nvtx: bool = False  # run once for an outside profiler, and time nothing

    repeats: int = 1
    devices: tuple[str, ...] = ()  # in place of `device`, to share the cases out
    shard: tuple[int, int] | None = None
    resume: bool = False  # `save` holds rows already
    stops_at_error: bool = False
    slurm_shards: int | None = None
    slurm_options: tuple[str, ...] = ()

    @property
    def threshold(self) -> float:
        """With `against`, the smallest change in time that matters, in percent."""
        return DEFAULT_THRESHOLD if self.max_slowdown is None else self.max_slowdown

    @property
    def tolerance(self) -> tuple[float, float] | None:
        if self.rtol is None and self.atol is None:
            return None
        return self.rtol or 0.0, self.atol or 0.0

    def worker_environment(self) -> Mapping[str, str]:
        return {"TRITONBENCH_ATTN_MAX_AUTOTUNE": "1"} if self.max_autotune else {}

    def rerun_flags(self) -> list[str]:
        return super().rerun_flags() + _flags(
            no_check=not self.check,
            rtol=self.rtol,
            atol=self.atol,
            timer=self.timer,
            warm_cache=not self.cold_cache,
            warmup=self.policy.warmup_ms,
            rep=self.policy.rep_ms,
            sleep=self.policy.sleep_s or None,
            max_autotune=self.max_autotune,
        )


@dataclass(frozen=True, kw_only=True)
class CheckConfig(Config):
    """The workload's dtypes and modes narrow the probes; any other part of it gives cases."""

    probes: tuple[str, ...] = ()  # empty: those of the level
    skipped_probes: tuple[str, ...] = ()
    waivers: str | None = None  # a file
    trial: int | None = None  # of the one probe; the workload's cases then replace its own
    level: str = "default"
    minutes: float = 0.0  # of further generated trials, for each kernel
    strict: bool = False
    batch_invariant: bool = False  # claimed for every backend that is checked
    fail_fast: bool = False
    shrink: bool = True

    def rerun_flags(self) -> list[str]:
        level = None if self.level == "default" else self.level
        return super().rerun_flags() + _flags(level=level, strict=self.strict)


def config_flags(configs: Iterable[str]) -> list[str]:
    return [word for name in configs for word in ("--config", name)]


def _flags(**values: object) -> list[str]:
    words = []
    for name, value in values.items():
        if value is not None and value is not False:
            text = str(value).removesuffix(".0")
            words += [f"--{name.replace('_', '-')}", *[text] * (value is not True)]
    return words
