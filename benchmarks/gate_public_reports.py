"""Gates kernels whose faults were reported in public, and counts how many it catches.

    python benchmarks/gate_public_reports.py [--family linear] [--seed N] [--level full]

It exits 1 if it misses more than one. Run it from the checkout.
"""

import argparse
import sys
from collections.abc import Iterator

import torch

from tritonbench_attn.backends.backend import BaseBackend
from tritonbench_attn.config import CheckConfig
from tritonbench_attn.families.linear.backend import LinearBackend
from tritonbench_attn.families.softmax.backend import make_backend
from tritonbench_attn.family import DEFAULT_FAMILY, FAMILIES
from tritonbench_attn.gate.in_process import drive
from tritonbench_attn.user_code.loading import load_module

MOST_MISSED = 1


def reported(family: str) -> Iterator[tuple[BaseBackend, str]]:
    """Yields each faulty kernel, and what to say if it is missed."""
    if family == "linear":
        for kernel, variant in load_module("tests.families.linear.public_reports").REPORTS.items():
            backend = LinearBackend.declare(kernel, {"variants": [variant]})
            yield backend, kernel.__doc__
        return
    for name, (kernel, witness) in load_module("tests.gate.public_reports").REPORTS.items():
        yield make_backend(kernel, name=name), f"`check {witness}` shows it."


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--level", choices=("default", "full"), default="default")
    parser.add_argument("--family", choices=FAMILIES, default=DEFAULT_FAMILY)
    args = parser.parse_args()
    torch.set_num_threads(1)
    config, missed = CheckConfig(seed=args.seed, level=args.level), 0
    for backend, hint in reported(args.family):
        name, rows = backend.name, drive(backend, torch.device("cpu"), config).rows()
        if failure := next((row for row in rows if row.verdict == "fail"), None):
            print(f"{name}: caught by {failure.probe}, trial {failure.trial}", flush=True)
        else:
            print(f"{name}: MISSED. {hint}", flush=True)
            missed += 1
    return 0 if missed <= MOST_MISSED else 1


if __name__ == "__main__":
    sys.exit(main())
