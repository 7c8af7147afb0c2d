"""What can be said of the linear adapters without their libraries."""

import pytest
import torch

from tests.helpers import VIRTUAL_ARCH
from tests.operators.backends.families import backends_of
from tests.operators.backends.linear.matrix import CASES, KNOWN_FAILURES, case, outcome
from tritonbench_attn.backends.backend import BACKENDS
from tritonbench_attn.backends.selection import unavailable_reason
from tritonbench_attn.families.linear.backend import LinearBackend
from tritonbench_attn.families.linear.case import VARIANTS
from tritonbench_attn.families.linear.inputs import make_inputs
from tritonbench_attn.families.linear.values import Values
from tritonbench_attn_operators.backends.linear.calls import variant_of
from tritonbench_attn_operators.backends.linear.states import States
from tritonbench_attn_operators.backends.linear.steps import Steps

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
ADAPTERS = [name for name in backends_of("linear") if name != "linear_eager"]


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_gates_tell_the_variant(variant):
    tensors = make_inputs(case(variant), CPU, 0, Values()).tensors
    assert variant_of(tensors.get("log_decay"), tensors.get("beta")) == variant


@pytest.mark.parametrize("reserved", [0, 1])
def test_the_harness_restores_and_reads_a_pool_in_the_servers_layout(reserved):
    def doubles(q, k, v, *, beta, initial_state, state_indices):
        states = States(q, v, initial_state, None, state_indices, reserved=reserved)
        stored = states.current()
        assert stored.is_contiguous() and stored.shape == (4 + reserved, 2, 16, 32)
        assert states.slots.min() == reserved - 1

        def call(q, k, v):
            assert states.current() is stored
            stored[states.slots[states.slots >= reserved]] *= 2
            return v

        return call

    backend = LinearBackend(function=doubles, name="doubles", layout="bshd", prepares=True)
    pooled = case("delta", batch=3, seq_len=1, d_head_v=16, pool_size=4, padding=1)
    first, second = (make_inputs(pooled, CPU, seed, Values()) for seed in (0, 1))
    binding = backend.bind(first)
    binding.run(backward=False)
    first.overwrite(second)
    expected = second.tensors["initial_state"].clone()
    expected[[slot for slot in second.slots() if slot >= 0]] *= 2
    assert torch.equal(binding.run(backward=False)["pool"], expected)
    assert binding.changed_inputs(second) == []


def test_a_state_that_is_no_pool_is_copied_even_in_the_servers_layout():
    q, initial = torch.zeros(1, 1, 1, 4), torch.ones(1, 1, 4, 4).mT
    States(q, q, initial, None).current().zero_()
    assert initial.all()


def test_mambas_step_gives_back_v_where_nothing_decays():
    log_decay, v = torch.tensor([[[0.0, -1e-4, -1000.0]]]), torch.full((1, 1, 3, 2), 2.0**20)
    steps = Steps(v, log_decay, 1.0)
    x, dt = steps.x_and_dt(v, torch.float32)
    torch.testing.assert_close(x * dt[..., None], v)
    torch.testing.assert_close(steps.a * dt, log_decay, rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("name", ADAPTERS)
def test_the_cpu_is_refused_with_a_reason(name):
    reason = unavailable_reason(BACKENDS[name], CPU).text
    assert "is not installed: pip install" in reason or reason.endswith("needs a CUDA GPU")


@pytest.mark.cuda
@pytest.mark.skipif(not VIRTUAL_ARCH, reason="it is about the virtual GPU")
@pytest.mark.parametrize("name", ["flashinfer_chunk", "flashinfer_recurrent"])
def test_machine_code_is_skipped_with_that_reason(name):
    assert "machine code" in unavailable_reason(BACKENDS[name], GPU).text


@pytest.mark.cuda
@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("name", ADAPTERS)
def test_it_is_right_on_a_real_gpu(name):
    backend = BACKENDS[name]
    if reason := unavailable_reason(backend, GPU):
        pytest.skip(reason.text)
    for variant in backend.claimed_variants:
        for each in CASES.keys() - KNOWN_FAILURES.get((name, variant), set()):
            said = outcome(backend, variant, each, GPU)
            assert said.startswith(("pass", "imprecise", "skipped")), (variant, each, said)
