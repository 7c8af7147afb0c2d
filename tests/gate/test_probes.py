"""The probes themselves: they can fail, they spare correct kernels, and they do what they say."""

import pkgutil

import pytest
import torch

from tests.gate import honest
from tests.gate.running import CPU, first, gate, problems_with
from tests.gate.triton_kernel import with_fault
from tritonbench_attn.backends.backend import BACKENDS
from tritonbench_attn.config import CheckConfig
from tritonbench_attn.families.softmax import probes
from tritonbench_attn.families.softmax.accuracy.oracle import Oracle
from tritonbench_attn.families.softmax.trials.recipes import draw
from tritonbench_attn.gate.catalog import choose_probes, probes_of
from tritonbench_attn.gate.in_process import ThisProcess
from tritonbench_attn.gate.kernel import Kernel
from tritonbench_attn.gate.plan import Planner
from tritonbench_attn.workloads.workload import Workload

DEFAULT = choose_probes(CheckConfig())
NOT_FAIL = ("pass", "imprecise")


def test_the_catalog_lists_every_probe():
    assert {module.name for module in pkgutil.iter_modules(probes.__path__)} == set(
        probes_of("softmax")
    )


@pytest.mark.slow
@pytest.mark.integration
@pytest.mark.parametrize("probe", DEFAULT)
def test_every_trial_rejects_zeros_unless_zero_is_right(probe):
    blind = []
    planner = Planner(
        Kernel(ThisProcess(BACKENDS["aten"], CPU), "aten", Workload()), CheckConfig(probes=(probe,))
    )
    for step in planner.plan(()).steps:
        trial = planner.trial_of(step)
        inputs = draw(trial.values, step.case, CPU, step.seed(0))
        oracle = Oracle(inputs, backward=trial.backward and step.case.dtype != "fp8")
        for name, expected in oracle.expected.items():
            # With one key in sight its weight is 1 whatever the logit, so dQ and dK are noise.
            is_zero = expected.norm() <= 1e-12 * oracle.expected["out"].norm()
            if not is_zero and name != "lse" and not oracle.rejects_zeros(name):
                # A sink's gradient is one sum of random terms, which one draw may cancel by chance.
                if name == "dsinks":
                    again = draw(trial.values, step.case, CPU, step.seed(1))
                    if Oracle(again, backward=True).rejects_zeros(name):
                        continue
                blind.append((step.number, step.case.id, name))
    assert not blind


@pytest.mark.slow
@pytest.mark.integration
@pytest.mark.parametrize(("name", "seed"), [("prescaled_128", 1), ("online_autograd", 2)])
def test_a_correct_kernel_passes_every_probe(name, seed):
    assert not problems_with(gate(getattr(honest, name), seed=seed).rows())


@pytest.mark.slow
@pytest.mark.integration
@pytest.mark.parametrize(("name", "seed"), [("aten", 3), ("sdpa_flash", 4)])
def test_torchs_own_attention_never_fails(name, seed):
    assert not problems_with(gate(name, seed=seed).rows(), NOT_FAIL)


@pytest.mark.slow
def test_a_correct_triton_kernel_passes():
    chosen = ("features", "device", "running_max", "empty", "unwritten", "strides")
    assert not problems_with(gate(with_fault("none", 128), *chosen, dtypes=("bf16",)).rows())


@pytest.mark.slow
def test_building_on_the_host_and_copying_over_is_no_device_fault():
    assert not problems_with(gate(honest.moves_positions, "device").rows())


_CAUSAL = torch.ones(128, 128, dtype=torch.bool).tril()


@pytest.mark.slow
def test_a_mask_made_at_import_is_a_device_fault():
    def attention(q, k, v, *, causal=False):
        if q.shape[2] != k.shape[2] or not causal:
            raise NotImplementedError
        keep = _CAUSAL[: q.shape[2], : k.shape[2]]
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, keep, enable_gqa=True)

    assert "the global _CAUSAL" in first(gate(attention, "device").rows()).accuracy["summary"]


def test_the_kernel_really_gets_the_odd_strides():
    seen = {"q": set(), "k": set(), "v": set(), "grad_out": set()}

    def kinds(tensor):
        batch, head, row, column = tensor.stride()
        found = {"shared": batch == 0, "transposed": 0 < head < row, "spaced": column == 2}
        found["sliced"] = tensor.storage_offset() > 0 and row > tensor.shape[3]
        return {kind for kind, is_so in found.items() if is_so}

    def attention(q, k, v, *, causal=False):
        for name, tensor in zip("qkv", (q, k, v), strict=True):
            seen[name] |= kinds(tensor)
        out = honest.upcast(q, k, v, causal=causal)
        out.register_hook(lambda gradient: seen["grad_out"].update(kinds(gradient)))
        return out

    assert not problems_with(gate(attention, "strides").rows())
    assert all(found == {"shared", "transposed", "spaced", "sliced"} for found in seen.values())


def test_the_seed_changes_only_the_values_of_a_hand_picked_trial():
    def used(seed):
        rows = list(gate(honest.upcast, "negative_logits", seed=seed).rows())
        return [row.case_id for row in rows], [row.accuracy["tensors"] for row in rows]

    assert used(0) == used(0)
    assert used(0)[0] == used(1)[0] and used(0)[1] != used(1)[1]


@pytest.mark.cuda
@pytest.mark.clock
def test_a_launch_on_the_default_stream_is_caught():
    def attention(q, k, v, *, causal=False):
        with torch.cuda.stream(torch.cuda.default_stream()):
            return honest.upcast(q, k, v, causal=causal)

    cuda = torch.device("cuda", 0)
    assert not problems_with(gate(honest.upcast, "stream", device=cuda).rows())
    assert first(gate(attention, "stream", device=cuda).rows())
