"""How long the `compare` command takes, start-up included, as both sides grow.

    python benchmarks/compare_scale.py [--rows 1000 10000 100000] [--samples 50]

The rows are synthetic, with every field that `run` writes, and 1 in 100 is 20% slower in NEW.
"""

import argparse
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from tabulate import tabulate

from tritonbench_attn import Case
from tritonbench_attn.hardware.environment import describe_environment
from tritonbench_attn.results.row import Row
from tritonbench_attn.results.writer import ResultsWriter
from tritonbench_attn.verify.finding import Extent, Finding, accuracy_record

BACKENDS = [f"backend_{number}" for number in range(10)]
ACCURACY = accuracy_record(
    [Finding("out", "pass", "", 0.4, 0.002)], Extent("all heads", is_whole=True)
)


def write_side(path: Path, rows: int, samples: int, *, slowdown: float) -> None:
    draw = random.Random(path.name)
    # Drawing new samples for every row would take longer than the comparison.
    pool = [[round(draw.gauss(1, 0.01), 5) for _ in range(samples)] for _ in range(997)]
    with ResultsWriter(path) as writer:
        environment = describe_environment(torch.device("cpu"))
        writer.start_run({"command": ["synthetic"], "environment": environment})
        for number in range(rows):
            length, backend = divmod(number, len(BACKENDS))
            case = Case.of(batch=4, n_heads=32, seq_len=length + 1, d_head=128)
            times = draw.choice(pool)
            if number % 100 == 1:
                times = [round(time * (1 + slowdown), 5) for time in times]
            row = Row(
                op="flash_attention",
                case_id=case.id,
                backend=BACKENDS[backend],
                mode="fwd",
                case=case,
                flops=10**9,
                latency_ms=statistics.median(times),
                samples_ms=times,
                accuracy=ACCURACY,
                timer="events",
                repro=f"tritonbench-attn --only {BACKENDS[backend]} --seq-len {case.seq_len}",
            )
            writer.add(row)


def time_compare(folder: Path, rows: int, *flags: str) -> tuple[float, float]:
    """Wall and CPU seconds."""
    command = [sys.executable, "-m", "tritonbench_attn", "compare", "base.jsonl", "new.jsonl"]
    start, cpu_start = time.perf_counter(), _cpu_seconds()
    done = subprocess.run([*command, *flags], cwd=folder, capture_output=True, text=True)
    wall, cpu = time.perf_counter() - start, _cpu_seconds() - cpu_start
    if not done.stdout.startswith(f"{len(range(1, rows, 100))} regression"):
        sys.exit(f"compare did not find just the planted rows:\n{done.stdout[:500]}{done.stderr}")
    return wall, cpu


def _cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000, 10_000, 100_000])
    parser.add_argument("--samples", type=int, default=50)
    args = parser.parse_args()
    lines = []
    for rows in args.rows:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            write_side(folder / "base.jsonl", rows, args.samples, slowdown=0)
            write_side(folder / "new.jsonl", rows, args.samples, slowdown=0.2)
            for flags in ((), ("--relative-to", BACKENDS[0])):
                wall, cpu = time_compare(folder, rows, *flags)
                lines.append([rows, "yes" if flags else "no", wall, cpu, wall / rows * 1e3])
    titles = ["rows a side", "--relative-to", "seconds", "CPU seconds", "ms a row"]
    print(tabulate(lines, titles, "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
