"""The steps, in order: timings, then what only hardware can show, then the rest."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from tritonbench_attn.gate.catalog import USUAL

PROGRAM = (sys.executable, "-m", "tritonbench_attn")
OURS = ("triton_flash", "triton_flash_tma", "triton_decode")
_FLEX = "flex_attention"
_PYTEST = (sys.executable, "-m", "pytest", "-v", "--tb=short", "-p", "no:cacheprovider")
_HARDWARE_PROBES = ("stream", "race", "unwritten")
_LENGTHS = (4096, 16384, 1024)
_MOST_AT_ONCE = 16  # each process holds a CUDA context, and tensors of its own
_REHEARSED_ARCH = "sm_90"


@dataclass(frozen=True)
class Machine:
    environment: dict[str, Any]
    unavailable: dict[str, str | None]  # for each backend, why it cannot run
    cores: int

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


def stages(machine: Machine) -> list[Stage]:
    at_once = min(machine.cores, _MOST_AT_ONCE)
    ours = [name for name in OURS if name == OURS[0] or not machine.unavailable[name]]
    libraries = [n for n, reason in machine.unavailable.items() if not reason and n not in OURS]
    probes = [p for p in USUAL if p not in _HARDWARE_PROBES]
    if not machine.has_gpu:
        ours, libraries, probes = ours[:1], ["aten"], probes[:1]
    # flex takes an hour to compile for every probe, so it comes last.
    quick = [name for name in libraries if name != _FLEX]
    timers = _tests(
        machine, "timers", ["tests/timing", "tests/runner"], 4 if machine.has_gpu else 1
    )
    others = ["tests/kernels", "tests/backends", "tests/gate"] if machine.has_gpu else []
    do_bench = Step("do_bench", (sys.executable, "benchmarks/against_do_bench.py"), "test")
    hardware = [
        *(_gate(machine, f"{name}-{p}", [name], [p]) for name in ours for p in _HARDWARE_PROBES),
        *(_gate(machine, f"{name}-hardware", [name], _HARDWARE_PROBES) for name in libraries),
    ]
    rest = [
        *(_gate(machine, f"{name}-{p}", [name], [p]) for name in ours for p in probes),
        *(_gate(machine, name, [name], probes) for name in quick),
        *_tests(machine, "cuda", ["tests/virtual_gpu", *others], at_once),
        *(_gate(machine, f"{_FLEX}-{p}", [_FLEX], [p]) for p in probes if _FLEX in libraries),
    ]
    return [
        Stage(list(_warm_ups(machine)), at_once, most_of_the_time=0.25),
        Stage([_sweep(machine, name) for name in ("fwd", "bwd", "decode")]),
        Stage([do_bench, *timers], most_of_the_time=0.3),
        # Alone, as it takes tens of GiB.
        Stage([_gate(machine, "offsets", [*ours, *quick], ["offsets"])], most_of_the_time=0.15),
        Stage([*hardware, *rest], at_once),
    ]


def _workload(machine: Machine, sweep: str, lengths: Sequence[int] = _LENGTHS) -> list[str]:
    if sweep == "decode":
        sizes = "--batch 32,128 --n-heads 32 --n-heads-kv 8" if machine.has_gpu else "--batch 2"
        return f"--op decoding_attention {sizes}".split()
    sizes = f"--batch 4 --n-heads 16 --d-head 128 --seq-len {','.join(map(str, lengths))}"
    sizes = sizes if machine.has_gpu else "--batch 1 --n-heads 2 --seq-len 64"
    return f"{sizes} --causal --mode {sweep}".split()


def _swept(machine: Machine, sweep: str) -> list[str]:
    """The baseline first."""
    ours = OURS[2:] if sweep == "decode" else OURS[:2]
    flex = [_FLEX] if machine.has_gpu and sweep != "decode" else []
    names = ["sdpa_cudnn", "sdpa_flash", *ours, *flex]
    return [name for name in names if not machine.unavailable[name]]


def _sweep(machine: Machine, sweep: str) -> Step:
    names = _swept(machine, sweep)
    choice = ["--only", ",".join(names), "--baseline", names[0]]
    rep = ["--rep", "200" if machine.has_gpu else "5"]
    command = (*PROGRAM, "run", *_workload(machine, sweep), *choice, *rep, "--timeout", "180")
    return Step(f"sweep-{sweep}", command, "sweep")


def _warm_ups(machine: Machine) -> Iterator[Step]:
    """A sweep compiles on one core. These fill the caches on disk first, on all of them."""
    once = ["--nvtx"] if machine.has_gpu else ["--rep", "0"]
    for sweep in ("bwd", "fwd", "decode"):
        for name in (name for name in _swept(machine, sweep) if name in (*OURS, _FLEX)):
            # flex compiles for each length; our kernels serve all.
            for length in _LENGTHS if name == _FLEX else _LENGTHS[:1]:
                flags = [*_workload(machine, sweep, [length]), "--only", name, "--no-check", *once]
                yield Step(f"compile-{sweep}-{name}-{length}", (*PROGRAM, "run", *flags), "warm-up")


def _gate(machine: Machine, title: str, names: Sequence[str], probes: Sequence[str]) -> Step:
    flags = ["--only", ",".join(names), "--probe", ",".join(probes), "--timeout", "180"]
    flags += [] if machine.has_gpu else ["--arch", _REHEARSED_ARCH]
    return Step(f"gate-{title}", (*PROGRAM, "check", *flags), "gate", tuple(names))


def _tests(machine: Machine, title: str, paths: Sequence[str], shards: int) -> Iterator[Step]:
    """In shards, so that they can share the cores, and so that a cut loses only some."""
    marks = "(gpu or cuda) and not exhaustive" + ("" if machine.has_gpu else " and not slow")
    virtual = {} if machine.has_gpu else {"TEST_ARCH": _REHEARSED_ARCH}
    for index in range(1, shards + 1):
        name, environment = (
            f"tests-{title}-{index}-of-{shards}",
            {"TEST_SHARD": f"{index}/{shards}"},
        )
        yield Step(name, (*_PYTEST, "-m", marks, *paths), "test", (), environment | virtual)
