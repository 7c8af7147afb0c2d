"""Gates ten kernels whose faults were reported in public, and counts how many it catches.

    python benchmarks/gate_public_reports.py [--seed N] [--level full]

It exits 1 if it misses more than one. Run it from the checkout.
"""

import argparse
import sys

import torch

from tritonbench_attn.config import CheckConfig
from tritonbench_attn.families.softmax.backend import make_backend
from tritonbench_attn.gate.in_process import drive
from tritonbench_attn.user_code.loading import load_module

MOST_MISSED = 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--level", choices=("default", "full"), default="default")
    args = parser.parse_args()
    torch.set_num_threads(1)
    config, missed = CheckConfig(seed=args.seed, level=args.level), 0
    for name, (kernel, witness) in load_module("tests.gate.public_reports").REPORTS.items():
        rows = drive(make_backend(kernel, name=name), torch.device("cpu"), config).rows()
        if failure := next((row for row in rows if row.verdict == "fail"), None):
            print(f"{name}: caught by {failure.probe}, trial {failure.trial}", flush=True)
        else:
            print(f"{name}: MISSED, though `check {witness}` shows it", flush=True)
            missed += 1
    return 0 if missed <= MOST_MISSED else 1


if __name__ == "__main__":
    sys.exit(main())
