import json

import pytest

from tritonbench_attn import LinearCase, UsageError, register_backend
from tritonbench_attn.backends.backend import BACKENDS
from tritonbench_attn.backends.plugins import backend_for
from tritonbench_attn.family import read_case
from tritonbench_attn.problem import Mode

QWEN = {
    "variant": "gdn",
    "batch": 2,
    "n_heads": 32,
    "n_heads_kv": 16,
    "seq_len": 100,
    "d_head": 128,
}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, "gdn-b2-h32x16-s100-d128-bf16"),
        (
            {"variant": "mamba2", "d_head_v": 64, "scale": 1},
            "mamba2-b2-h32x16-s100-d128x64-bf16-scale1",
        ),
        ({"q_lens": [0, 100], "initial_state": True}, "gdn-b2-h32x16-s100-d128-bf16-q0_100-state"),
        (
            {"pool_size": 8, "padding": 1, "dtype": "fp16"},
            "gdn-b2-h32x16-s100-d128-fp16-pool8-pad1",
        ),
        ({"deterministic": True, "label": "x"}, "gdn-b2-h32x16-s100-d128-bf16-det"),
    ],
)
def test_its_id_is_pinned_and_it_is_stored_whole_with_the_fixed_fields(fields, expected):
    case = LinearCase.of(**QWEN | fields)
    stored = json.loads(json.dumps(case.to_dict()))
    assert case.id == expected
    assert read_case(stored) == case
    assert {"seq_len_kv", "dtype", "causal", "window", "softcap", "scale"} <= stored.keys()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"variant": "mamba"}, "Did you mean 'mamba2'"),
        ({"n_heads_kv": 5}, "must be a multiple of n_heads_kv"),
        ({"dtype": "fp8"}, "not in fp8"),
        ({"q_lens": [100]}, "batch is 2"),
        ({"q_lens": [5, 6]}, "longest of q_lens"),
        ({"pool_size": 1}, "cannot hold 2 sequences"),
        ({"padding": 1}, "padding needs pool_size"),
        ({"pool_size": 4, "padding": 2}, "one less than batch"),
        ({"window": [4, 0]}, "cannot have window"),
        ({"seq_len": "long"}, "seq_len"),
    ],
)
def test_an_impossible_case_is_refused(fields, message):
    with pytest.raises(UsageError, match=message):
        read_case(QWEN | fields)


def test_flops_and_bytes_are_those_of_the_recurrence():
    prefill = LinearCase.of(**QWEN)
    assert prefill.flops(Mode.FWD) == 6 * 128 * 128 * 32 * 200
    assert prefill.flops(Mode.FWD_BWD) == 3 * prefill.flops(Mode.FWD)
    assert round(prefill.flops(Mode.FWD) / prefill.bytes(Mode.FWD)) == 127
    assert LinearCase.of(**QWEN | {"variant": "gla"}).flops(Mode.FWD) == 4 * 128 * 128 * 32 * 200
    decode = LinearCase.of(**QWEN | {"batch": 3, "seq_len": 1, "pool_size": 64, "padding": 1})
    assert decode.tokens == 2
    assert decode.bytes(Mode.FWD) == 2 * (4 * 2**20 + 2 * (2 * 16 + 2 * 32) * 128 + 4 * 2 * 32)


def test_a_signature_decides_the_family_and_perhaps_the_variant():
    assert backend_for(lambda q, k, v, beta: v, "f").claimed_variants == ("delta",)
    assert backend_for(lambda q, k, v, beta=1.0: v, "f").family == "softmax"
    with pytest.raises(UsageError, match="gla or mamba2: give --variant"):
        _ = backend_for(lambda q, k, v, log_decay: v, "f").claimed_variants
    register_backend(lambda q, k, v, log_decay, beta: v, name="f", variants=["kda"])
    assert BACKENDS["f"].claimed_variants == ("kda",)


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"variants": ["gdn"]}, "gdn has the gate beta, which it does not name"),
        ({"variants": "gla"}, "takes a list"),
        ({"variants": ["rwkv"]}, "unknown variant"),
        ({"variants": ["gla"], "kv_dtypes": ["fp8"]}, "option of linear attention 'kv_dtypes'"),
        ({"variants": ["gla"], "batch_invariant": True}, "softmax attention only"),
    ],
)
def test_a_wrong_declaration_is_refused(declared, message):
    with pytest.raises(UsageError, match=message):
        register_backend(lambda q, k, v, log_decay: v, name="f", **declared)
