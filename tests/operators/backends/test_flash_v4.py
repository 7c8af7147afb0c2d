from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.operators.backends.compile_flash_v4 import flash_v4_outcomes
from tests.operators.backends.matrix import cache, case, faults, packed
from tritonbench_attn.backends.backend import BACKENDS
from tritonbench_attn.families.softmax.binding import Binding
from tritonbench_attn.families.softmax.inputs import make_inputs
from tritonbench_attn_operators.backends import flash_v4

NARROW_VALUES = {"d_head": 192, "d_head_v": 128}


@pytest.fixture
def on(monkeypatch):
    """Sets the architecture. The library's stand-in gives only the right shape."""

    def attend(q, k, v, **_):
        return q[..., :1] * k.mean() * v.new_ones(v.shape[-1]), None

    library = SimpleNamespace(flash_attn_func=attend, flash_attn_varlen_func=attend)
    monkeypatch.setattr(flash_v4.LIBRARY, "load", lambda: library)
    return lambda arch: monkeypatch.setattr(flash_v4, "architecture", lambda device: arch)


@pytest.mark.parametrize(
    ("arch", "refused", "reason"),
    [
        (90, case(**NARROW_VALUES), "grouped heads with unequal head dims"),
        (90, packed((5, 7), (5, 7), **NARROW_VALUES), "grouped heads with unequal head dims"),
        (90, case(n_heads_kv=4, d_head_v=128), r"head dims \(64, 128\)"),
        (120, case(sinks=True, deterministic=True), "sinks or deterministic mode"),
        (120, case(d_head=256), r"head dims \(256, 256\)"),
    ],
)
def test_a_limit_of_the_backward_skips_the_backward_alone(on, arch, refused, reason):
    inputs = make_inputs(refused, "cpu").clone("bshd")
    on(arch)
    Binding(BACKENDS["flash_v4"], inputs).run(backward=False)
    binding = Binding(BACKENDS["flash_v4"], inputs, inputs.learnable)
    binding.run(backward=False)
    with pytest.raises(NotImplementedError, match=f"no backward for {reason}"):
        binding.run(backward=True)
    on(100)
    Binding(BACKENDS["flash_v4"], inputs, inputs.learnable).run(backward=True)


@pytest.mark.parametrize(("arch", "is_skipped"), [(80, 0), (90, 1), (100, 1), (120, 0)])
def test_only_some_gpus_limit_the_head_dims_of_pages(on, arch, is_skipped):
    on(arch)
    paged = cache(1, (40,), d_head=72, page_size=16, softcap=1.5)
    assert (
        len(list(BACKENDS["flash_v4_kvcache"].why_not(paged, torch.device("cuda")))) == is_skipped
    )


def test_splits_are_chosen_for_the_longest_sequence_and_not_for_the_cache(monkeypatch):
    library = mock.Mock()
    monkeypatch.setattr(flash_v4.LIBRARY, "load", lambda: library)
    inputs = make_inputs(cache(1, (9, 70), capacity=300), "cpu").clone("bshd")
    Binding(BACKENDS["flash_v4_kvcache"], inputs).forward()
    assert library.flash_attn_varlen_func.call_args.kwargs["max_seqlen_k"] == 70


@pytest.mark.exhaustive
@pytest.mark.parametrize("arch", [89, 90, 100, 120])
def test_the_library_refuses_nothing_that_we_let_through(arch):
    dense, cached = flash_v4_outcomes(arch, "limits").values()
    assert faults(dense) == faults(cached) == {}
    for name in ("grouped 64/64", "ungrouped 192/128", "softcap 128/128"):
        assert dense[name] == "pass"
    assert cached["small pages 128/128"] == "pass"


@pytest.mark.exhaustive
def test_softcap_and_pages_compile_for_an_a100():
    dense, cached = flash_v4_outcomes(80, "softcap and pages").values()
    assert [dense["softcap"], cached["small pages"], cached["mixed"]] == ["pass"] * 3
