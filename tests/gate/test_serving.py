"""Faults in packed batches, pages, masks, fp8 and dropout, planted around the eager backend."""

import dataclasses
import functools
import re

import pytest
import torch

from tests.gate import honest
from tests.gate.running import first, gate, problems_with
from tritonbench_attn.backends.backend import BACKENDS
from tritonbench_attn.families.softmax.backend import make_backend


def aten_with(**changes):
    """Each keyword that is given passes through its function first."""
    aten = BACKENDS["aten"]

    @functools.wraps(aten.function)
    def attention(q, k, v, **keywords):
        changed = {n: change(keywords[n]) for n, change in changes.items() if n in keywords}
        return aten.function(q, k, v, **keywords | changed)

    return dataclasses.replace(aten, function=attention)


def shifted_inside(edges):
    return torch.cat([edges[:1], (edges[1:-1] + 1).clamp(max=edges[-1]), edges[-1:]])


def swapping_row_and_key(function):
    return lambda score, b, h, row, key: function(score, b, h, key, row)


def with_no_slope(function):
    return lambda score, *index: score + (function(score, *index) - score).detach()


FAULTS = {
    "sequences leak": ("packed", "^out", {"cu_seqlens_k": shifted_inside}),
    "mixed batch loses a key": ("packed", "^out", {"kv_lens": lambda n: n - (n > 100).int()}),
    "pages in order": ("cache", "^out", {"page_table": lambda table: table.sort().values}),
    "first head's mask": ("masks", "^out", {"mask": lambda mask: mask[:, :1]}),
    "score indices swapped": ("masks", "^out", {"score_mod": swapping_row_and_key}),
    "score has no slope": ("masks", "^d[qk]", {"score_mod": with_no_slope}),
    "relative bias mirrored": ("gradients", "^out", {"relative_bias": lambda b: b.flip(1)}),
    "first sequence's descale": ("fp8", "^out", {"v_descale": lambda d: d[:1].expand_as(d)}),
    "descale of another head": ("fp8", "^out", {"k_descale": lambda d: d.roll(1, 1)}),
    "dropout ignored": ("dropout", "noise", {"dropout_p": lambda p: 0.0}),
    "dropout too strong": ("dropout", "noise", {"dropout_p": lambda p: 1.5 * p}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FAULTS)
def test_the_probe_that_is_meant_for_a_fault_catches_it(name):
    probe, says, changes = FAULTS[name]
    assert re.search(says, first(gate(aten_with(**changes), probe).rows()).accuracy["summary"])


@pytest.mark.slow
def test_dropout_that_checkpointing_cannot_replay_fails():
    own = torch.Generator().manual_seed(0)

    def attention(q, k, v, *, causal=False, dropout_p=0.0):
        class Dropping(honest.Eager):
            def softmax(self, x):
                kept = torch.rand(x.shape, generator=own) >= dropout_p
                return super().softmax(x) * kept / (1 - dropout_p)

        return Dropping()(q, k, v, causal=causal)

    summary = first(gate(attention, "dropout").rows()).accuracy["summary"]
    assert "inside checkpoint" in summary and "other weights" in summary


def test_deterministic_means_bit_for_bit():
    def attention(q, k, v, *, causal=False, deterministic=False):
        order = torch.randperm(q.shape[3])  # the same sum, in another order
        return honest.upcast(q[..., order], k[..., order], v, causal=causal)

    assert not problems_with(gate(attention, "race", trial=2).rows())
    assert (
        "despite deterministic"
        in first(gate(attention, "race", trial=3).rows()).accuracy["summary"]
    )


@pytest.mark.parametrize(
    ("needs", "is_so"),
    [
        (["page_table"], lambda case: case.page_size),
        (["cu_seqlens_q", "cu_seqlens_k"], lambda case: case.packed_kv),
        (["causal", "kv_lens"], lambda case: case.causal and case.kv_lens),
    ],
)
def test_a_kernel_that_needs_a_layout_gets_dense_probes_in_it(needs, is_so):
    backend = make_backend(BACKENDS["aten"].function, prepares=True, needs=needs)
    rows = list(gate(backend, "negative_logits").rows())
    assert len(rows) == 5 and all(is_so(row.case) for row in rows)
    assert not problems_with(rows, ("pass", "imprecise"))
