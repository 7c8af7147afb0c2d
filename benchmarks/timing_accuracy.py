"""How small a difference the sampler can see, on a quiet and on a busy CPU.

A real attention kernel is timed against itself, and against itself made 5% slower, by the sampler,
timer and estimates that `run` uses. The usual method, each side in turn, is measured beside them.
Then `run` itself times the kernel against itself in two processes, as it does two users' kernels.
"""

import argparse
import contextlib
import math
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

from tritonbench_attn import Case, benchmark
from tritonbench_attn.bench.sampler import Policy, Sampler, Series
from tritonbench_attn.bench.timers import WallTimer
from tritonbench_attn.hardware.devices import open_device
from tritonbench_attn.hardware.interface import Call
from tritonbench_attn.results.intervals import Estimate, speedup_of

DEVICE = open_device("cpu")
Q, K, V = torch.randn(3, 1, 4, 128, 64)


def kernel() -> object:
    return scaled_dot_product_attention(Q, K, V)


def five_percent_slower() -> object:
    started = time.perf_counter()
    out = kernel()
    until = started + 1.05 * (time.perf_counter() - started)
    while time.perf_counter() < until:
        pass
    return out


def shuffled(candidate: Call) -> tuple[Estimate, int]:
    """The candidate's speedup over `kernel`, and the rounds that it took."""
    base, other = (Series(WallTimer(DEVICE, call).sample) for call in (kernel, candidate))
    Sampler(Policy(), DEVICE.now_ms).run({"base": base, "other": other}, "base")
    return speedup_of(other.times, base.times), len(other.times)


def back_to_back(rounds: int) -> float:
    timer = WallTimer(DEVICE, kernel)
    first, second = (statistics.median(timer.sample().ms for _ in range(rounds)) for _ in "ab")
    return first / second


@contextlib.contextmanager
def busy_cores() -> Iterator[None]:
    command = [sys.executable, "-c", "while True: pass"]
    hogs = [subprocess.Popen(command) for _ in range(os.cpu_count() or 1)]
    try:
        yield
    finally:
        for hog in hogs:
            hog.kill()
            hog.wait()


def p95_error(ratios: list[float]) -> float:
    return 100 * float(np.percentile([abs(ratio - 1) for ratio in ratios], 95))


def against_itself(label: str, trials: int, target: float) -> bool:
    estimates, naive = [], []
    for _ in range(trials):
        estimate, rounds = shuffled(kernel)
        estimates.append(estimate)
        naive.append(back_to_back(rounds))
    error = p95_error([estimate.value for estimate in estimates])
    covered = sum(bool(e.interval and e.interval[0] <= 1 <= e.interval[1]) for e in estimates)
    print(
        f"{label}: p95 error {error:.2f}% (target {target}%), "
        f"back to back {p95_error(naive):.2f}%; "
        f"the interval covers 1.0 in {covered} of {trials} (target 90%)",
        flush=True,
    )
    return error <= target and covered >= 0.9 * trials


def planted_slowdown(trials: int) -> bool:
    """Found means that `--max-slowdown 2` would fail it."""
    intervals = [shuffled(five_percent_slower)[0].interval for _ in range(trials)]
    found = sum(bool(interval and interval[1] < 1 / 1.02) for interval in intervals)
    print(f"a planted 5% slowdown is found in {found} of {trials} (target 95%)", flush=True)
    return found >= 0.95 * trials


def in_two_processes(trials: int) -> bool:
    """Every fourth trial has a new pair of processes, as each pair may have a bias of its own."""
    spec = "torch.nn.functional:scaled_dot_product_attention"
    batch, heads, length, dim = Q.shape
    sizes = {"batch": batch, "n_heads": heads, "seq_len": length, "d_head": dim}
    cases = [Case.of(**sizes, dtype="fp32", scale=scale) for scale in (0.1, 0.11, 0.12, 0.13)]
    repeats = math.ceil(trials / len(cases))
    frame = benchmark(f"a={spec}", f"b={spec}", cases=cases, repeats=repeats, device="cpu")
    rows = frame[frame["backend"] == "b"]
    error = p95_error(list(rows["speedup"]))
    covered = ((rows["speedup_low"] <= 1) & (rows["speedup_high"] >= 1)).sum()
    print(
        f"two processes: p95 error {error:.2f}% (target 2%); "
        f"the interval covers 1.0 in {covered} of {len(rows)} (target 95%)",
        flush=True,
    )
    return error <= 2 and covered >= 0.95 * len(rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=100)
    trials = parser.parse_args().trials
    print(f"CPU timings, {torch.get_num_threads()} threads")
    met = [against_itself("quiet", trials, 1), planted_slowdown(trials), in_two_processes(trials)]
    with busy_cores():
        met.append(against_itself("busy", trials, 3))
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
