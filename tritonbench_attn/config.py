"""What each command is asked to do. Every option of `run` and `check` is declared here, once.

options.py says what a declaration gives. The options that choose cases are in `Workload`.
"""

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from tritonbench_attn.backends.backend import LOSSY
from tritonbench_attn.backends.plugins import has_installed_plugins
from tritonbench_attn.errors import UsageError
from tritonbench_attn.family import DEFAULT_FAMILY, family_named
from tritonbench_attn.files import RUNS_FOLDER, require_writable
from tritonbench_attn.hardware.host import default_jobs
from tritonbench_attn.launches.configs import parse_config
from tritonbench_attn.launches.targets import TARGETS, require_virtual_device, virtual_architecture
from tritonbench_attn.options import (
    Flags,
    as_texts,
    as_words,
    flags_of,
    names,
    one_item,
    one_of,
    option,
    options_of,
    positive,
    read_options,
    unknown_flag,
)
from tritonbench_attn.results.records import UsedDefaults
from tritonbench_attn.user_code.loading import kernel_location
from tritonbench_attn.workloads.case_options import CASE_FLAGS
from tritonbench_attn.workloads.workload import Workload

if TYPE_CHECKING:
    from tritonbench_attn.revisions.git import Checkout

PROGRAM = "tritonbench-attn"
DEFAULT_TIMEOUT = 600.0
DEFAULT_BASELINE = family_named(DEFAULT_FAMILY).baseline
DEFAULT_RIVAL = "sdpa"  # what a user would call if they had no kernel of their own
DEFAULT_THRESHOLD = 5.0  # percent
TIMERS = ("events", "cudagraph", "profiler", "wall")
LEVELS = ("quick", "default", "full")
_TRACES = str(RUNS_FOLDER / "traces")
_MAX_DEVICES = 64
_VIRTUAL_GPUS = ", ".join(name for name, target in TARGETS.items() if target.is_nvidia)

_amount = positive(float, or_zero=True)
# An option is part of every rerun command unless it says otherwise. A rerun selects its own backend
# and its own case, and measures just that.
_selecting = functools.partial(option, group="backends", is_in_reruns=False)
_backends = functools.partial(option, group="backends")
_method = functools.partial(option, group="measuring", is_fixed_by_resume=True)
_measuring = functools.partial(option, group="measuring", is_in_reruns=False)
_sweeps = functools.partial(option, group="sweeps", is_in_reruns=False)
_theirs = functools.partial(option, group="tritonbench's spellings")
_gate = functools.partial(option, group="gate")


def _seed(text: str) -> int:
    if (value := positive(int, or_zero=True)(text)) >= 2**32:
        raise UsageError("expected a seed below 2^32")
    return value


def _shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,6})/(\d{1,6})", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise UsageError(f"expected K/N with K from 1 to N, not {text!r}")
    return int(match[1]), int(match[2])


def _devices(text: str) -> tuple[str, ...]:
    """Reads `0-3`, `0,2`, or whole device names. A bare index is of the default accelerator."""
    devices: list[str] = []
    for part in names(text):
        if span := re.fullmatch(r"(\d{1,3})(?:-(\d{1,3}))?", part):
            indices = range(int(span[1]), int(span[2] or span[1]) + 1)
            if not 0 < len(indices) <= _MAX_DEVICES:
                raise UsageError(f"{part!r} is not a range of devices")
            devices += map(str, indices)
        else:
            devices.append(part)
    return tuple(devices)


@dataclass(frozen=True, kw_only=True)
class Config:
    """Which backends run, on which device, and on which cases."""

    # A worker imports these before any of the user's code, which could tamper with what they use.
    worker_modules: ClassVar[tuple[str, ...]] = ()

    only: tuple[str, ...] = _selecting(
        (),
        "just these backends; this also tries a fwd_only one's backward",
        names,
        metavar="A,B",
        adds_up=True,
    )
    skip: tuple[str, ...] = _selecting(
        (), "leave these backends out", names, metavar="A,B", adds_up=True
    )
    kernels: tuple[str, ...] = _selecting(
        (),
        "your attention function; also package.module:function",
        one_item,
        flag="--kernel",
        metavar="FILE.py:FUNC",
        takes_a_path=True,
        adds_up=True,
    )
    plugins: tuple[str, ...] = _selecting(
        (),
        "a file or module that registers backends or operators; repeatable",
        one_item,
        flag="--plugin",
        metavar="FILE.py",
        takes_a_path=True,
        adds_up=True,
    )
    device: str | None = _selecting(
        None,
        "cpu, cuda, cuda:N or xpu (default: the accelerator, else the CPU)",
        str,
        aliases=("-d",),
        metavar="DEVICE",
    )
    arch: str | None = _backends(
        None,
        f"use a virtual GPU, for verdicts and no times: {_VIRTUAL_GPUS}",
        virtual_architecture,
        metavar="GPU",
    )
    lossy: str | None = _backends(
        None,
        f"your kernel rounds its operands to {' or '.join(LOSSY)} inside",
        one_of("format", LOSSY),
        metavar="FORMAT",
        needs=("--kernel", "--plugin"),
        is_fixed_by_resume=True,
    )
    timeout: float = _backends(
        DEFAULT_TIMEOUT,
        f"the time limit of one backend on one case or trial (default: {DEFAULT_TIMEOUT:g})",
        positive(float),
        metavar="SECONDS",
    )
    seed: int = _backends(
        0,
        "the seed of the inputs, and of the gate's generated cases (default: 0)",
        _seed,
        metavar="N",
        is_fixed_by_resume=True,
    )
    configs: tuple[str, ...] = _backends(
        (),
        "have Triton's autotuners take this configuration; repeatable",
        lambda text: (parse_config(text),),
        flag="--config",
        metavar="[KERNEL:]NAME=VALUE,...",
        adds_up=True,
        is_fixed_by_resume=True,
    )
    jobs: int | None = _backends(
        None,
        "workers for the gate's trials, or on a real GPU for compiling ahead "
        "(default: as many as the cores and the memory allow)",
        positive(int),
        metavar="N",
        is_in_reruns=False,
    )
    save: Path | None = _selecting(
        None,
        "a new results file (default: in results/runs/)",
        Path,
        metavar="FILE",
        takes_a_path=True,
        is_for_shards=False,
    )
    no_defaults: bool = _backends(False, f"ignore the table [tool.{PROGRAM}] of pyproject.toml")

    # The rest are not options.
    workload: Workload = field(default_factory=Workload)
    against: str | None = None  # a git revision, at which the user's backends are loaded too
    checkout: "Checkout | None" = None  # where their code comes from, if not from where it lies
    debug: bool = False  # the backends run in this process
    interpret: bool = True  # on a CPU, Triton kernels run in the interpreter
    import_path: tuple[str, ...] = ()  # a Python caller's sys.path
    command_line: tuple[str, ...] = ()  # for the results file
    defaults: UsedDefaults | None = field(default=None, compare=False)  # of pyproject.toml
    flags: Flags = field(default_factory=dict, compare=False)  # from which it was made

    @classmethod
    def from_flags(cls, flags: Flags, **others: Any) -> Self:
        """Reads and checks a config. `others` are fields that are not options."""
        options = options_of(cls)
        _refuse_unknown(flags, [*flags_of(options), *flags_of(options_of(Workload)), *CASE_FLAGS])
        values = read_options(options, flags)
        workload = Workload.from_flags(flags, flags_of(options))
        config = cls(**values, **others, workload=workload, flags=flags)
        config.validate()
        return config

    def validate(self) -> None:
        """Raises UsageError for a conflict that no single declaration can state."""
        if self.arch:
            require_virtual_device(self.device)

    @property
    def most_workers(self) -> int:
        """How many workers may share the work of one backend."""
        return 1 if self.debug else self.jobs or default_jobs()

    @property
    def locations(self) -> list[str]:
        """The files and modules that hold the user's backends."""
        return [*self.plugins, *map(kernel_location, self.kernels)]

    def worker_environment(self) -> Mapping[str, str]:
        return {} if self.interpret else {"TRITON_INTERPRET": "0"}

    def rerun_flags(self) -> list[str]:
        """Returns what a rerun needs besides its backend, its case and its device."""
        flags = {
            declared.flag: as_texts(getattr(self, name))
            for name, declared in options_of(type(self)).items()
            if declared.is_in_reruns and getattr(self, name) != declared.default
        }
        return as_words(flags)


@dataclass(frozen=True, kw_only=True)
class RunConfig(Config):
    worker_modules: ClassVar[tuple[str, ...]] = ("tritonbench_attn.bench.measurement",)

    baseline: str | None = _measuring(
        None, f"what speedups are against (default: {DEFAULT_BASELINE})", str, metavar="NAME"
    )
    max_slowdown: float | None = _measuring(
        None,
        "exit 1 if a backend is, beyond doubt, this much slower than --baseline, or than at "
        f"--against (there by default {DEFAULT_THRESHOLD:g})",
        _amount,
        metavar="PCT",
        needs=("--baseline", "--against"),
        is_for_shards=False,
    )
    against: str | None = _measuring(
        None,
        "compare your kernels with themselves at a git revision",
        str,
        metavar="REF",
        excludes=("--baseline", "--resume", "--slurm", "--nvtx", "--each-config", "--no-check"),
    )
    minutes: float = _measuring(
        1.0,
        "with --against, repeat undecided cases for this long (default: 1)",
        _amount,
        metavar="N",
        needs=("--against",),
    )
    no_check: bool = _method(False, "time without checking accuracy", excludes=("--rtol", "--atol"))
    rtol: float | None = _theirs(
        None,
        "add an element-wise test to the budget",
        _amount,
        metavar="X",
        is_fixed_by_resume=True,
    )
    atol: float | None = _theirs(
        None, "that test's absolute part", _amount, metavar="X", is_fixed_by_resume=True
    )
    timer: str | None = _method(
        None,
        f"{', '.join(TIMERS)} (default: events on a GPU, wall on a CPU)",
        one_of("timer", TIMERS),
        metavar="NAME",
        shorthands={"--cudagraph": "cudagraph"},
    )
    warm_cache: bool = _method(False, "do not flush L2 before each sample")
    warmup: float | None = _method(
        None,
        "warm each backend up for this long (default: until its times settle)",
        _amount,
        metavar="MS",
        is_fixed_by_resume=False,
    )
    rep: float | None = _method(
        None,
        "time each backend for this long (default: until precise, at most 1000)",
        _amount,
        metavar="MS",
        is_fixed_by_resume=False,
    )
    # A verdict on speed needs the shared rounds that cancel drift.
    sleep: float = _method(
        0.0,
        "time each backend alone, after this long idle, rather than in shared rounds",
        _amount,
        metavar="SECONDS",
        excludes=("--against", "--max-slowdown"),
    )
    max_autotune: bool = _theirs(False, "let flex_attention tune longer", is_fixed_by_resume=True)
    repeats: int = _measuring(
        1, "run the whole sweep N times, each in fresh workers", positive(int), metavar="N"
    )
    each_config: bool = _method(
        False, "add a row for each autotuner configuration", is_in_reruns=False
    )
    metrics: tuple[str, ...] = _measuring(
        (), "columns, some of which cost extra calls; see `list`", names, metavar="A,B"
    )
    profile: Path | None = _measuring(
        None,
        f"write a Chrome trace of each row (default: {_TRACES})",
        Path,
        metavar="FOLDER",
        takes_a_path=True,
        when_bare=_TRACES,
    )
    nvtx: bool = _measuring(
        False,
        "time nothing; run once inside NVTX ranges, for ncu",
        excludes=("--profile", "--max-slowdown", "--timer"),
    )

    resume: Path | None = _sweeps(
        None, "run only what this results file lacks", Path, metavar="FILE", takes_a_path=True
    )
    devices: tuple[str, ...] = _sweeps(
        (), "spread cases over these local GPUs", _devices, metavar="0-3", excludes=("--device",)
    )
    shard: tuple[int, int] | None = _sweeps(
        None, "run the K-th of N parts, K from 1", _shard, metavar="K/N"
    )
    slurm: int | None = _sweeps(
        None,
        "submit N shards to Slurm and wait for them; --save then names a new folder",
        positive(int),
        metavar="N",
        when_bare="1",
        excludes=("--shard", "--resume"),
        is_for_shards=False,
    )
    slurm_options: tuple[str, ...] = _sweeps(
        (),
        "an sbatch option, such as partition=h100; repeatable",
        one_item,
        flag="--slurm-option",
        metavar="NAME=VALUE",
        adds_up=True,
        needs=("--slurm",),
        is_for_shards=False,
    )
    exit_on_exception: bool = _theirs(False, "stop at the first error", is_in_reruns=False)
    only_match_mode: str = _theirs(
        "exact",
        "exact, or prefix-with-baseline",
        one_of("mode", ("exact", "prefix-with-baseline")),
        metavar="MODE",
        is_in_reruns=False,
    )

    # What `benchmark()` was given: names or specs, in order. Unlike `only`, it forces no backward.
    chosen: tuple[str, ...] = _selecting((), None, one_item, adds_up=True)

    runs_quick_gate: bool = True  # with --against; off where the whole gate has just run
    is_timed: bool = True  # off for a kernel that is unchanged since --against

    def validate(self) -> None:
        super().validate()
        if self.resume and self.save and self.resume.resolve() != self.save.resolve():
            raise UsageError("--resume appends to its own file: --save cannot name another")
        if self.profile:
            require_writable(self.profile)
        if not self.arch:
            return
        for device in self.devices:
            require_virtual_device(device)
        for flag in (
            "--timer",
            "--cudagraph",
            "--max-slowdown",
            "--profile",
            "--nvtx",
            "--no-check",
        ):
            if flag in self.flags:
                raise no_times_with_arch(flag)

    @property
    def threshold(self) -> float:
        """With `against`, the smallest change in time that matters, in percent."""
        return DEFAULT_THRESHOLD if self.max_slowdown is None else self.max_slowdown

    @property
    def tolerance(self) -> tuple[float, float] | None:
        if self.rtol is None and self.atol is None:
            return None
        return self.rtol or 0.0, self.atol or 0.0

    @property
    def trace_folder(self) -> Path | None:
        return self.profile or (Path(_TRACES) if "trace" in self.metrics else None)

    def worker_environment(self) -> Mapping[str, str]:
        return {"TRITONBENCH_ATTN_MAX_AUTOTUNE": "1"} if self.max_autotune else {}

    def shard_flags(self) -> list[str]:
        """Returns its flags without those that act on the rows of the whole sweep."""
        left_out = [each.flag for each in options_of(type(self)).values() if not each.is_for_shards]
        return as_words({flag: texts for flag, texts in self.flags.items() if flag not in left_out})


@dataclass(frozen=True, kw_only=True)
class CheckConfig(Config):
    """The workload's dtypes and modes narrow the probes. Any other part of it gives cases."""

    worker_modules: ClassVar[tuple[str, ...]] = ("tritonbench_attn.gate.worker_side",)

    probes: tuple[str, ...] = _gate(
        (),
        "just these probes",
        names,
        flag="--probe",
        metavar="A,B",
        adds_up=True,
        is_in_reruns=False,
    )
    skipped_probes: tuple[str, ...] = _gate(
        (),
        "leave these probes out",
        names,
        flag="--skip-probe",
        metavar="A,B",
        adds_up=True,
        is_in_reruns=False,
    )
    waivers: str | None = _gate(
        None,
        "known failures, with reasons, that do not fail the gate",
        str,
        metavar="FILE",
        takes_a_path=True,
        is_in_reruns=False,
    )
    trial: int | None = _gate(
        None, "just this trial of one --probe", positive(int), metavar="N", is_in_reruns=False
    )
    level: str = _gate(
        "default",
        "quick, for after each edit; default, the merge gate; or full, which adds slow trials",
        one_of("level", LEVELS),
        metavar="LEVEL",
    )
    minutes: float = _gate(
        0.0,
        "after the usual trials, try newly generated ones for this long",
        positive(float),
        metavar="N",
        is_in_reruns=False,
    )
    strict: bool = _gate(False, "exit 1 on `imprecise`, and on undefined loads, too")
    batch_invariant: bool = _gate(
        False,
        "also require the same bits alone or in any batch, and decoded or prefilled",
        is_in_reruns=False,
    )
    fail_fast: bool = _gate(False, "stop at the first failure", is_in_reruns=False)
    against: str | None = _gate(
        None,
        "sort failures into new, fixed, and known at this git revision; only new ones fail",
        str,
        metavar="REF",
        is_in_reruns=False,
    )
    dump: Path | None = _gate(
        None,
        "write each cause's tensors, and a script that reproduces it, in this folder",
        Path,
        metavar="DIR",
        takes_a_path=True,
        is_in_reruns=False,
    )
    debug: bool = _gate(
        False,
        "run in this process, so that breakpoint() works; stop at the first failure, "
        "in pdb if it is an exception",
        excludes=("--jobs", "--against", "--timeout"),
        is_in_reruns=False,
    )

    shrink: bool = True  # off where nobody would read the smallest case

    def validate(self) -> None:
        super().validate()
        if self.dump:
            require_writable(self.dump)

    @property
    def stops_at_a_failure(self) -> bool:
        return self.fail_fast or self.debug

    def worker_environment(self) -> Mapping[str, str]:
        # The interpreter's tiles are small, and the other cores may have workers too.
        return {**super().worker_environment(), "OPENBLAS_NUM_THREADS": "1"}


def no_times_with_arch(flag: str) -> UsageError:
    return UsageError(
        f"--arch and {flag} cannot be combined: a virtual GPU gives verdicts, and no times"
    )


def config_flags(configs: Iterable[str]) -> list[str]:
    return [word for name in configs for word in ("--config", name)]


def _refuse_unknown(flags: Flags, known: Sequence[str]) -> None:
    """Lets unknown flags through if --op may be a plugin's, as only a worker can tell those."""
    unknown_flags = [flag for flag in flags if flag not in known]
    if not unknown_flags:
        return
    if "--op" not in flags or not (
        "--plugin" in flags or "--kernel" in flags or has_installed_plugins()
    ):
        raise unknown_flag(unknown_flags[0], known)
