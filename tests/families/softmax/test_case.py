import dataclasses
import json
import math
import pickle

import pytest

from tests.families.softmax.random_cases import random_case
from tritonbench_attn import Case, UsageError
from tritonbench_attn.problem import Source

BASE = {"batch": 2, "n_heads": 8, "seq_len": 16, "d_head": 64}
FUNCTION = Source("mods.py:f", "0123456789ab")

# Stored results are matched by these ids: a change here breaks every user's history.
PINNED = [
    ({}, "b2-h8-s16-d64-bf16"),
    ({"n_heads_kv": 2, "seq_len_kv": 32, "d_head_v": 48}, "b2-h8x2-s16x32-d64x48-bf16"),
    ({"dtype": "fp8", "causal": True}, "b2-h8-s16-d64-fp8-causal"),
    ({"window": (7, -1)}, "b2-h8-s16-d64-bf16-win7_inf"),
    ({"softcap": 50, "scale": 0.0625}, "b2-h8-s16-d64-bf16-cap50-scale0.0625"),
    ({"alibi": True, "sinks": True, "bias": "head"}, "b2-h8-s16-d64-bf16-alibi-sinks-headbias"),
    ({"kv_lens": (3, 0), "page_size": 4}, "b2-h8-s16-d64-bf16-kv3_0-page4"),
    (
        {"q_lens": (16, 1), "kv_lens": (2, 16), "packed_kv": True},
        "b2-h8-s16-d64-bf16-q16_1-kv2_16-packed",
    ),
    ({"prefix_len": 0}, "b2-h8-s16-d64-bf16-prefix0"),
    ({"chunk_size": 4}, "b2-h8-s16-d64-bf16-chunk4"),
    (
        {"seq_len": 256, "doc_lens": (128, 32, 64, 32)},
        "b2-h8-s256-d64-bf16-docs32to128.29d338ca5047",
    ),
    ({"mask_mod": FUNCTION}, "b2-h8-s16-d64-bf16-mask.0123456789ab"),
    ({"score_mod": FUNCTION}, "b2-h8-s16-d64-bf16-score.0123456789ab"),
    ({"capture": FUNCTION}, "b2-h8-s16-d64-bf16-capture.0123456789ab"),
    ({"dropout": 0.1, "deterministic": True}, "b2-h8-s16-d64-bf16-drop0.1-det"),
    ({"kv_dtype": "int8", "v_from_k": True}, "b2-h8-s16-d64-bf16-int8cache-latent"),
    ({"block_size": 8}, "b2-h8-s16-d64-bf16-block8-density0.5"),
    (
        {"block_size": 8, "block_density": 0.25, "block_sharing": "group"},
        "b2-h8-s16-d64-bf16-block8-density0.25-groupblocks",
    ),
    ({"top_k": 4, "tree": (3, 4)}, "b2-h8-s16-d64-bf16-top4-tree3_4"),
]


def case(**fields):
    return Case.of(**BASE | fields)


@pytest.mark.parametrize(("fields", "expected"), PINNED)
def test_ids_are_stable(fields, expected):
    assert case(**fields).id == expected


def test_every_field_but_the_label_has_a_pinned_id():
    pinned = {*BASE, *(name for fields, _ in PINNED for name in fields)}
    assert pinned == {field.name for field in dataclasses.fields(Case)} - {"label"}


@pytest.mark.slow
def test_distinct_problems_have_distinct_ids():
    close = [
        *(case(scale=scale) for scale in (0.0, 0.125, math.nextafter(0.125, 1), -0.125)),
        *(case(window=window) for window in ((0, 0), (1, 11), (11, 1), (-1, 0), (0, -1))),
        *(case(batch=4, kv_lens=lens) for lens in ((1, 2, 3, 4), (1, 3, 2, 4), (1, 2, 2, 4))),
    ]
    distinct = {*close, *(case(**fields) for fields, _ in PINNED), *map(random_case, range(500))}
    assert len({each.id for each in distinct}) == len(distinct)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"window": (-1, -1)}, {}),
        ({"window": [3, 0], "kv_lens": [1, 2]}, {"window": (3, 0), "kv_lens": (1, 2)}),
        ({"softcap": 30}, {"softcap": 30.0}),
        ({"label": "a name"}, {}),
        ({"mask_mod": Source("moved.py:f", FUNCTION.digest)}, {"mask_mod": FUNCTION}),
    ],
)
def test_one_problem_has_one_id(first, second):
    assert {case(**first), case(**second)} == {case(**first)}
    assert case(**first).id == case(**second).id


def test_a_case_survives_json_and_pickle():
    for original in (*map(random_case, range(100)), *(case(**fields) for fields, _ in PINNED)):
        restored = Case.from_dict(json.loads(json.dumps(original.to_dict())))
        assert restored == original == pickle.loads(pickle.dumps(original))
        assert restored.to_dict() == original.to_dict()


def test_a_stored_case_has_the_fixed_fields_and_ignores_later_ones():
    stored = case().to_dict()
    assert stored == BASE | {
        "n_heads_kv": 8,
        "seq_len_kv": 16,
        "d_head_v": 64,
        "dtype": "bf16",
        "causal": False,
        "window": None,
        "softcap": None,
        "scale": None,
    }
    assert Case.from_dict(stored | {"from_the_future": 1}) == case()


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        *(({"batch": size}, "batch must be") for size in (0, -1, 2**31, 1.0, True, "2", None)),
        ({"n_heads_kv": 3}, "multiple of n_heads_kv"),
        ({"dtype": "bf61"}, "Did you mean 'bf16'"),
        *(({"softcap": value}, "softcap") for value in (0, -1, math.inf, math.nan)),
        *(({"scale": value}, "scale") for value in (math.inf, math.nan)),
        *(({"dropout": value}, "dropout") for value in (1, -0.1, math.nan)),
        ({"bias": "row"}, "unknown bias"),
        *(({"window": value}, "window") for value in ((1,), (1, 2, 3), (-2, 0), (1.5, 0))),
        ({"kv_lens": (1,)}, "batch is 2"),
        *(({"kv_lens": lens}, "kv_lens must be") for lens in ((17, 1), (-1, 1))),
        ({"q_lens": (16, 1)}, "need kv_lens"),
        ({"q_lens": (3, 1), "kv_lens": (3, 1)}, "longest of q_lens"),
        ({"page_size": 4}, "need kv_lens"),
        ({"page_size": 0, "kv_lens": (1, 1)}, "page_size"),
        ({"packed_kv": True}, "packed_kv needs"),
        ({"prefix_len": -1}, "prefix_len"),
        ({"prefix_len": 2, "causal": True}, "leave causal off"),
        ({"doc_lens": (8, 7)}, "add up"),
        ({"doc_lens": (8, 8), "kv_lens": (1, 1)}, "cannot be combined"),
        ({"page_size": 4, "kv_lens": (1, 1), "bias": "full"}, "take no bias"),
        ({"kv_dtype": "int4"}, "unknown kv_dtype"),
        *(({"kv_dtype": "fp8", "dtype": dtype}, "bf16 or fp16") for dtype in ("fp8", "fp32")),
        ({"v_from_k": True, "d_head_v": 65}, "at most d_head"),
        ({"v_from_k": True, "dropout": 0.1}, "dropout cannot"),
        ({"top_k": 0}, "top_k must be"),
        *(({"tree": tree}, "tree must be") for tree in ((), (0,), (15.0,))),
        ({"tree": (2, 2)}, "7 nodes, so seq_len cannot be 16"),
        ({"tree": (9,) * 99}, "over 2.31 - 1 nodes"),
        ({"tree": (15,), "kv_lens": (16, 15)}, "one has only 15"),
        ({"tree": (15,), "kv_lens": (16, 16), "q_lens": (16, 16)}, "combined with q_lens"),
    ],
)
def test_an_impossible_case_names_its_cause(fields, cause):
    with pytest.raises(UsageError, match=cause):
        case(**fields)


def test_every_feature_has_a_column_and_nearly_every_one_a_flag():
    from tritonbench_attn.families.softmax.case import FEATURES
    from tritonbench_attn.results.frame import COLUMNS
    from tritonbench_attn.workloads.case_options import OPTIONS

    assert set(FEATURES) - set(COLUMNS) == {"window"}  # which has one for each side
    assert set(FEATURES) - set(OPTIONS) == {"packed_kv", "capture"}
