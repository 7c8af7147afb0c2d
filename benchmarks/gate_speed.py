"""The gate's time at the default level, and the reference's memory. Run it from the checkout.

    python benchmarks/gate_speed.py [pytorch] [triton] [virtual] [memory]

It exits 1 if a target is missed. Time is judged in CPU seconds on one thread, which other work on
the machine does not inflate; the wall clock is shown beside it.
"""

import functools
import os
import resource
import subprocess
import sys
import tempfile
import time

import psutil

GATES = {  # the flags, and the target in seconds
    "pytorch": (["--kernel", "tests.gate.honest:tiled_64"], 30),
    "triton": (["--only", "triton_flash"], 180),
}
VIRTUAL_TARGET = 1.5  # times what triton_flash takes on the CPU
TOKENS, MEMORY_TARGET = 16384, 1.5e9


@functools.cache
def cpu_seconds(*flags: str) -> float:
    before, started = _cpu_seconds_of_children(), time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "tritonbench_attn", "check", *flags]
        subprocess.run(
            [*command, "--save", f"{folder}/rows.jsonl"],
            env=os.environ | {"OMP_NUM_THREADS": "1"},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            check=True,
        )
    cpu, wall = _cpu_seconds_of_children() - before, time.monotonic() - started
    print(f"check {' '.join(flags)}: {cpu:.0f} CPU s, {wall:.0f} s wall")
    return cpu


def time_gate(name: str) -> bool:
    flags, target = GATES[name]
    seconds = cpu_seconds("--device", "cpu", *flags)
    print(f"  the target is {target} CPU s")
    return seconds <= target


def time_virtual_gpu() -> bool:
    flags, _ = GATES["triton"]
    ratio = cpu_seconds("--arch", "sm_90", *flags) / cpu_seconds("--device", "cpu", *flags)
    print(f"  the virtual GPU takes {ratio:.2f} times as long; the target is {VIRTUAL_TARGET}")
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


def _cpu_seconds_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


if __name__ == "__main__":
    others = {"virtual": time_virtual_gpu, "memory": measure_memory}
    parts = sys.argv[1:] or [*GATES, *others]
    met = [time_gate(part) if part in GATES else others[part]() for part in parts]
    sys.exit(0 if all(met) else 1)
