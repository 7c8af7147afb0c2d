import itertools

import pytest
from torch.utils._python_dispatch import TorchDispatchMode

from tests.families.softmax import naive
from tests.families.softmax.random_cases import random_case, serving_case, stripes
from tritonbench_attn import Case
from tritonbench_attn.families.softmax.counts import count_work
from tritonbench_attn.families.softmax.inputs import make_inputs
from tritonbench_attn.problem import Mode

MILLION = 1 << 20


def visible_pairs(case):
    mask_mod = stripes if case.mask_mod else None
    tensors = make_inputs(case, "cpu").tensors
    return [
        (b, h, row, key)
        for b, (queries, keys) in enumerate(case.lengths)
        for h, row, key in itertools.product(range(case.n_heads), range(queries), range(keys))
        if naive.visible(case, b, h, row, key, mask_mod, tensors)
    ]


def test_flops_and_bytes_equal_a_brute_force_count():
    for seed in range(300):
        case = (serving_case if seed % 2 else random_case)(seed, longest=9)
        pairs, work = visible_pairs(case), count_work(case)
        flops = 2 * (case.d_head + case.d_head_v) * len(pairs)
        modes = (Mode.FWD, Mode.FWD_NO_GRAD, Mode.BWD, Mode.FWD_BWD)
        products = (case.d_head, case.d_head_v, case.d_head_v, case.d_head, case.d_head)
        backward = 2 * sum(products) * len(pairs)  # S, dP, dV, dQ and dK
        expected = [flops, flops, backward, flops + backward]
        assert [work.flops(mode) for mode in modes] == expected, seed

        rows = case.n_heads * sum(queries for queries, _ in case.lengths)
        keys = len({(b, h // case.group_size, key) for b, h, _, key in pairs})
        bias = {
            None: 0,
            "full": 2 * len(pairs),
            "head": 2 * case.n_heads * case.seq_len_kv,
            "relative": 4 * case.n_heads * (case.seq_len + case.seq_len_kv - 1),
        }[case.bias]
        cached = keys * (case.d_head + case.d_head_v * (not case.v_from_k))
        touched = (
            2 * rows * (case.d_head + case.d_head_v) + cached * (1 if case.kv_dtype else 2) + bias
        )
        assert [work.bytes(mode) for mode in modes] == [touched * n for n in (1, 1, 2, 3)], seed


def test_causal_flops_are_not_simply_halved_at_unequal_lengths():
    case = Case(1, 1, 1, 2, 100, 8, 8, causal=True)
    assert count_work(case).pairs == 99 + 100


def test_bytes_count_the_keys_in_use_and_not_the_cache():
    small, large = (Case(2, 8, 1, 1, slots, 64, 64, kv_lens=(10, 3)) for slots in (10, 9000))
    assert count_work(small).bytes(Mode.FWD) == count_work(large).bytes(Mode.FWD)


def test_fp8_reads_one_byte_and_writes_two():
    work = count_work(Case(1, 1, 1, 4, 4, 8, 8, dtype="fp8"))
    assert work.bytes(Mode.FWD) == 3 * 32 + 2 * 32


@pytest.mark.parametrize(
    ("fields", "a_token", "tokens"),
    [
        ({}, 2 * 1088, 4096),
        ({"v_from_k": True}, 2 * 576, 4096),
        ({"v_from_k": True, "kv_dtype": "fp8"}, 576, 4096),
        ({"v_from_k": True, "top_k": 2048}, 2 * 576, 2048),
        ({"v_from_k": True, "top_k": 8192}, 2 * 576, 4096),
    ],
)
def test_deepseeks_decode_reads_each_latent_once(fields, a_token, tokens):
    work = count_work(Case(1, 128, 1, 1, 4096, 576, 512, **fields))
    assert work.bytes(Mode.FWD) == a_token * tokens + 2 * 128 * 1088
    assert work.flops(Mode.FWD) == 2 * 1088 * 128 * tokens


def test_a_node_of_a_tree_sees_the_cache_and_its_ancestors():
    work = count_work(Case(3, 1, 1, 7, 100, 8, 8, causal=True, tree=(2, 2)))
    assert work.pairs == 3 * (7 * 93 + 1 + 2 * 2 + 4 * 3)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if hasattr(result, "numel"):
            self.elements = max(self.elements, result.numel())
        return result


def triangle(n):
    return n * (n + 1) // 2


@pytest.mark.parametrize(
    ("fields", "pairs"),
    [
        ({}, MILLION**2),
        ({"causal": True}, triangle(MILLION)),
        ({"window": (4095, 0)}, 4096 * MILLION - triangle(4095)),
        ({"prefix_len": 1000}, triangle(MILLION) + triangle(999)),
        ({"causal": True, "doc_lens": (1024,) * 1024}, 1024 * triangle(1024)),
        ({"causal": True, "kv_lens": (1000,), "page_size": 16}, triangle(1000)),
    ],
)
def test_a_million_tokens_need_no_dense_mask(fields, pairs):
    case = Case.of(batch=1, n_heads=128, seq_len=MILLION, d_head=128, **fields)
    with LargestTensor() as largest:
        work = count_work(case)
    assert work.flops(Mode.FWD) == 128 * 512 * pairs
    assert 0 < largest.elements <= MILLION
