"""What the harness itself costs: starting up, and each row of a growing sweep."""

import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

PROGRAM = [sys.executable, "-m", "tritonbench_attn"]
SMALL = [*PROGRAM, "--device", "cpu", "--batch", "1", "--n-heads", "2", "--d-head", "32"]
BUILT_IN = ["--only", "aten,sdpa"]
KERNEL = ["--kernel", "torch.nn.functional:scaled_dot_product_attention"]
REPEATS = 9


def seconds(command: list[str], folder: str) -> float:
    started = time.perf_counter()
    subprocess.run(command, cwd=folder, capture_output=True, check=True)
    return time.perf_counter() - started


def start_up(folder: str) -> bool:
    commands = [
        [*PROGRAM, "--help"],
        [sys.executable, "-c", "import torch"],
        [*SMALL, *BUILT_IN, "--seq-len", "64"],
        [*SMALL, *KERNEL, "--seq-len", "64"],
    ]
    rounds = [[seconds(command, folder) for command in commands] for _ in range(REPEATS)]
    help_, torch, run, own = map(statistics.median, zip(*rounds, strict=True))
    print(f"--help: {help_:.2f} s (target 0.3)")
    print(f"one small case: {run:.2f} s, {run / torch:.2f}x `import torch` (target 1.3)")
    print(f"with a --kernel: {own:.2f} s, {own / torch:.2f}x `import torch` (target 2.5)")
    return bool(help_ < 0.3 and run <= 1.3 * torch and own <= 2.5 * torch)


def sweep(cases: int, folder: str) -> tuple[float, float]:
    """Milliseconds a row, from the first row to the exit; and the most MiB in all processes."""
    results = Path(folder, f"{cases}.jsonl")
    # Scales make distinct cases of equal cost.
    scales = ",".join(str(0.1 + index / 1e4) for index in range(cases))
    flags = [*BUILT_IN, "--seq-len", "32", "--scale", scales, "--warmup", "0", "--rep", "1"]
    process = psutil.Popen(
        [*SMALL, *flags, "--save", results], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    first_row, peak = None, 0
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            peak = max(peak, sum(p.memory_info().rss for p in (process, *process.children())))
        if first_row is None and results.exists() and results.read_bytes().count(b"\n") > 1:
            first_row = time.perf_counter()
        time.sleep(0.05)
    if process.returncode or first_row is None:
        raise SystemExit(f"the sweep of {cases} cases failed")
    per_row = (time.perf_counter() - first_row) * 1e3 / (2 * cases)
    print(f"{cases} cases: {per_row:.1f} ms a row, {peak / 2**20:.0f} MiB")
    return per_row, peak


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        starts_quickly = start_up(folder)
        few, many = sweep(100, folder), sweep(1000, folder)
    is_flat = all(large <= 1.2 * small for small, large in zip(few, many, strict=True))
    return int(not (starts_quickly and is_flat))


if __name__ == "__main__":
    sys.exit(main())
