import dataclasses

import pytest
import torch

from tests.families.softmax.random_cases import random_case
from tests.operators.backends.matrix import CASES, case, faults, outcome, outcomes, unproven_claims
from tritonbench_attn.backends.backend import BACKENDS, collect_details
from tritonbench_attn.families.softmax.binding import Binding
from tritonbench_attn.families.softmax.inputs import make_inputs


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sdpa", "sdpa_math"])
def test_every_claim_is_proven(name):
    found = outcomes(BACKENDS[name])
    assert faults(found) == {}
    assert unproven_claims(BACKENDS[name], found) == set()


@pytest.mark.slow
def test_the_cpu_flash_kernel_lacks_only_dropout_and_a_bias_gradient():
    backend = BACKENDS["sdpa_flash"]
    trained, inferred = outcomes(backend), outcomes(backend, backward=False)
    assert faults(trained) == faults(inferred) == {}
    assert unproven_claims(backend, trained) == {"dropout_p", "bias", "relative_bias"}
    assert unproven_claims(backend, inferred) == {"dropout_p"}
    assert "gives a bias no gradient" in trained["full bias"]


@pytest.mark.parametrize("seed", range(30))
def test_features_in_combination(seed):
    unclaimed = {"softcap": None, "sinks": False, "score_mod": None}
    mixed = dataclasses.replace(random_case(seed), dtype="fp32", **unclaimed)
    assert outcome(BACKENDS["sdpa"], mixed) == "pass"


@pytest.mark.parametrize(
    ("name", "case_name", "kernel"),
    [
        ("sdpa", "causal", "flash"),
        ("sdpa", "narrow values", "math"),
        ("sdpa", "full bias", "math"),
        ("sdpa_flash", "fewer queries", "flash"),
        ("sdpa_math", "causal", "math"),
    ],
)
def test_the_recorded_kernel_is_the_one_that_ran(name, case_name, kernel):
    inputs = make_inputs(CASES[case_name], "cpu")
    with collect_details() as details:
        binding = Binding(BACKENDS[name], inputs, inputs.learnable)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        binding.run(backward=False)
    ran = [event.name for event in profile.events() if "::_scaled_dot_product" in event.name]
    assert details["kernel"] == kernel
    assert len(ran) == 1
    assert kernel in ran[0]


@pytest.mark.parametrize("name", ["sdpa_efficient", "sdpa_cudnn"])
def test_a_kernel_that_torch_lacks_never_falls_back(name):
    assert outcome(BACKENDS[name], case()) == "skipped: runs on cuda, not on cpu"
    anywhere = dataclasses.replace(BACKENDS[name], devices=None)
    assert outcome(anywhere, case()).startswith("skipped: torch refuses this kernel")


def test_a_named_kernel_leaves_the_others_switched_on():
    assert outcome(BACKENDS["sdpa_math"], case()) == "pass"
    assert torch.backends.cuda.flash_sdp_enabled()
