"""Every trial must be able to fail: no recipe may give two parts of an answer the same values."""

import itertools

import pytest

from tests.gate import honest
from tests.gate.running import CPU
from tritonbench_attn.config import CheckConfig
from tritonbench_attn.families.softmax.accuracy.oracle import Oracle
from tritonbench_attn.families.softmax.axes.handling import Handling
from tritonbench_attn.families.softmax.backend import make_backend
from tritonbench_attn.families.softmax.binding import Binding
from tritonbench_attn.families.softmax.probes.accumulation import periodic
from tritonbench_attn.families.softmax.probes.combinations import Values
from tritonbench_attn.families.softmax.probes.lengths import constant_values
from tritonbench_attn.families.softmax.probes.running_max import by_stretch
from tritonbench_attn.families.softmax.trials.recipes import draw
from tritonbench_attn.families.softmax.trials.trial import shape
from tritonbench_attn.gate.in_process import ThisProcess
from tritonbench_attn.gate.kernel import Kernel
from tritonbench_attn.gate.plan import Planner
from tritonbench_attn.workloads.workload import Workload

BACKEND = make_backend(honest.complete, name="honest")
CASES = {
    "dense": shape(5, 320, batch=2, heads=(4, 2)),
    "paged": shape(5, 320, kv_lens=(320, 320), heads=(4, 2), page_size=80, causal=True),
}


# The point of these is that some values repeat. Other trials of their probes make up for it.
ALIKE_BY_DESIGN = {
    constant_values: {"dq", "dk", "dv"},
    periodic: {"dk", "dv"},
    by_stretch: {"out", "lse", "dv"},
}


def recipes():
    """Returns every recipe that a probe uses, and one for the generated trials."""
    planner = Planner(
        Kernel(ThisProcess(BACKEND, CPU), "honest", Workload()), CheckConfig(level="full")
    )
    trials = map(planner.trial_of, planner.plan(()).steps)
    written = dict.fromkeys(trial.values for trial in trials if not trial.is_generated)
    return [*written, Values(Handling(gradients=True, lse=True))]


def swaps(tensor):
    """Swaps two sequences or pages, two heads, or two rows or keys. Yields the two parts too."""
    for axis in range(3):
        parts = tensor.detach().movedim(axis, 0)
        for first, second in itertools.combinations(range(0, len(parts), 1 + len(parts) // 7), 2):
            swapped = parts.clone()
            swapped[[first, second]] = parts[[second, first]]
            yield swapped.movedim(0, axis), parts[[first, second]]


def tensors_with_unseen_swaps(recipe, case):
    inputs = draw(recipe, case, CPU, seed=0)
    answer = Binding(BACKEND, inputs, inputs.learnable, return_lse=True).run(backward=True)
    oracle, found = Oracle(inputs, backward=True), set()
    for name, right in answer.items():
        for swapped, parts in swaps(right):
            # Keys that get next to no weight have no gradient to swap.
            if name in ("dk", "dv") and parts.abs().max() < 0.02 * right.abs().max():
                continue
            if oracle.judge({name: swapped}, None)[0].verdict != "fail":
                found.add(name)
    return found


@pytest.mark.slow
@pytest.mark.integration
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_swapping_two_parts_of_a_right_answer_fails(case):
    found = recipes()
    assert len(found) > 15
    for recipe in found:
        unseen = tensors_with_unseen_swaps(recipe, case)
        assert unseen <= ALIKE_BY_DESIGN.get(recipe, set()), recipe
