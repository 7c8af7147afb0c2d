"""How often `run --against` cries wolf on an unchanged kernel, and finds one that is 10% slower.

    python benchmarks/against_detection.py [--threads 1,2] [--spinners 0,2] [--trials 20]

Each trial is the whole command, on two small cases, in a real git repository. The kernel computes
the same attention ten times, and eleven when it is slowed. Spinners keep that many cores busy.
"""

import argparse
import contextlib
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tabulate import tabulate

SWEEP = "--batch 1 --n-heads 2 --d-head 64 --seq-len 64,128 --dtype fp32"
KERNEL = """
import torch
from helper import CALLS

def attention(q, k, v):
    for _ in range(CALLS):
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v)
    return out
"""
MAX_ALARMS, MIN_FOUND, MAX_SECONDS = 1 / 40, 19 / 20, 20


class Outcome(NamedTuple):
    code: int
    seconds: float


def commit_the_kernel(folder: Path) -> None:
    (folder / "kernel.py").write_text(KERNEL)
    (folder / "helper.py").write_text("CALLS = 10\n")
    git = ["git", "-c", "user.name=benchmark", "-c", "user.email=benchmark@example.com"]
    for command in ("init -q", "add .", "commit -q -m kernel"):
        subprocess.run([*git, *command.split()], cwd=folder, check=True)


def trial(folder: Path, calls: int, threads: int, device: str) -> Outcome:
    (folder / "helper.py").write_text(f"CALLS = {calls}  # edited\n")
    flags = f"--kernel kernel.py:attention {SWEEP} --against HEAD --device {device}"
    start = time.monotonic()
    done = subprocess.run(
        [sys.executable, "-m", "tritonbench_attn", *flags.split()],
        cwd=folder,
        env=os.environ | {"OMP_NUM_THREADS": str(threads)},
        capture_output=True,
        text=True,
    )
    seconds, conclusion = time.monotonic() - start, done.stdout.rstrip().rpartition("\n")[2]
    if not any(word in conclusion for word in ("same", "slower", "faster", "undecided")):
        sys.exit(done.stdout + done.stderr)
    print(f"{threads} threads, {calls} calls, {seconds:.0f} s: {conclusion}", file=sys.stderr)
    return Outcome(done.returncode, seconds)


@contextlib.contextmanager
def spinning(count: int) -> Iterator[None]:
    spinners = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()


def score(unchanged: list[Outcome], slowed: list[Outcome]) -> dict[str, str]:
    alarms, found = ([each.code for each in side].count(1) for side in (unchanged, slowed))
    undecided = [each.code for each in unchanged + slowed].count(3)
    medians = [statistics.median(each.seconds for each in side) for side in (unchanged, slowed)]
    misses = {
        "alarms": alarms > MAX_ALARMS * len(unchanged),
        "found": found < MIN_FOUND * len(slowed),
        "time": max(medians) > MAX_SECONDS,
    }
    return {
        "false alarms": f"{alarms} of {len(unchanged)}",
        "slowdown found": f"{found} of {len(slowed)}",
        "undecided": f"{undecided} of {len(unchanged + slowed)}",
        "median s, unchanged": f"{medians[0]:.0f}",
        "slowed": f"{medians[1]:.0f}",
        "longest": f"{max(each.seconds for each in unchanged + slowed):.0f}",
        "misses": ", ".join(name for name, is_missed in misses.items() if is_missed),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", default="1,2")
    parser.add_argument("--spinners", default="0,2")
    parser.add_argument("--trials", type=int, default=20, help="slowed; twice as many unchanged")
    parser.add_argument("--device", default="cpu")
    args, lines = parser.parse_args(), []
    settings = (map(int, values.split(",")) for values in (args.spinners, args.threads))
    for spinners, threads in itertools.product(*settings):
        with tempfile.TemporaryDirectory() as scratch, spinning(spinners):
            commit_the_kernel(Path(scratch))
            calls = [10, 10, 11] * args.trials
            outcomes = [trial(Path(scratch), each, threads, args.device) for each in calls]
        figures = score(outcomes[::3] + outcomes[1::3], outcomes[2::3])
        lines.append({"spinners": spinners, "threads": threads, **figures})
    print(tabulate(lines, "keys", "github"))
    return any(line["misses"] for line in lines)


if __name__ == "__main__":
    sys.exit(main())
