from dataclasses import replace

import torch

from tests.families.softmax.random_cases import random_case, serving_case
from tritonbench_attn import Case
from tritonbench_attn.families.softmax.inputs import make_inputs, tensor_shapes

PAGED = Case(3, 4, 2, 1, 10, 8, 8, kv_lens=(10, 0, 5), page_size=4, alibi=True)


def same(first, second):
    return torch.equal(first.float().nan_to_num(7), second.float().nan_to_num(7))


def test_the_seed_changes_the_values_and_nothing_else():
    first, again, other = (make_inputs(PAGED, "cpu", seed).tensors for seed in (1, 1, 2))
    assert all(same(first[name], again[name]) for name in first)
    assert {name for name in first if not same(first[name], other[name])} == set("qkv")


def test_keys_in_use_are_finite_and_every_other_slot_is_nan():
    for case in map(random_case, range(100)):
        inputs = make_inputs(case, "cpu")
        for name, shape in tensor_shapes(case).items():
            assert (inputs.tensors | {"grad_out": inputs.grad_out})[name].shape == shape
        for b, (queries, keys) in enumerate(case.lengths):
            assert inputs.query_rows(inputs.tensors["q"], b).shape[1] == queries
            for name in "kv":
                slots = inputs.key_slots(inputs.tensors[name], b)
                assert slots[:, :keys].isfinite().all() and slots[:, keys:].isnan().all()


def test_pages_are_shuffled_and_each_is_used_once():
    table = make_inputs(PAGED, "cpu").tensors["page_table"].flatten().tolist()
    assert sorted(table) == list(range(9)) != table


def test_alibi_slopes_are_the_geometric_series_of_the_paper():
    slopes = make_inputs(Case(1, 8, 8, 2, 2, 4, 4, alibi=True), "cpu").tensors["alibi_slopes"]
    assert slopes.tolist() == [2**-n for n in range(1, 9)]


def test_fp8_times_its_scale_is_the_original_to_within_rounding():
    inputs = make_inputs(Case(2, 4, 2, 8, 8, 16, 16, dtype="fp8"), "cpu")
    for name, original in inputs.unquantized.items():
        stored, descale = inputs.tensors[name], inputs.tensors[f"{name}_descale"]
        descale = descale.repeat_interleave(stored.shape[1] // 2, 1)[..., None, None]
        assert stored.dtype == torch.float8_e4m3fn and stored.float().abs().max() == 448
        torch.testing.assert_close(
            stored.float() * descale, original.float(), rtol=2**-4, atol=1e-4
        )
    assert inputs.learnable == () and inputs.grad_out.dtype == torch.bfloat16


def test_every_tensor_is_made_on_the_cases_device_and_not_the_default_one():
    for case in (*map(random_case, range(30)), replace(PAGED, dtype="fp8")):
        with torch.device("meta"):
            inputs = make_inputs(case, "cpu")
        assert {t.device.type for t in (*inputs.tensors.values(), inputs.grad_out)} == {"cpu"}


def test_a_clone_shares_no_memory_and_takes_the_layout():
    inputs = make_inputs(Case(2, 4, 2, 3, 5, 8, 8, sinks=True), "cpu")
    clone = inputs.clone("bshd")
    assert clone.tensors["k"].transpose(1, 2).is_contiguous()
    for name, tensor in clone.tensors.items():
        assert torch.equal(tensor, inputs.tensors[name])
        tensor.zero_()
        assert inputs.tensors[name].any()


def test_a_quantised_cache_holds_the_same_values_under_scales_that_all_differ():
    for case in (case for case in map(serving_case, range(200)) if case.kv_dtype):
        stored, exact = make_inputs(case, "cpu"), make_inputs(replace(case, kv_dtype=None), "cpu")
        for b, (_, keys) in enumerate(case.lengths):
            for name in "kv":
                levels, values = (
                    i.key_slots(i.tensors[name], b)[:, :keys] for i in (stored, exact)
                )
                descale = stored.tensors[f"{name}_descale"][b, :, None, None]
                step = descale / 2 if case.kv_dtype == "int8" else values.abs() / 16 + descale
                assert ((levels.float() * descale - values).abs() <= 1.01 * step).all(), case.id
    scales = make_inputs(replace(PAGED, kv_dtype="int8"), "cpu").tensors
    assert (
        len({*scales["k_descale"][::2].flatten().tolist(), *scales["v_descale"][0].tolist()}) == 6
    )


def test_a_latent_v_stays_a_view_of_k():
    inputs = make_inputs(replace(PAGED, d_head_v=4, v_from_k=True, kv_dtype="fp8"), "cpu")
    for each in (inputs, inputs.clone("bshd"), inputs.with_unused_slots(1.0)):
        k, v = each.tensors["k"], each.tensors["v"]
        assert (v.data_ptr(), v.stride(), v.shape[3]) == (k.data_ptr(), k.stride(), 4)
        assert torch.equal(each.tensors["k_descale"], each.tensors["v_descale"])


def test_top_k_lists_as_many_distinct_visible_keys_as_it_can_in_no_order():
    case = Case(2, 1, 1, 40, 50, 8, 8, causal=True, kv_lens=(50, 30), top_k=16)
    indices = make_inputs(case, "cpu").tensors["key_indices"]
    assert (indices.shape, indices.dtype) == ((2, 40, 16), torch.int32)
    for rows, keys in zip(indices.tolist(), case.kv_lens, strict=True):
        for position, row in enumerate(rows, keys - 40):
            listed = [index for index in row if index != -1]
            assert len(set(listed)) == len(listed) == max(0, min(16, position + 1))
            assert set(listed) <= set(range(position + 1))
        assert rows[-1] != sorted(rows[-1])


def test_every_sequence_has_the_same_tree_in_an_order_of_its_own():
    masks = make_inputs(Case(4, 1, 1, 7, 9, 8, 8, tree=(2, 2)), "cpu").tensors["tree_mask"]
    marked = [row.nonzero().flatten().tolist() for row in masks[0]]
    assert marked == [[0], [0, 1], [0, 2], [0, 1, 3], [0, 1, 4], [0, 2, 5], [0, 2, 6]]
    assert len(masks.unique(dim=0)) > 2
    for mask in masks:
        assert torch.equal(mask, mask.tril()) and torch.equal(mask, mask.int() @ mask.int() > 0)
        assert mask.sum(0).sort().values.tolist() == [1, 1, 1, 1, 3, 3, 7]
