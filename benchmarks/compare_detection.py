"""How often `compare` cries wolf or is undecided on unchanged code, and finds a 20% slowdown.

    python benchmarks/compare_detection.py [--trials 20] [--device cpu] [--keep FOLDER]

Real runs alternate, each in a process of its own: unchanged, slowed, unchanged, ... Each unchanged
run is then compared with the next unchanged one, and with the slowed one between them.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tabulate import tabulate

from tritonbench_attn.errors import ExitCode
from tritonbench_attn.report.text import banner
from tritonbench_attn.results.reader import Run, read_file
from tritonbench_attn.revisions.change import Kind
from tritonbench_attn.revisions.compare import Comparison, compare

SLOWDOWN = 0.2
REPEATS = 3
SWEEP = "--batch 1 --n-heads 4 --d-head 64 --seq-len 128,256 --dtype fp32 --warmup 20 --rep 150"
KERNEL = """
import os, time, torch

SLOWDOWN = float(os.environ["PLANTED_SLOWDOWN"])

def planted(q, k, v):
    start = time.perf_counter()
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v)
    if q.device.type != "cpu":
        torch.accelerator.synchronize()
    end = start + (time.perf_counter() - start) * (1 + SLOWDOWN)
    while time.perf_counter() < end:
        pass
    return out
"""
Trial = tuple[list[Run], list[Run]]


def run_once(path: Path, slowdown: float, device: str) -> Run:
    """A file that is already there, from --keep, is not measured again."""
    if not path.exists():
        kernel = path.with_name("planted.py")
        kernel.write_text(KERNEL)
        command = [sys.executable, "-m", "tritonbench_attn", *SWEEP.split(), "--device", device]
        command += ["--kernel", f"{kernel}:planted", "--only", "aten,sdpa,planted"]
        done = subprocess.run(
            [*command, "--save", str(path)],
            cwd=path.parent,
            env=os.environ | {"PLANTED_SLOWDOWN": str(slowdown)},
            capture_output=True,
            text=True,
        )
        if done.returncode:
            sys.exit(done.stdout + done.stderr)
        print(f"measured {path.name}", file=sys.stderr)
    return read_file(path)


def trials(plain: list[Run], slowed: list[Run], size: int) -> tuple[list[Trial], list[Trial]]:
    """Unchanged and slowed trials of `size` runs a side. Neighbouring trials share runs."""
    unchanged = [
        (plain[start : start + size], plain[start + size : start + 2 * size])
        for start in range(len(plain) - 2 * size + 1)
    ]
    planted = [
        (plain[start : start + size], slowed[start + size - 1 : start + 2 * size - 1])
        for start in range(len(unchanged))
    ]
    return unchanged, planted


def score(unchanged: list[Trial], planted: list[Trial], relative_to: str | None) -> list[str]:
    plain = [compare(*trial, relative_to=relative_to) for trial in unchanged]
    slowed = [compare(*trial, relative_to=relative_to) for trial in planted]
    found = [
        [change.kind is Kind.SLOWER for change in each.changes if change.row.backend == "planted"]
        for each in slowed
    ]
    return [
        exits_with(ExitCode.VERDICT_FAILED, plain),
        exits_with(ExitCode.COULD_NOT_RUN, plain),
        f"{sum(map(any, found))} of {len(found)}",
        f"{sum(map(sum, found))} of {sum(map(len, found))}",
        exits_with(ExitCode.OK, slowed),
    ]


def exits_with(code: ExitCode, comparisons: list[Comparison]) -> str:
    return f"{sum(each.exit_code is code for each in comparisons)} of {len(comparisons)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--keep", type=Path, help="keep the runs here, and reuse those it holds")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (args.keep or Path(scratch)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        runs = [
            run_once(folder / f"{number:03}.jsonl", SLOWDOWN * (number % 2), args.device)
            for number in range(2 * args.trials + 1)
        ]
    lines = [
        [size, relative_to or "none", *score(*trials(runs[::2], runs[1::2], size), relative_to)]
        for size in (1, REPEATS)
        for relative_to in (None, "sdpa", "aten")
    ]
    titles = ["runs a side", "--relative-to", "false alarms", "unchanged exits 3"]
    titles += ["slowdown found", "its rows found", "slowdown exits 0"]
    print(*banner(runs[0].environment), sep="\n")
    print(tabulate(lines, titles, "github"))


if __name__ == "__main__":
    main()
