import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from tests.gate import honest
from tests.gate.running import first, gate, problems_with
from tritonbench_attn.errors import UsageError
from tritonbench_attn.families.softmax.signatures import backend_for_signature

NOT_FAIL = ("pass", "imprecise")


def test_the_sdpa_builtin_needs_no_wrapper():
    backend = backend_for_signature(scaled_dot_product_attention, "sdpa")
    assert backend.keywords == {"causal", "scale", "dropout_p", "mask", "bias"}
    assert not problems_with(gate(backend, "features", "causal", "masks").rows(), NOT_FAIL)


def test_is_causal_must_be_top_left():
    def bottom_right(query, key, value, is_causal=False, scale=None):
        return honest.upcast(query, key, value, causal=is_causal, scale=scale)

    rows = list(gate(bottom_right, "causal").rows())
    assert "top-left" in first(rows).accuracy["summary"]
    assert rows[0].verdict == "pass" and {row.case.group_size for row in rows} == {1}


def flash_like(
    q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0
):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    options = {"scale": softmax_scale, "window": window_size, "softcap": softcap}
    return honest.upcast(q, k, v, causal=causal, **options).transpose(1, 2)


def test_flash_attns_signature_needs_no_wrapper():
    rows = list(gate(flash_like, "features", "strides").rows())
    assert not problems_with(rows)
    assert all(any(getattr(r.case, n) and r.verdict for r in rows) for n in ("window", "softcap"))


def test_flash_attn_4_spells_no_bound_as_none():
    def attention(q, k, v, softmax_scale=None, causal=False, window_size=(None, None)):
        assert -1 not in window_size
        window = tuple(-1 if side is None else side for side in window_size)
        return flash_like(q, k, v, 0.0, softmax_scale, causal, window), None

    assert not problems_with(gate(attention, "window", trial=6).rows())


def test_a_default_scale_of_one_is_not_mistaken_for_the_usual():
    def attention(q, k, v, causal, softmax_scale=1.0):
        return flash_like(q, k, v, 0.0, softmax_scale, causal)

    assert not problems_with(gate(attention, "features", trial=1).rows())


def test_flash_attns_varlen_signature_gets_packed_batches():
    def varlen(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
        softmax_scale=None, causal=False,
    ):  # fmt: skip
        rows, keys = cu_seqlens_q.diff().tolist(), cu_seqlens_k.diff().tolist()
        assert (max(rows), max(keys)) == (max_seqlen_q, max_seqlen_k)
        sequences = zip(q.split(rows), k.split(keys), v.split(keys), strict=True)
        return torch.cat(
            [flash_like(*(x[None] for x in s), 0.0, softmax_scale, causal)[0] for s in sequences]
        )

    rows = list(gate(varlen, "packed", "causal").rows())
    assert not problems_with(rows) and all(row.case.packed_kv for row in rows if row.verdict)


def test_a_required_parameter_that_is_unknown_is_named():
    with pytest.raises(UsageError, match="'block_size'"):
        backend_for_signature(lambda q, k, v, block_size, is_causal=False: q, "kernel")
