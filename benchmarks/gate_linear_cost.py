"""Measures the CPU time of the default gate of a chunked PyTorch kernel, in each linear variant.

    python benchmarks/gate_linear_cost.py [VARIANT ...]

It exits 1 if one takes over 60 seconds. Run it from the checkout, on an idle machine.
"""

import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from tritonbench_attn.families.linear.case import VARIANTS

MOST_SECONDS = 60
KERNEL = "tests.families.linear.kernels:chunked"


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def gate_seconds(variant: str) -> float:
    command = [sys.executable, "-m", "tritonbench_attn", "check", "--device", "cpu", "--jobs", "1"]
    before = cpu_seconds()
    with tempfile.TemporaryDirectory() as folder:
        flags = [
            "--kernel",
            KERNEL,
            "--variant",
            variant,
            "--save",
            str(Path(folder, "rows.jsonl")),
        ]
        subprocess.run([*command, *flags], check=True, capture_output=True)
    return cpu_seconds() - before


def main() -> int:
    is_met = True
    for variant in sys.argv[1:] or VARIANTS:
        seconds = gate_seconds(variant)
        print(f"{variant}: {seconds:.0f} CPU seconds; the target is {MOST_SECONDS}", flush=True)
        is_met &= seconds <= MOST_SECONDS
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
