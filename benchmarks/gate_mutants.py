"""Plants random faults behind random triggers, and counts how many the default gate catches.

    python benchmarks/gate_mutants.py [--mutants 300] [--seed N]

The seed picks the mutants, and is the gate's seed too. It exits 1 if a target is missed. Run it
from the checkout.

A mutant is the honest kernel wherever its trigger is off. So the gate runs once on that kernel,
which must pass, and each mutant then meets only the trials in which its trigger was on.
"""

import argparse
import itertools
import sys
from collections import Counter
from typing import Any

import torch

from tritonbench_attn.backends.backend import make_backend
from tritonbench_attn.config import CheckConfig
from tritonbench_attn.gate.engine import Gate
from tritonbench_attn.gate.plan import Step
from tritonbench_attn.user_code.loading import load_module

TARGETS = {(1, 2): 0.99, (3,): 0.90}  # by the number of conditions
CPU = torch.device("cpu")


def fails(gate: Gate, step: Step) -> bool:
    return any(update.row.verdict == "fail" for update in gate.run(step))


def conditions_met(watched: Any, config: CheckConfig) -> list[tuple[Step, set[frozenset[str]]]]:
    gate, met = Gate(make_backend(watched, name="honest"), CPU, config), []
    for step in gate.steps:
        watched.met.clear()
        if fails(gate, step):
            sys.exit(f"the honest kernel fails {step.probe} {step.number}")
        met.append((step, set(watched.met)))
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mutants", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.set_num_threads(1)
    source = load_module("tests.gate.mutants")
    config = CheckConfig(seed=args.seed, shrink=False)
    met = conditions_met(source.Watched(), config)

    planted, caught = Counter[int](), Counter[int]()
    for mutant in itertools.islice(source.mutants(args.seed), args.mutants):
        gate = Gate(
            mutant.backend(), CPU, CheckConfig(probes=("fp32",), seed=args.seed, shrink=False)
        )
        steps = [step for step, calls in met if any(mutant.trigger <= call for call in calls)]
        is_caught = any(fails(gate, step) for step in steps)
        planted[len(mutant.trigger)] += 1
        caught[len(mutant.trigger)] += is_caught
        if not is_caught:
            print(f"MISSED in {len(steps)} trials: {mutant}", flush=True)

    is_met = True
    for counts, target in TARGETS.items():
        found, total = (sum(tally[count] for count in counts) for tally in (caught, planted))
        words = " or ".join(map(str, counts))
        print(f"{words} conditions: {found} of {total} caught; the target is {target:.0%}")
        is_met &= found >= target * total
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
