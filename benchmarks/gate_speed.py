"""The gate's time at the quick and default levels, and the reference's memory.

    python benchmarks/gate_speed.py [quick] [default] [scaling] [virtual] [memory]

It exits 1 if a target is missed. Run it from the checkout, on an idle machine: it reads the wall
clock, and the targets are for 2 cores. Triton's cache starts empty, as it is after an edit.
"""

import functools
import os
import resource
import subprocess
import sys
import tempfile
import time

import psutil

KERNELS = {
    "a PyTorch kernel": ("--kernel", "tests.gate.honest:tiled_64"),
    "triton_flash": ("--only", "triton_flash"),
}
TARGETS = {"quick": (6, 12), "default": (15, 70)}  # seconds, for each of those
SCALING_TARGET = 1.8  # of 2 cores over 1
VIRTUAL_TARGET = 1.5  # times what triton_flash takes on the CPU
TOKENS, MEMORY_TARGET = 16384, 1.5e9


@functools.cache
def seconds(flags: tuple[str, ...], level: str, cores: int = 2, arch: str | None = None) -> float:
    allowed = sorted(os.sched_getaffinity(0))[:cores]
    device = ["--arch", arch] if arch else ["--device", "cpu"]
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "tritonbench_attn", "check", *flags, *device]
        started = time.monotonic()
        subprocess.run(
            [*command, "--level", level, "--save", f"{folder}/rows.jsonl"],
            env=os.environ | {"TRITON_CACHE_DIR": folder},
            preexec_fn=lambda: os.sched_setaffinity(0, allowed),
            capture_output=True,
            check=True,
        )
        return time.monotonic() - started


def time_level(level: str) -> bool:
    is_met = True
    for (name, flags), target in zip(KERNELS.items(), TARGETS[level], strict=True):
        wall = seconds(flags, level)
        print(f"{level}, {name}: {wall:.1f} s; the target is {target}", flush=True)
        is_met &= wall <= target
    return is_met


def time_scaling() -> bool:
    is_met = True
    for name, flags in KERNELS.items():
        one, two = seconds(flags, "default", cores=1), seconds(flags, "default")
        print(
            f"default, {name}: {one:.1f} s on 1 core, so 2 are {one / two:.2f} times as fast; "
            f"the target is {SCALING_TARGET}",
            flush=True,
        )
        is_met &= one / two >= SCALING_TARGET
    return is_met


def time_virtual_gpu() -> bool:
    flags = KERNELS["triton_flash"]
    ratio = seconds(flags, "default", arch="sm_90") / seconds(flags, "default")
    print(f"the virtual GPU takes {ratio:.2f} times as long; the target is {VIRTUAL_TARGET}")
    return ratio <= VIRTUAL_TARGET


def measure_memory() -> bool:
    from tritonbench_attn.families.softmax.accuracy.oracle import Oracle
    from tritonbench_attn.families.softmax.accuracy.sample import Sample
    from tritonbench_attn.families.softmax.case import Case
    from tritonbench_attn.families.softmax.inputs import make_inputs

    before = psutil.Process().memory_info().rss
    for tokens in (TOKENS // 4, TOKENS):  # the peak never falls, so the shorter goes first
        inputs = make_inputs(Case.of(batch=1, n_heads=1, seq_len=tokens, d_head=64), "cpu")
        Oracle(inputs, backward=True, sample=Sample.everything(inputs.case))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
        print(f"reference and budgets, both passes, {tokens} tokens: {peak / 1e9:.2f} GB more")
    return bool(peak <= MEMORY_TARGET)


if __name__ == "__main__":
    others = {"scaling": time_scaling, "virtual": time_virtual_gpu, "memory": measure_memory}
    parts = sys.argv[1:] or [*TARGETS, *others]
    met = [time_level(part) if part in TARGETS else others[part]() for part in parts]
    sys.exit(0 if all(met) else 1)
