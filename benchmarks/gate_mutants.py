"""Plants random faults behind random triggers, and counts how many the gate catches.

    python benchmarks/gate_mutants.py [--mutants 300] [--seed N] [--level quick]

The seed picks the mutants, and is the gate's seed too. It exits 1 if a target is missed. Run it
from the checkout.

A mutant is the honest kernel wherever its trigger is off. So the gate runs once on that kernel,
which must pass, and each mutant then meets only the trials in which its trigger was on.
"""

import argparse
import inspect
import itertools
import sys
from collections import Counter
from typing import Any

import torch

from tritonbench_attn.config import CheckConfig
from tritonbench_attn.families.softmax.backend import make_backend
from tritonbench_attn.gate.driver import GateDriver
from tritonbench_attn.gate.in_process import drive
from tritonbench_attn.gate.steps import Step
from tritonbench_attn.user_code.loading import load_module

TARGETS: dict[str, dict[tuple[int, ...], float]] = {  # by the number of conditions
    "default": {(1, 2): 0.99, (3,): 0.90},
    "quick": {(1,): 0.99, (2,): 0.93, (3,): 0.60},
}
CPU = torch.device("cpu")


class Swappable:
    """Calls whichever kernel is `current`, so that one plan serves every mutant."""

    def __init__(self, kernel: Any) -> None:
        self.current = kernel
        self.__signature__ = inspect.signature(kernel)

    def __call__(self, *tensors: Any, **keywords: Any) -> Any:
        return self.current(*tensors, **keywords)


def fails(gate: GateDriver, step: Step) -> bool:
    return any(row.verdict == "fail" for row in gate.run(step))


def conditions_met(watched: Any, gate: GateDriver) -> list[tuple[Step, set[frozenset[str]]]]:
    met = []
    for step in gate.plan.steps:
        watched.met.clear()
        if fails(gate, step):
            sys.exit(f"the honest kernel fails {step.probe} {step.number}")
        met.append((step, set(watched.met)))
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mutants", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--level", choices=TARGETS, default="default")
    args = parser.parse_args()
    torch.set_num_threads(1)
    source = load_module("tests.gate.mutants")
    kernel = Swappable(source.Watched())
    gate = drive(
        make_backend(kernel, name="kernel"), CPU, CheckConfig(seed=args.seed, level=args.level)
    )
    met = conditions_met(kernel.current, gate)

    planted, caught = Counter[int](), Counter[int]()
    for mutant in itertools.islice(source.mutants(args.seed), args.mutants):
        kernel.current = mutant.backend().function
        steps = [step for step, calls in met if any(mutant.trigger <= call for call in calls)]
        is_caught = any(fails(gate, step) for step in steps)
        planted[len(mutant.trigger)] += 1
        caught[len(mutant.trigger)] += is_caught
        if not is_caught:
            print(f"MISSED in {len(steps)} trials: {mutant}", flush=True)

    is_met = True
    for counts, target in TARGETS[args.level].items():
        found, total = (sum(tally[count] for count in counts) for tally in (caught, planted))
        words = " or ".join(map(str, counts))
        print(f"{words} conditions: {found} of {total} caught; the target is {target:.0%}")
        is_met &= found >= target * total
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
