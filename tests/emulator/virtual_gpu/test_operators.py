"""The virtual GPU behaves as a real one does, so these run on either."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.helpers import VIRTUAL_ARCH
from tritonbench_attn.errors import RunError
from tritonbench_attn.hardware import tf32
from tritonbench_attn.launches.targets import TARGETS

pytestmark = pytest.mark.cuda


@pytest.mark.skipif(not VIRTUAL_ARCH, reason="it is about the interpreter")
def test_the_self_test_of_an_untested_triton_passes_here_too():
    from tritonbench_attn.emulator.repairs import self_test

    assert self_test.failed_checks() == []


def written_through_views(x):
    y = x.clone()
    y[1:, ::2].mul_(3).T.add_(1)
    y[torch.tensor([0, 2])] = 7.0
    return y


def transposed_into_a_flat_out(x):
    with pytest.warns(UserWarning, match="resized"):
        return x.T * torch.add(x.detach().T, 1, out=x.new_empty(x.numel()))


OPERATORS = {
    "views": written_through_views,
    "scalars": lambda x: (2 - x) % 0.7 * torch.tensor(3.0) + (x.long() & 1),
    "several results": lambda x: x.topk(3).values * x.max(0).values[:3],
    "lists": lambda x: torch.stack([x, x.exp()]).cumsum(0),
    "a size from the values": lambda x: x[x > 0],
    "out=": lambda x: x * torch.add(x.detach(), 1, out=x.new_empty(0)),
    "a resized out=": transposed_into_a_flat_out,
    "nothing": lambda x: x[:0].sum(0) + x[:, :0] @ x[:0],
    "half to float": lambda x: x.half().softmax(1, dtype=torch.float32) * x,
    "conjugates": lambda x: torch.view_as_real(torch.view_as_complex(x.view(4, 4, 2)) ** 2),
    "vmap": torch.vmap(lambda row: row.sin() @ row),
    "fp8": lambda x: x * x.detach().to(torch.float8_e4m3fn).float(),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_values_and_gradients_are_the_cpus(name):
    def answer(device):
        x = torch.randn(4, 8, generator=torch.Generator().manual_seed(0)).to(device)
        y = OPERATORS[name](x.requires_grad_())
        assert y.device.type == device
        return y.cpu(), torch.autograd.grad(y.square().sum(), x)[0].cpu()

    torch.testing.assert_close(answer("cuda"), answer("cpu"), atol=2e-3, rtol=1e-4)


@pytest.mark.parametrize(
    "mix",
    [
        lambda gpu, cpu: gpu + cpu,
        lambda gpu, cpu: torch.cat([gpu, cpu]),
        lambda gpu, cpu: gpu.masked_fill(cpu > 0, 0),
        lambda gpu, cpu: cpu[gpu.long()],
    ],
)
def test_devices_do_not_mix(mix):
    with pytest.raises(RuntimeError, match="device"):
        mix(torch.ones(2, device="cuda"), torch.ones(2))


def test_it_works_on_other_threads_and_under_autocast():
    def product():
        with torch.autocast("cuda", torch.bfloat16), torch.inference_mode():
            return torch.eye(2, device="cuda") @ torch.ones(2, 2, device="cuda")

    with ThreadPoolExecutor(1) as pool:
        found = pool.submit(product).result()
    assert (found.dtype, found.tolist()) == (torch.bfloat16, [[1, 1], [1, 1]])


def test_checkpointing_replays_dropout_and_the_cpus_generator_is_left_alone():
    x, before = torch.ones(256, device="cuda", requires_grad=True), torch.get_rng_state()
    y = checkpoint(lambda x: F.dropout(x, 0.5), x, use_reentrant=False)
    y.sum().backward()
    assert torch.equal(x.grad, y) and 0 < y.count_nonzero() < 256
    assert not torch.equal(F.dropout(x, 0.5), y)
    assert torch.equal(torch.get_rng_state(), before)


def test_allowing_tf32_costs_precision():
    x = torch.randn(128, 128, device="cuda", generator=torch.Generator("cuda").manual_seed(0))
    exact, state = x.double() @ x.double(), tf32.read_state()

    def error():
        return (x @ x - exact).norm() / exact.norm()

    assert error() < 1e-6
    torch.set_float32_matmul_precision("high")
    try:
        assert 1e-4 < error() < 1e-3
    finally:
        tf32.write_state(state)


@pytest.mark.skipif(not VIRTUAL_ARCH, reason="it is about the virtual GPU")
class TestOnlyVirtual:
    def test_its_clock_cannot_be_read(self):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        end.record()
        with pytest.raises(RuntimeError, match="not supported"):
            start.elapsed_time(end)

    @pytest.mark.parametrize(
        ("name", "broken", "check"),
        [
            ("operators._host_alias", lambda x: torch.zeros(x.shape, dtype=x.dtype), "arithmetic"),
            ("operators._is_random", lambda name: False, "random numbers"),
            ("operators._Call.check_devices", lambda *_: None, "two devices"),
            ("runtime.refusals", lambda: 0, "machine code"),
        ],
    )
    def test_the_self_test_notices_a_broken_part(self, monkeypatch, name, broken, check):
        from tritonbench_attn.emulator.virtual_gpu import self_test

        monkeypatch.setattr(f"tritonbench_attn.emulator.virtual_gpu.{name}", broken)
        with pytest.raises(RunError, match=f"self-test failed on {check}"):
            self_test.require_passing(TARGETS[VIRTUAL_ARCH])


def test_a_stream_has_a_priority():
    assert torch.cuda.Stream(priority=torch.cuda.current_stream().priority).priority == 0
