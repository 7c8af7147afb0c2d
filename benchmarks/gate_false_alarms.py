"""Gates correct kernels under many seeds, and fails on any false alarm. Run it from the checkout.

    python benchmarks/gate_false_alarms.py --seeds 20 [--first-seed N] [KERNEL ...]
    python benchmarks/gate_false_alarms.py --family linear --seeds 5 [KERNEL ...]

A kernel is a backend's name, or a name in tests/gate/honest.py. A linear kernel is a name in
tests/families/linear/kernels.py, and is gated in each variant.
"""

import argparse
import sys
from collections import Counter
from collections.abc import Sequence

from tritonbench_attn.backends.backend import BACKENDS, BaseBackend
from tritonbench_attn.backends.plugins import backend_for, load_installed_plugins
from tritonbench_attn.config import CheckConfig
from tritonbench_attn.emulator import interpreter
from tritonbench_attn.families.linear.case import VARIANTS
from tritonbench_attn.family import DEFAULT_FAMILY, FAMILIES
from tritonbench_attn.gate.catalog import usual_probes
from tritonbench_attn.gate.in_process import drive
from tritonbench_attn.hardware.devices import open_device
from tritonbench_attn.results.row import Row
from tritonbench_attn.user_code.loading import load_module

KERNELS = (
    *("tiled_64", "prescaled_128", "tiled_256", "complete"),
    *("aten", "sdpa_math", "sdpa_flash", "flex_attention"),
)


class Tally:
    def __init__(self, must_pass: bool) -> None:
        self.must_pass, self.alarms = must_pass, 0
        self.verdicts: Counter[str] = Counter()
        self.nearest = (0.0, "")  # the largest share of the limit that it must keep to, and where

    def add(self, row: Row, seed: int) -> None:
        if not row.accuracy:
            return
        self.verdicts[row.accuracy["verdict"]] += 1
        where = f"seed {seed}, {row.probe} {row.trial}, {row.case.dtype}"
        for name, tensor in row.accuracy.get("tensors", {}).items():
            used = tensor["budget_used" if self.must_pass else "eager_budget_used"]
            self.nearest = max(self.nearest, (used or 0.0, f"{where}, {name}"))
        if row.verdict == "fail" or (self.must_pass and row.verdict != "pass"):
            self.alarms += 1
            print(f"FALSE ALARM: {row.backend}, {where}: {row.accuracy['summary']}")

    def __str__(self) -> str:
        counts = ", ".join(f"{count} {verdict}" for verdict, count in self.verdicts.most_common())
        used, where = self.nearest
        return f"{counts}; at most {used:.2f} of its limit ({where})" if used else counts


def kernels(names: Sequence[str]) -> list[tuple[BaseBackend, bool]]:
    """Returns each backend, and whether even `imprecise` is a false alarm for it."""
    honest = load_module("tests.gate.honest")
    backends = [BACKENDS.get(n) or backend_for(getattr(honest, n), n) for n in names or KERNELS]
    return [(backend, backend.name in honest.MUST_PASS) for backend in backends]


def linear_kernels(names: Sequence[str]) -> list[tuple[BaseBackend, bool]]:
    honest = load_module("tests.families.linear.kernels").HONEST
    return [
        (honest[name].backend(variant, name=f"{name}.{variant}"), True)
        for name in names or honest
        for variant in VARIANTS
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernels", nargs="*")
    parser.add_argument("--family", choices=FAMILIES, default=DEFAULT_FAMILY)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--probe", action="append", default=[])
    parser.add_argument("--device")
    args = parser.parse_args()
    device = open_device(args.device).torch_device
    if device.type == "cpu":
        interpreter.enable()
    load_installed_plugins()
    subjects = linear_kernels(args.kernels) if args.family == "linear" else kernels(args.kernels)
    tallies = {backend.name: Tally(is_strict) for backend, is_strict in subjects}
    for seed in range(args.first_seed, args.first_seed + args.seeds):
        config = CheckConfig(probes=tuple(args.probe or usual_probes(args.family)), seed=seed)
        for backend, _ in subjects:
            for row in drive(backend, device, config).rows():
                tallies[row.backend].add(row, seed)
        print(f"after seed {seed}:", *(f"  {n:20}{t}" for n, t in tallies.items()), sep="\n")
        sys.stdout.flush()
    return 1 if any(tally.alarms or not tally.verdicts for tally in tallies.values()) else 0


if __name__ == "__main__":
    sys.exit(main())
