import pytest
import torch

from tests.operators.kernels.judging import DEVICE, assert_passes, inputs_for
from tritonbench_attn_operators.kernels.flash import flash_attention

BOTH = pytest.mark.parametrize("name", ["triton_flash", "triton_flash_tma"])
PACKED = {"batch": 4, "q_lens": (0, 150, 1, 70), "kv_lens": (9, 200, 0, 70), "seq_len_kv": 200}
CASES = {
    "plain": {"seq_len": 256},
    "causal": {"causal": True, "seq_len": 300, "dtype": "fp16"},
    "one token": {"seq_len": 1, "causal": True},
    "more keys": {"causal": True, "seq_len": 5, "seq_len_kv": 333},
    "rows that see nothing": {"causal": True, "seq_len": 300, "seq_len_kv": 70},
    "groups of three": {"batch": 3, "n_heads": 6, "n_heads_kv": 2, "seq_len": 40, "alibi": True},
    "odd head dims": {"d_head": 40, "d_head_v": 7},
    "head dims short of their tiles": {"d_head": 40, "d_head_v": 24, "seq_len": 71},
    "widest heads": {"d_head": 256, "d_head_v": 192, "seq_len": 70},
    "window of one": {"window": (0, 0)},
    "wide window": {"window": (300, 129), "seq_len": 700, "n_heads": 1},
    "left bound alone": {"window": (65, -1), "seq_len_kv": 400},
    "window past any length": {"window": (2**31 - 1, 2**31 - 1)},
    "softcap": {"softcap": 2.0, "causal": True},
    "huge softcap": {"softcap": 1e6},
    "negative scale": {"scale": -0.3},
    "zero scale": {"scale": 0.0, "causal": True},
    "sinks": {"sinks": True, "causal": True, "seq_len_kv": 100},
    "everything": {"sinks": True, "alibi": True, "softcap": 5.0, "window": (140, 3)},
    "cache": {"batch": 3, "kv_lens": (300, 0, 129), "seq_len_kv": 300, "causal": True},
    "packed": PACKED | {"packed_kv": True, "causal": True, "sinks": True, "n_heads_kv": 1},
    "packed around blocks of rows": {"batch": 6, "seq_len": 33, "sinks": True, "packed_kv": True}
    | dict.fromkeys(("q_lens", "kv_lens"), (1, 1, 15, 17, 16, 33)),
    "packed queries over a cache": PACKED | {"window": (20, 0)},
}


@pytest.mark.slow
@BOTH
@pytest.mark.parametrize("fields", CASES.values(), ids=CASES)
def test_matches_the_reference(name, fields):
    assert_passes(name, inputs_for(**fields))


@pytest.mark.parametrize("fields", [{}, {"softcap": 30.0, "sinks": True}, {"alibi": True}])
def test_fp32_is_not_run_as_tf32(fields):
    assert_passes("triton_flash", inputs_for(dtype="fp32", seq_len=70, **fields))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["causal", "groups of three", "everything", "cache", "packed"])
def test_fp8(name):
    assert_passes("triton_flash_tma", inputs_for(**CASES[name] | {"dtype": "fp8"}))


@BOTH
@pytest.mark.parametrize("order", [(0, 2, 1, 3), (3, 2, 1, 0)], ids=["bshd", "reversed"])
def test_any_strides(name, order):
    def relaid(inputs):
        tensors = inputs.tensors | {"grad_out": inputs.grad_out}
        return inputs.with_tensors(
            **{n: t.permute(order).contiguous().permute(order) for n, t in tensors.items()}
        )

    assert_passes(name, inputs_for(batch=2, seq_len=70, causal=True), prepare=relaid)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("size", [-60000.0, -100.0, 100.0, 60000.0])
def test_equal_logits_of_any_size_give_the_mean(dtype, size):
    """Products reach 1e11, where a fused exponent overflows and a log-sum-exp loses the count."""
    q = torch.full((1, 1, 64, 32), abs(size), dtype=dtype, device=DEVICE)
    k = torch.full((1, 1, 320, 32), 2.0 ** int(abs(size) ** 0.25), dtype=dtype, device=DEVICE)
    q[..., 1:] = 0
    v = torch.arange(320, device=DEVICE).remainder(8).to(dtype).view(1, 1, -1, 1).requires_grad_()
    out = flash_attention(q, k if size > 0 else -k, v, scale=0.7)
    out.sum().backward()
    torch.testing.assert_close(out, torch.full_like(out, 3.5))
    torch.testing.assert_close(v.grad, torch.full_like(v, 64 / 320), rtol=0.01, atol=0)


def test_a_hugely_negative_first_tile_does_not_poison_later_ones():
    inputs = inputs_for(seq_len=20, seq_len_kv=400, dtype="fp16")
    q, k = inputs.tensors["q"], inputs.tensors["k"]
    q[..., 0], k[..., 0] = 60000, 0
    k[:, :, :128, 0] = -60000
    kept = flash_attention(q, k[:, :, 128:], inputs.tensors["v"][:, :, 128:])
    torch.testing.assert_close(flash_attention(q, k, inputs.tensors["v"]), kept)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_offsets_past_32_bits(axis):
    """The buffer is 4 GiB of address space, of which a few pages are touched."""
    shape, strides = [1, 1, 1, 32], [32, 32, 32, 1]
    shape[axis], strides[axis] = (1100, 2**21) if axis == 2 else (3, 2**30 + 32)
    dense = torch.randn(shape, device=DEVICE, generator=torch.Generator(DEVICE).manual_seed(0))
    dense = dense.bfloat16()
    spread = dense.new_empty_strided(shape, strides).copy_(dense)
    expected = flash_attention(dense[:, :, :4], dense, dense)
    assert torch.equal(flash_attention(spread[:, :, :4], spread, spread), expected)


@pytest.mark.slow
def test_inside_torch_compile():
    def layer(x):
        return flash_attention(x * 2, x, x, causal=True) + x

    x = inputs_for(seq_len=20).tensors["q"].requires_grad_()
    eager, compiled = layer(x), torch.compile(layer, backend="aot_eager")(x)
    assert torch.equal(compiled, eager)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (compiled, eager)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: {"k": t["k"][..., :16]}, "same head dim"),
        (lambda t: {"v": t["v"][:, :, :9]}, "k and v may differ"),
        (lambda t: {"k": t["k"].float()}, "one dtype"),
        (lambda t: {"q": t["q"].repeat(2, 1, 1, 1)}, "2 sequences"),
        (lambda t: {"q": t["q"][:, :1]}, "must divide"),
        (lambda t: {"sinks": t["q"].new_zeros(3)}, r"sinks must be \[2\]"),
        (lambda t: {"cu_seqlens_q": t["q"].new_zeros(2)}, "needs max_seqlen_q"),
        (lambda t: {"softcap": 0.0}, "must be positive"),
    ],
)
def test_arguments_that_do_not_fit_are_refused(change, message):
    tensors = inputs_for().tensors
    with pytest.raises(ValueError, match=message):
        flash_attention(**tensors | change(tensors))
