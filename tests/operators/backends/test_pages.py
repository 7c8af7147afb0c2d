"""The lists of slots that the serving adapters make, against the reference's own masks."""

import pytest
import torch

from tests.operators.backends.matrix import ALL_CASES
from tritonbench_attn.families.softmax.inputs import make_inputs
from tritonbench_attn.families.softmax.masks import key_ranges, sparse_mask
from tritonbench_attn_operators.backends.pages import Pages, as_lists


def pages_of(inputs):
    tensors = inputs.tensors
    q, k = (tensors[name].transpose(1, 2) for name in "qk")
    return Pages.of(q, k, *map(tensors.get, ("kv_lens", "page_table", "cu_seqlens_q")))


@pytest.mark.parametrize(
    "name",
    [
        *("more queries", "two-sided window", "chunks, more queries", "empty cache", "mixed"),
        *("top-k", "top-k, mixed", "tree in a window", "sparse latent, tree"),
    ],
)
def test_each_query_lists_the_slots_of_the_keys_that_it_sees(name):
    case = ALL_CASES[name]
    inputs = make_inputs(case, "cpu")
    pages, (pools, _, size, _) = pages_of(inputs), inputs.tensors["k"].shape
    sparse = map(inputs.tensors.get, ("key_indices", "tree_mask"))
    keys = pages.visible_keys(case.causal, case.window, case.chunk_size, *sparse)
    starts, slots = as_lists(pages.slots(keys))

    expected, numbered = [], torch.arange(pools * size).view(pools, 1, size, 1)
    for b, (queries, length) in enumerate(case.lengths):
        (first, stop), j = key_ranges(case, queries, length, "cpu"), torch.arange(length)
        is_seen = (first[:, None] <= j) & (j < stop[:, None])
        is_seen &= sparse_mask(case, inputs.tensors, b, slice(0, queries), slice(0, length))
        own = inputs.key_slots(numbered, b).flatten()[:length]
        expected += [sorted(own[row].tolist()) for row in is_seen]
    assert [sorted(row.tolist()) for row in slots.split(starts.diff().tolist())] == expected


@pytest.mark.parametrize("name", ["fp8 cache", "int8 cache"])
def test_each_slot_has_the_latest_scale_of_its_sequence(name):
    inputs = make_inputs(ALL_CASES[name], "cpu")
    descale = inputs.tensors["k_descale"]
    read = pages_of(inputs).slot_scales(descale)
    descale.mul_(3)
    for b, scales in enumerate(descale):
        assert (inputs.key_slots(read().mT[..., None], b) == scales[:, None, None]).all()
