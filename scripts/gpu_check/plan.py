"""The steps, in order: timings, then what only hardware can show, then the rest."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from tritonbench_attn.gate.catalog import usual_probes
from tritonbench_attn.results.records import Environment

PROGRAM = (sys.executable, "-m", "tritonbench_attn")
OURS = ("triton_flash", "triton_flash_tma", "triton_decode")
_FLEX = "flex_attention"
_PYTEST = (sys.executable, "-m", "pytest", "-v", "--tb=short", "-p", "no:cacheprovider")
_ONE_WORKER = ("--jobs", "1")  # for steps that already run side by side on every core
_HARDWARE_PROBES = ("stream", "race", "unwritten")
_PREFILL = "--batch 4 --n-heads 16 --d-head 128 --causal"
_FIRST_LENGTH, _OTHER_LENGTHS = 4096, (1024, 16384)
_TIMER_TESTS = ("tests/bench", "tests/hardware")
_OTHER_TESTS = ("tests/emulator/virtual_gpu", "tests/operators", "tests/gate")
_MOST_AT_ONCE = 16  # each process holds a CUDA context, and tensors of its own
_REHEARSED_ARCH = "sm_90"


@dataclass(frozen=True)
class Machine:
    environment: Environment
    unavailable: dict[str, str | None]  # for each backend, why it cannot run
    cores: int
    linear: frozenset[str] = frozenset()  # the backends of linear attention

    @property
    def has_gpu(self) -> bool:
        return bool(self.environment["device_type"] != "cpu")


@dataclass(frozen=True)
class Step:
    name: str
    command: tuple[str, ...]
    kind: str  # "warm-up", "sweep", "gate" or "test"
    backends: tuple[str, ...] = ()  # those that it gates
    environment: dict[str, str] = field(default_factory=dict)

    @property
    def saves_rows(self) -> bool:
        return self.kind != "test"


@dataclass(frozen=True)
class Stage:
    steps: Sequence[Step]
    at_once: int = 1  # a step that measures time must have the GPU to itself
    most_of_the_time: float = 1
    prepares_for: Sequence[Step] | None = None  # once these are done, it is not needed


@dataclass(frozen=True)
class Sweep:
    name: str
    backends: tuple[str, ...]  # the baseline first
    flags: str
    lengths: tuple[int, ...] = ()

    def workload(self, lengths: Sequence[int]) -> list[str]:
        if not lengths:
            return self.flags.split()
        return [*self.flags.split(), "--seq-len", ",".join(map(str, lengths))]


def stages(machine: Machine) -> list[Stage]:
    at_once = 1 if machine.environment["exclusive"] else min(machine.cores, _MOST_AT_ONCE)
    ours = [name for name in OURS if name == OURS[0] or not machine.unavailable[name]]
    libraries = [n for n, reason in machine.unavailable.items() if not reason and n not in OURS]
    linear = [name for name in libraries if name in machine.linear and machine.has_gpu]
    libraries = [name for name in libraries if name not in machine.linear]
    probes = [p for p in usual_probes() if p not in (*_HARDWARE_PROBES, "offsets")]
    linear_probes = [p for p in usual_probes("linear") if p != "offsets"]
    if not machine.has_gpu:
        ours, libraries, probes = ours[:1], ["aten"], probes[:1]
    # flex takes an hour to compile for every probe, so it comes last.
    quick = [name for name in libraries if name != _FLEX]
    timers = _tests(machine, "timers", _TIMER_TESTS, 4 if machine.has_gpu else 1)
    do_bench = Step("do_bench", (sys.executable, "benchmarks/against_do_bench.py"), "test")
    hardware = [
        *(_gate(machine, f"{name}-{p}", [name], [p]) for name in ours for p in _HARDWARE_PROBES),
        *(_gate(machine, f"{name}-hardware", [name], _HARDWARE_PROBES) for name in libraries),
    ]
    rest = [
        *(_gate(machine, f"{name}-{p}", [name], [p]) for name in ours for p in probes),
        *(_gate(machine, name, [name], probes) for name in quick),
        *(_gate(machine, name, [name], linear_probes) for name in linear),
        *_tests(machine, "cuda", _OTHER_TESTS, at_once),
        *(_gate(machine, f"{_FLEX}-{p}", [_FLEX], [p]) for p in probes if _FLEX in libraries),
    ]
    first, later = _first_sweeps(machine), _later_sweeps(machine)
    first_steps = [_timing(machine, sweep) for sweep in first]
    later_steps = [_timing(machine, sweep) for sweep in later]
    warm_ups = list(_warm_ups(machine, first, later))
    return [
        Stage(warm_ups, at_once, most_of_the_time=0.25, prepares_for=first_steps),
        Stage(first_steps),
        # Those that were cut short, or all of them if an earlier command did the first sweeps.
        Stage(warm_ups, at_once, most_of_the_time=0.25, prepares_for=later_steps),
        Stage(later_steps),
        Stage([do_bench, *timers], most_of_the_time=0.3),
        # Alone, as it takes tens of GiB.
        Stage(
            [_gate(machine, "offsets", [*ours, *quick, *linear], ["offsets"])],
            most_of_the_time=0.15,
        ),
        Stage([*hardware, *rest], at_once),
    ]


def _first_sweeps(machine: Machine) -> list[Sweep]:
    """Few cases, and nothing that is slow to compile, so that even a short command times these."""
    prefill = _available(machine, OURS[:2])
    if machine.has_gpu:
        sizes, caches, length = (
            _PREFILL,
            "--batch 32,128 --n-heads 32 --n-heads-kv 8",
            _FIRST_LENGTH,
        )
    else:
        sizes, caches, length = "--batch 1 --n-heads 2 --causal", "--batch 2", 64
    decode = f"--op decoding_attention {caches} --mode fwd_no_grad"
    return [
        Sweep("fwd", prefill, f"{sizes} --mode fwd", (length,)),
        Sweep("bwd", prefill, f"{sizes} --mode bwd", (length,)),
        Sweep("decode", _available(machine, OURS[2:]), decode),
    ]


def _later_sweeps(machine: Machine) -> list[Sweep]:
    if not machine.has_gpu:
        return []
    backends = _available(machine, [*OURS[:2], _FLEX])
    return [
        Sweep(f"{mode}-lengths", backends, f"{_PREFILL} --mode {mode}", _OTHER_LENGTHS)
        for mode in ("fwd", "bwd")
    ]


def _available(machine: Machine, names: Sequence[str]) -> tuple[str, ...]:
    """With torch's own kernels first."""
    wanted = ("sdpa_cudnn", "sdpa_flash", *names)
    return tuple(name for name in wanted if not machine.unavailable[name])


def _timing(machine: Machine, sweep: Sweep) -> Step:
    choice = ["--only", ",".join(sweep.backends), "--baseline", sweep.backends[0]]
    limits = ["--rep", "200" if machine.has_gpu else "5", "--timeout", "120"]
    command = (*PROGRAM, "run", *sweep.workload(sweep.lengths), *choice, *limits)
    return Step(f"sweep-{sweep.name}", command, "sweep")


def _warm_ups(machine: Machine, first: Sequence[Sweep], later: Sequence[Sweep]) -> Iterator[Step]:
    """A sweep compiles its first case on one core. These fill the caches first, side by side."""
    once = ["--nvtx"] if machine.has_gpu else ["--rep", "0"]

    def warm_up(title: str, name: str, workload: Sequence[str]) -> Step:
        command = (*PROGRAM, "run", *workload, "--only", name, "--no-check", *once)
        return Step(f"compile-{title}-{name}", (*command, *_ONE_WORKER), "warm-up")

    for sweep in first:  # our kernels for one length serve the others too
        for name in (name for name in sweep.backends if name in OURS):
            yield warm_up(sweep.name, name, sweep.workload(sweep.lengths))
    for sweep in (sweep for sweep in later if _FLEX in sweep.backends):
        for length in sweep.lengths:
            yield warm_up(f"{sweep.name}-{length}", _FLEX, sweep.workload([length]))


def _gate(machine: Machine, title: str, names: Sequence[str], probes: Sequence[str]) -> Step:
    flags = ["--only", ",".join(names), "--probe", ",".join(probes), "--timeout", "180"]
    flags += _ONE_WORKER
    flags += [] if machine.has_gpu else ["--arch", _REHEARSED_ARCH]
    return Step(f"gate-{title}", (*PROGRAM, "check", *flags), "gate", tuple(names))


def _tests(machine: Machine, title: str, paths: Sequence[str], shards: int) -> Iterator[Step]:
    """In shards, so that they can share the cores, and so that a cut loses only some."""
    marks, virtual = "(gpu or cuda) and not exhaustive", {}
    if not machine.has_gpu:
        marks, virtual = f"{marks} and not slow", {"TEST_ARCH": _REHEARSED_ARCH}
        if paths == _TIMER_TESTS:
            virtual["TEST_CLOCK"] = "1"
    for index in range(1, shards + 1):
        name = f"tests-{title}-{index}-of-{shards}"
        environment = {"TEST_SHARD": f"{index}/{shards}"}
        yield Step(name, (*_PYTEST, "-m", marks, *paths), "test", (), environment | virtual)
