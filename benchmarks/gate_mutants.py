"""Plants random faults behind random triggers, and counts how many the gate catches.

    python benchmarks/gate_mutants.py [--mutants 300] [--seed N] [--level quick] [--unread-only]
    python benchmarks/gate_mutants.py --family linear [--variant NAME] [--seed N]

The seed picks the mutants, and is the gate's seed too. It exits 1 if a target is missed. Run it
from the checkout.

A mutant is the honest kernel wherever its trigger is off. So the gate's plan runs once on that
kernel, which must pass, and each mutant then meets only the trials in which its trigger was on.
That gives the rate for triggers that the gate cannot read, as in machine code. At the default level
a mutant that escapes is then written to a file, where the gate can read it, and is gated again.
"""

import argparse
import inspect
import itertools
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from tritonbench_attn.config import CheckConfig
from tritonbench_attn.families.linear.case import VARIANTS
from tritonbench_attn.family import DEFAULT_FAMILY, FAMILIES
from tritonbench_attn.gate.catalog import COMBINATIONS
from tritonbench_attn.gate.driver import GateDriver
from tritonbench_attn.gate.in_process import drive
from tritonbench_attn.gate.steps import Step
from tritonbench_attn.user_code.loading import load_module

# By family and level, and then by the number of conditions.
TARGETS: dict[tuple[str, str], dict[tuple[int, ...], float]] = {
    ("softmax", "default"): {(1, 2): 0.97, (3,): 0.85},
    ("softmax", "quick"): {(1,): 0.99, (2,): 0.93, (3,): 0.60},
    ("linear", "default"): {(1, 2): 0.99, (3,): 0.85},
    ("linear", "quick"): {(1,): 0.99, (2,): 0.93, (3,): 0.60},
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


def calls_of_each_step(watched: Any, gate: GateDriver) -> list[tuple[Step, list[Any]]]:
    found = []
    for step in gate.plan.steps:
        watched.calls.clear()
        if fails(gate, step):
            sys.exit(f"the honest kernel fails {step.probe} {step.number}")
        found.append((step, list(watched.calls)))
    return found


def fails_when_read(mutant: Any, file: Path, seed: int) -> bool:
    config = CheckConfig(seed=seed, probes=(COMBINATIONS,))
    return any(row.verdict == "fail" for row in drive(mutant.written_to(file), CPU, config).rows())


@dataclass
class Tally:
    """Counts mutants by their number of conditions."""

    planted: Counter[int] = field(default_factory=Counter)
    unread: Counter[int] = field(default_factory=Counter)  # caught without reading the trigger
    caught: Counter[int] = field(default_factory=Counter)


def plant(source: Any, declared: dict[str, Any], count: int, args: Any, tally: Tally) -> None:
    """Gates `count` mutants of the honest kernel in `source`, which is declared as given."""
    kernel = Swappable(source.Watched())
    config = CheckConfig(seed=args.seed, level=args.level)
    gate = drive(source.make_backend(kernel, name="kernel", **declared), CPU, config)
    calls = calls_of_each_step(kernel.current, gate)
    mutants = itertools.islice(source.mutants(args.seed, **declared), count)
    with tempfile.TemporaryDirectory() as folder:
        for number, mutant in enumerate(mutants):
            kernel.current = mutant.backend().function
            trigger = compile(mutant.trigger, "<trigger>", "eval")
            steps = [step for step, own in calls if any(source.holds(trigger, c) for c in own)]
            is_caught = any(fails(gate, step) for step in steps)
            tally.planted[len(mutant.conditions)] += 1
            tally.unread[len(mutant.conditions)] += is_caught
            if not is_caught:
                if args.level == "default" and not args.unread_only:
                    is_caught = fails_when_read(mutant, Path(folder, f"m{number}.py"), args.seed)
                outcome = "caught only when read" if is_caught else "MISSED"
                print(f"{outcome}, after {len(steps)} trials: {mutant}", flush=True)
            tally.caught[len(mutant.conditions)] += is_caught


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mutants", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--level", choices=("default", "quick"), default="default")
    parser.add_argument("--family", choices=FAMILIES, default=DEFAULT_FAMILY)
    parser.add_argument("--variant", choices=VARIANTS, action="append", help="by default, each")
    parser.add_argument("--unread-only", action="store_true", help="write no mutant to a file")
    args = parser.parse_args()
    torch.set_num_threads(1)
    tally = Tally()
    if args.family == "linear":
        source, variants = load_module("tests.families.linear.mutants"), args.variant or VARIANTS
        for variant in variants:
            plant(source, {"variants": [variant]}, args.mutants // len(variants), args, tally)
    else:
        plant(load_module("tests.gate.mutants"), {}, args.mutants, args, tally)

    is_met = True
    for counts, target in TARGETS[args.family, args.level].items():
        found, blind, total = (
            sum(each[n] for n in counts) for each in (tally.caught, tally.unread, tally.planted)
        )
        print(
            f"{' or '.join(map(str, counts))} conditions: {found} of {total} caught, "
            f"{blind} without reading the trigger; the target is {target:.0%}"
        )
        is_met &= found >= target * total
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
