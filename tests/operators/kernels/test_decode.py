import pytest
import torch

from tests.operators.kernels.judging import DEVICE, assert_passes, inputs_for
from tritonbench_attn_operators.kernels import decode, tuning
from tritonbench_attn_operators.kernels.decode import MAX_SPLITS, decode_attention, split_count

CACHE = {"batch": 3, "n_heads": 6, "n_heads_kv": 1, "seq_len": 1, "seq_len_kv": 700}
RAGGED = CACHE | {"kv_lens": (700, 0, 129), "causal": True}
DEEPSEEK = {"d_head": 576, "d_head_v": 512, "v_from_k": True}
CASES = {
    "full cache": CACHE,
    "lengths": RAGGED,
    "several tokens": RAGGED | {"seq_len": 5, "kv_lens": (700, 2, 129), "dtype": "fp16"},
    "several tiles of tokens": RAGGED | {"batch": 1, "seq_len": 30, "kv_lens": (650,)},
    "pages of 16": RAGGED | {"page_size": 16, "seq_len": 2},
    "pages of 48": RAGGED | {"page_size": 48, "d_head": 80},
    "pages larger than a tile": RAGGED | {"page_size": 256, "n_heads_kv": 2},
    "window": RAGGED | {"window": (400, 0), "seq_len": 3},
    "everything": RAGGED | {"sinks": True, "alibi": True, "softcap": 3.0, "seq_len": 2},
    "fp32": RAGGED | {"dtype": "fp32", "sinks": True},
    "latent attention": RAGGED | {"d_head": 576, "d_head_v": 512, "n_heads": 16, "page_size": 64},
    "mixed batch": RAGGED
    | {"seq_len": 9, "q_lens": (1, 0, 9), "page_size": 16, "sinks": True, "alibi": True},
    "fp8 cache": RAGGED | {"kv_dtype": "fp8", "n_heads_kv": 2},
    "int8 pages": RAGGED | {"kv_dtype": "int8", "page_size": 16, "dtype": "fp16", "softcap": 3.0},
    "v from k": RAGGED | {"v_from_k": True, "d_head": 80, "d_head_v": 48},
    "DeepSeek": RAGGED | DEEPSEEK | {"batch": 1, "kv_lens": (300,), "n_heads": 32},
    "top-k": RAGGED | {"top_k": 100, "seq_len": 3, "alibi": True},
    "top-k in a mixed batch": RAGGED | {"top_k": 100, "seq_len": 4, "q_lens": (1, 0, 4)},
    "tree": RAGGED | {"tree": (2, 2), "seq_len": 7, "kv_lens": (700, 7, 129), "causal": False},
    "chunks": RAGGED | {"chunk_size": 349, "seq_len": 5, "kv_lens": (700, 2, 129), "causal": False},
    "all that is served": RAGGED
    | {"d_head": 192, "d_head_v": 128, "v_from_k": True, "kv_dtype": "fp8", "page_size": 16}
    | {"top_k": 90, "tree": (2,), "seq_len": 3, "kv_lens": (700, 3, 129), "chunk_size": 500},
}


@pytest.mark.slow
@pytest.mark.parametrize("fields", CASES.values(), ids=CASES)
def test_split_keys_match_the_reference(fields):
    assert_passes("triton_decode", inputs_for(**fields))
    assert tuning.chosen["splits"] > 1


@pytest.mark.parametrize("fields", [{}, {"page_size": 16, "sinks": True, "seq_len": 4}])
def test_a_short_cache_needs_no_merge(fields):
    short = {"seq_len_kv": 200, "kv_lens": (200, 0, 65)}
    assert_passes("triton_decode", inputs_for(**RAGGED | short | fields))
    assert tuning.chosen["splits"] == 1


@pytest.mark.parametrize("has_fp8", [True, False], ids=["native", "from its bits"])
def test_every_e4m3_value_is_read_exactly(monkeypatch, has_fp8):
    gpu = tuning.gpu_of(DEVICE)
    if has_fp8 and not gpu.has_fp8:
        pytest.skip("this GPU has no fp8")
    monkeypatch.setattr(decode, "gpu_of", lambda _: gpu._replace(has_fp8=has_fp8))
    bits = torch.arange(256, device=DEVICE).to(torch.uint8).view(1, 1, 1, 256)
    k, v = (x.view(torch.float8_e4m3fn) for x in (torch.zeros_like(bits), bits))
    q, one = torch.zeros_like(bits, dtype=torch.bfloat16), torch.ones(1, 1, device=DEVICE)
    out = decode_attention(q, k, v, k_descale=one, v_descale=one)
    torch.testing.assert_close(out, v.to(q.dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("fields", "changed", "message"),
    [
        ({"kv_dtype": "int8"}, {"v_descale": None}, "needs k_descale and v_descale"),
        ({}, {"k_descale": torch.ones(1, 2)}, "no other takes them"),
        ({}, {"key_indices": torch.zeros(1, 3, 4)}, r"key_indices must be \[1, 2, 4\]"),
        ({}, {"tree_mask": torch.ones(2, 2)}, r"tree_mask must be \[1, 2, 2\]"),
        ({}, {"chunk_size": 0}, "chunk_size must be positive"),
    ],
)
def test_arguments_that_would_be_misread_are_refused(fields, changed, message):
    with pytest.raises(ValueError, match=message):
        decode_attention(**inputs_for(seq_len=2, **fields).tensors | changed)


def test_splits_follow_the_multiprocessors():
    assert split_count(programs=8, keys=32768, multiprocessors=132) == 33
    assert split_count(programs=8, keys=32768, multiprocessors=40) == 10
    assert split_count(programs=1024, keys=32768, multiprocessors=132) == 1
    assert split_count(programs=8, keys=512, multiprocessors=132) == 4
    assert split_count(programs=1, keys=2**20, multiprocessors=132) == MAX_SPLITS
