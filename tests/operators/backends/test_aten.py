import dataclasses

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.families.softmax.random_cases import random_case, serving_case
from tests.operators.backends.matrix import CASES, case, faults, outcome, outcomes, unproven_claims
from tritonbench_attn.backends.backend import BACKENDS, collect_details
from tritonbench_attn.families.softmax.binding import Binding
from tritonbench_attn.families.softmax.inputs import make_inputs

RIGHT = ("pass", "imprecise")


def test_it_runs_every_case_and_proves_every_claim():
    found = outcomes(BACKENDS["aten"], return_lse=True)
    assert faults(found, allowed=RIGHT) == {}
    assert unproven_claims(BACKENDS["aten"], found) == set()


@pytest.mark.parametrize("seed", range(40))
def test_features_in_combination_are_exact_in_fp32(seed):
    mixed = dataclasses.replace(random_case(seed), dtype="fp32")
    assert outcome(BACKENDS["aten"], mixed, return_lse=True) == "pass"


@pytest.mark.parametrize("seed", range(30))
def test_it_serves_any_mix_of_features(seed):
    mixed = serving_case(seed)
    mixed = mixed if mixed.kv_dtype else dataclasses.replace(mixed, dtype="fp32")
    said = outcome(BACKENDS["aten"], mixed, return_lse=True)
    assert said.partition(":")[0] in (RIGHT if mixed.kv_dtype else ("pass",)), said


def test_a_plain_case_is_the_plain_operations():
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if not op.is_view and "view" not in op.__name__:
                ran.append(op.overloadpacket.__name__)
            return op(*args, **(kwargs or {}))

    ran = []
    binding = Binding(BACKENDS["aten"], make_inputs(case(), "cpu"))
    with Recorder():
        binding.forward()
    assert ran == ["bmm", "mul", "_softmax", "bmm"]


def test_sequences_of_equal_lengths_share_one_call():
    with collect_details() as details:
        Binding(BACKENDS["aten"], make_inputs(CASES["packed"], "cpu"))
    assert CASES["packed"].batch == 3
    assert details == {"calls": 2}


def test_a_row_that_a_bias_hides_gives_zeros():
    inputs = make_inputs(case(bias="full"), "cpu")
    inputs.tensors["bias"][:, :, 3] = -torch.inf
    answer = Binding(BACKENDS["aten"], inputs, inputs.learnable).run(backward=True)
    assert not answer["out"][:, :, 3].any()
    assert all(tensor.isfinite().all() for tensor in answer.values())
