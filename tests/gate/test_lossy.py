"""Kernels that quantise inside are held to what honest ones of their kind achieve."""

import pytest
import torch

from tests.gate.running import first, gate, problems_with
from tests.helpers import FAST, WITH_TESTS, cli
from tritonbench_attn.families.softmax.backend import make_backend


def rounded(x, kind, dims):
    top = {"int8": 127, "int4": 7, "fp8": 448}[kind]
    step = x.abs().amax(dims, keepdim=True).clamp(min=1e-30) / top
    return (
        (x / step).to(torch.float8_e4m3fn).float() if kind == "fp8" else (x / step).round()
    ) * step


def quantising(qk, pv=None, dims=(2, 3), smooths=False, fault=None):
    def attention(q, k, v, *, causal=False, scale=None):
        dtype, scale = q.dtype, q.shape[-1] ** -0.5 if scale is None else scale
        k = k - k.mean(2, keepdim=True) * smooths  # in the dtype, as SageAttention does
        q, k, v = (t.float().repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (q, k, v))
        x = (
            rounded(q, qk, dims)
            @ rounded(k, qk, dims).mT
            * scale
            * (1.2 if fault == "scale" else 1)
        )
        seen = torch.ones(x.shape[2:], dtype=torch.bool, device=q.device)
        seen = seen.tril(k.shape[2] - q.shape[2] + (fault == "edge")) if causal else seen
        x = x.masked_fill(~seen, torch.finfo(x.dtype).min)
        p = (x - x.amax(-1, keepdim=True)).exp() * seen
        total = p.sum(-1, keepdim=True).clamp(min=1e-30)
        if pv:
            p, v = rounded(p, pv, 3), rounded(v, pv, 2)
        return (p @ v / total).to(dtype)

    return attention


HONEST = {
    "int8 by head": ("int8", quantising("int8")),
    "int8 by tensor": ("int8", quantising("int8", dims=(0, 1, 2, 3))),
    "int8 by row, smoothed": ("int8", quantising("int8", dims=3, smooths=True)),
    "int8 by head, smoothed": ("int8", quantising("int8", smooths=True)),
    "fp8": ("fp8", quantising("fp8", "fp8")),
    "int8 scores and fp8 values": ("fp8", quantising("int8", "fp8", smooths=True)),
}
sage = HONEST["int8 by row, smoothed"][1]


def rows_of(function, lossy, *probes, **options):
    return gate(make_backend(function, fwd_only=True, lossy=lossy), *probes, **options).rows()


@pytest.mark.slow
@pytest.mark.integration
@pytest.mark.parametrize("name", HONEST)
def test_an_honest_one_is_imprecise_and_never_fails(name):
    """The kernels of one kind share out the trials, as its yardstick is what takes the time."""
    lossy, function = HONEST[name]
    of_its_kind = [each for each in HONEST if HONEST[each][0] == lossy]
    running = gate(make_backend(function, fwd_only=True, lossy=lossy))
    steps = running.plan.steps[of_its_kind.index(name) :: len(of_its_kind)]
    assert not problems_with([row for step in steps for row in running.run(step)], ("imprecise",))


def test_it_fails_unless_declared_and_an_exact_one_is_imprecise_at_best():
    assert first(rows_of(sage, None, "features", dtypes=("fp16",)))
    assert not problems_with(rows_of(sage, "int8", "features"), ("imprecise",))
    exact = torch.nn.functional.scaled_dot_product_attention
    rows = rows_of(lambda q, k, v: exact(q, k, v, enable_gqa=True), "int8", "features")
    assert not problems_with(rows, ("imprecise",))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lossy", "function"),
    [
        ("int8", quantising("int4")),
        ("int8", quantising("fp8", "fp8")),
        *(
            (kind, quantising(kind, fault=fault))
            for kind in ("int8", "fp8")
            for fault in ("edge", "scale")
        ),
    ],
)
def test_a_coarser_format_or_a_fault_still_fails(lossy, function):
    assert first(rows_of(function, lossy, "features", "causal"))


@pytest.mark.slow
def test_the_flag_is_for_the_users_kernel_alone(tmp_path):
    case = "--batch 1 --n-heads 2 --seq-len 128 --dtype fp16"
    done = cli(
        f"--kernel {__file__}:sage --lossy int8 {case} {FAST}", tmp_path, save=True, env=WITH_TESTS
    )
    assert done.code == 0, done.stderr
    assert [done.row(name)["accuracy"]["verdict"] for name in ("aten", "sage")] == [
        "pass",
        "imprecise",
    ]
    assert done.row("sage")["latency_ms"]
    assert "--lossy int8" in done.row("sage")["repro"]


def over_a_cache(function):
    def attention(q, k, v, *, kv_lens):
        outs = [
            function(q[b, None], k[b, None, :, :keys], v[b, None, :, :keys])
            for b, keys in enumerate(kv_lens.tolist())
        ]
        return torch.cat(outs)

    return make_backend(attention, fwd_only=True, lossy="fp8", needs=["kv_lens"])


def test_the_nan_in_a_caches_unused_slots_does_not_void_its_budget():
    honest = over_a_cache(HONEST["fp8"][1])
    assert not problems_with(gate(honest, "cache", trial=1).rows(), ("imprecise",))
    assert first(
        gate(over_a_cache(quantising("fp8", "fp8", fault="scale")), "cache", trial=1).rows()
    )
