import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.operators.backends.compile_flash_v4 import flash_v4_outcomes
from tests.operators.backends.matrix import (
    awkward_tables,
    cache,
    case,
    faults,
    latent,
    packed,
    passed,
)
from tritonbench_attn.backends.backend import BACKENDS
from tritonbench_attn.families.softmax.binding import Binding
from tritonbench_attn.families.softmax.blocks import expanded
from tritonbench_attn.families.softmax.inputs import make_inputs
from tritonbench_attn.families.softmax.masks import key_ranges
from tritonbench_attn_operators.backends import flash_v4

NARROW_VALUES = {"d_head": 192, "d_head_v": 128}


@pytest.fixture
def on(monkeypatch):
    """Sets the architecture. The library's stand-in gives only the right shape."""

    def attend(q, k, v, **_):
        return q[..., :1] * k.mean() * v.new_ones(v.shape[-1]), None

    library = SimpleNamespace(flash_attn_func=attend, flash_attn_varlen_func=attend)
    monkeypatch.setattr(flash_v4.LIBRARY, "load", lambda: library)
    lists = SimpleNamespace(BlockSparseTensorsTorch=lambda *lists, block_size: (lists, block_size))
    monkeypatch.setitem(sys.modules, "flash_attn.cute.block_sparsity", lists)
    return lambda arch: monkeypatch.setattr(flash_v4, "architecture", lambda device: arch)


@pytest.mark.parametrize(
    ("arch", "refused", "reason"),
    [
        (90, case(**NARROW_VALUES), "grouped heads with unequal head dims"),
        (90, packed((5, 7), (5, 7), **NARROW_VALUES), "grouped heads with unequal head dims"),
        (90, case(n_heads_kv=4, d_head_v=128), r"head dims \(64, 128\)"),
        (120, case(sinks=True, deterministic=True), "sinks or deterministic mode"),
        (120, case(block_size=128), "a block mask"),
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


def pairs_in(counts, indices, tile, shape):
    """Expands lists of tiles to [B, H, rows, columns], with any overhang of the last tiles."""
    is_listed = torch.arange(indices.shape[3]) < counts[..., None]
    assert (indices.diff() > 0)[is_listed[..., 1:]].all()
    tiles = torch.zeros_like(is_listed).scatter(3, indices.long(), is_listed)
    pairs = tiles.repeat_interleave(tile[0], 2).repeat_interleave(tile[1], 3)
    return pairs.expand(*shape[:2], -1, -1)


def masks_of(inputs):
    """Gives the pairs that the band and the lengths leave, and those that the table keeps."""
    sparse, table = inputs.case, inputs.tensors["block_mask"]
    rows, keys = torch.arange(sparse.seq_len), torch.arange(sparse.seq_len_kv)
    ranges = [key_ranges(sparse, *lengths, "cpu") for lengths in sparse.lengths]
    in_band = [(first[:, None] <= keys) & (keys < stop[:, None]) for first, stop in ranges]
    kept = [expanded(each, sparse.block_size, rows, keys) for each in table]
    return torch.stack(in_band)[:, None], torch.stack(kept)


@pytest.mark.parametrize(
    ("arch", "sparse"),
    [
        (90, case(block_size=64, seq_len=300, seq_len_kv=450, causal=True)),
        (90, case(block_size=128, seq_len=700, seq_len_kv=385, causal=True, d_head=256)),
        (90, case(block_size=192, seq_len=577, window=(127, 191), block_sharing="group")),
        (90, case(block_size=64, seq_len=320, window=(126, 62), block_sharing="all")),
        (100, case(block_size=256, seq_len=1100, seq_len_kv=1300, window=(700, 1))),
        (100, case(block_size=128, seq_len=100, seq_len_kv=700, causal=True)),
        (90, cache(70, (600, 0, 257), 700, block_size=64, causal=True)),
        (100, cache(1, (600, 129), 700, block_size=128, window=(300, 0))),
    ],
)
def test_the_lists_hold_the_visible_tiles_and_mark_those_that_need_a_mask(
    on, monkeypatch, arch, sparse
):
    on(arch)
    backend = BACKENDS["flash_v4_kvcache" if sparse.kv_lens else "flash_v4"]
    assert not list(backend.why_not(sparse, torch.device("cuda")))
    monkeypatch.setattr(flash_v4, "entry_point", lambda *_: lambda *_, **options: options)
    with awkward_tables():
        inputs = make_inputs(sparse, "cpu").clone("bshd")
    options = Binding(backend, inputs).forward()
    in_band, kept = masks_of(inputs)
    visible = in_band & kept
    backward = [] if sparse.kv_lens else ["block_sparse_tensors_bwd"]
    for keyword in ("block_sparse_tensors", *backward):
        lists, tile = options[keyword]
        if keyword.endswith("bwd"):
            tile, in_band, visible = tile[::-1], in_band.mT, visible.mT
        cut, whole = (pairs_in(*pair, tile, visible.shape) for pair in (lists[:2], lists[2:]))
        assert not (cut & whole).any()
        is_needed = torch.nn.functional.max_pool2d(visible.float(), tile, ceil_mode=True) > 0
        assert torch.equal((cut | whole)[..., :: tile[0], :: tile[1]], is_needed)
        cut, whole = (x[..., : visible.shape[2], : visible.shape[3]] for x in (cut, whole))
        assert torch.equal(whole | (cut & in_band), visible)
        assert (lists[0].shape[1] == 1) == (sparse.block_sharing == "all")


@pytest.mark.parametrize(
    ("arch", "sparse", "reason"),
    [
        (90, case(block_size=32), "--block-size that is a multiple of 64"),
        (100, case(block_size=128, seq_len=129), "--block-size that is a multiple of 256"),
        (100, latent(1, (70,), block_size=128), "a block mask needs head dims of at most 256"),
        (100, latent(1, (70,), block_size=128, top_k=8), "and no top-k"),
    ],
)
def test_a_block_mask_that_it_cannot_follow_is_declined(on, arch, sparse, reason):
    on(arch)
    (said,) = BACKENDS["flash_v4"].why_not(sparse, torch.device("cuda"))
    assert reason in said


@pytest.mark.exhaustive
@pytest.mark.parametrize("arch", [89, 90, 100, 120])
def test_the_library_takes_the_lists_of_both_passes(arch):
    dense, cached = flash_v4_outcomes(arch, "block limits").values()
    assert faults(dense) == faults(cached) == {}
    assert "cache 128 128/128" in passed(cached)
    assert ("each head 256 128/128" in passed(dense)) == (arch != 120)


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
