"""The quick level."""

import itertools
from dataclasses import replace

import pytest

from tests.gate import honest, mutants
from tests.gate.running import first, gate
from tritonbench_attn import check


@pytest.mark.slow
@pytest.mark.integration
@pytest.mark.parametrize("kernel", ["tiled_64", "limited", "complete"])
def test_it_is_a_small_part_of_the_default_level(kernel):
    default, quick = (
        gate(getattr(honest, kernel), level=level).plan for level in ("default", "quick")
    )
    assert {replace(step, assembles=True) for step in quick.steps} < set(default.steps)
    assert 40 < len(quick.steps) < len(default.steps) / 3
    assert quick.unclaimed == default.unclaimed


@pytest.mark.slow
def test_only_its_widest_trial_is_compiled_to_machine_code():
    default, quick = (gate(honest.tiled_64, level=level).plan for level in ("default", "quick"))
    (widest,) = (step for step in quick.steps if step.assembles)
    assert widest.mode.has_backward and max(widest.case.d_head, widest.case.d_head_v) > 128
    assert all(step.assembles for step in default.steps)


@pytest.mark.slow
def test_its_trials_follow_the_claims():
    def is_tried(kernel):
        steps = gate(kernel, level="quick").plan.steps
        return any(step.case.dropout and not step.obstacle for step in steps)

    assert is_tried(honest.complete) and not is_tried(honest.tiled_64)


@pytest.mark.slow
def test_its_pass_says_that_it_is_not_the_merge_gate():
    report = check(honest.tiled_64, level="quick", device="cpu")
    assert "PASS" in report and "at the quick level" in report.splitlines()[0]
    assert "not the merge gate" in report


@pytest.mark.slow
@pytest.mark.integration
def test_it_catches_faults_that_have_one_condition():
    simple = (mutant for mutant in mutants.mutants(11) if len(mutant.conditions) == 1)
    for mutant in itertools.islice(simple, 5):
        assert first(gate(mutant.backend(), level="quick").rows()), mutant


@pytest.mark.slow
def test_generated_trials_come_first():
    assert gate(honest.tiled_64).plan.probes[0] == "combinations"
