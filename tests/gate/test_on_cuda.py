"""The gate's CUDA branches."""

import pytest
import torch

from tests.gate import honest
from tests.gate.faulty import FAULTS
from tests.gate.running import first, gate, problems_with
from tests.helpers import VIRTUAL_ARCH
from tritonbench_attn.families.softmax.case import Case
from tritonbench_attn.families.softmax.inputs import make_inputs
from tritonbench_attn.verify.poison import Poison, poisoned

pytestmark = [pytest.mark.cuda, pytest.mark.slow]
GPU = torch.device("cuda", 0)


def test_a_correct_kernel_passes_every_probe():
    running = gate(honest.upcast, device=GPU, dtypes=("bf16",))
    # The generated trials repeat the same branches, and a virtual GPU is slow.
    every = 8 if VIRTUAL_ARCH else 1
    steps = [s for s in running.plan.steps if s.probe != "combinations" or s.number % every == 0]
    assert not problems_with(row for step in steps for row in running.run(step))


@pytest.mark.parametrize(
    "fault", [f for f in FAULTS if f.probe in ("device", "unwritten")], ids=lambda f: f.name
)
def test_faults_of_placement_and_of_unwritten_memory_are_caught(fault):
    assert first(gate(fault.make(), fault.probe, device=GPU, dtypes=fault.dtypes).rows())


@pytest.mark.parametrize("tokens", [1, 500, 20_000, 150_000])
def test_whatever_a_case_allocates_is_poisoned(tokens):
    """The largest of these tensors is 37 MiB, and the others fall into gaps between live ones."""
    inputs = make_inputs(Case.of(batch=1, n_heads=1, seq_len=tokens, d_head=128), GPU)
    q = inputs.tensors["q"]
    neighbours = [torch.zeros_like(q) for _ in range(200 if tokens == 1 else 6)]
    del neighbours[::2]
    with poisoned(inputs, Poison.ALLOCATOR):
        fresh = [torch.empty_like(q) for _ in range(len(neighbours) + 1)]
        fresh.append(torch.empty_like(q, dtype=torch.float32))
    assert all(tensor.isnan().all() for tensor in fresh)
    assert not any(tensor.any() for tensor in neighbours)
