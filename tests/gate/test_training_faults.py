"""Three faults that shipped: each passed inference tests, and then broke training."""

import math

import pytest
import torch
from torch.nn.attention import flex_attention as flex

from tests.gate.running import first, gate, problems_with
from tests.helpers import expected_to_fail_from
from tritonbench_attn.problem import Mode

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:flex_attention called without")]


def flex_with_bias(in_place):
    def attention(q, k, v, *, bias=None):
        def add_bias(score, b, h, row, key):
            if in_place:
                score += bias[b, h, row, key]
                return score
            return score + bias[b, h, row, key]

        score_mod = None if bias is None else add_bias
        return flex.flex_attention(q, k, v, score_mod=score_mod, enable_gqa=True)

    return attention


@expected_to_fail_from("torch", (2, 16), "it refuses this score_mod without gradients too")
def test_an_in_place_score_mod_is_caught_by_training(monkeypatch):
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)  # it refuses a CPU backward
    torch.compiler.reset()
    inference = gate(flex_with_bias(True), "training", trial=9, modes=(Mode.FWD_NO_GRAD,))
    assert not problems_with(inference.rows(), ("pass", "imprecise"))

    row = first(gate(flex_with_bias(True), "training", trial=9).rows())
    assert row.case.bias and row.accuracy["summary"].startswith("with gradients, though it works")

    repaired = gate(flex_with_bias(False), "training", trial=9)
    assert not problems_with(repaired.rows(), ("pass", "imprecise"))


def with_mask(prepare_mask):
    def attention(q, k, v, *, mask=None):
        k, v = (x.float().repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
        scores = q.float() @ k.mT / math.sqrt(q.shape[3])
        if mask is not None:
            scores = scores.masked_fill(prepare_mask(mask), -math.inf)
        return (scores.softmax(3) @ v).to(q.dtype)

    return attention


def test_an_in_place_edit_of_the_mask_is_caught_by_checkpoint():
    row = first(gate(with_mask(torch.Tensor.logical_not_), "checkpoint").rows())
    assert row.case.prefix_len and "inside checkpoint" in row.accuracy["summary"]
    assert not problems_with(gate(with_mask(torch.logical_not), "checkpoint").rows())


def with_causal_mask(device_of):
    def attention(q, k, v, *, causal=False):
        queries, keys = q.shape[2], k.shape[2]
        keep = torch.ones(queries, keys, dtype=torch.bool, device=device_of(q))
        keep = keep.tril(keys - queries) if causal else keep
        sdpa = torch.nn.functional.scaled_dot_product_attention
        return sdpa(q.float(), k.float(), v.float(), keep, enable_gqa=True).to(q.dtype)

    return attention


@pytest.mark.parametrize("device", [None, "cpu"])
def test_a_mask_on_another_device_is_caught_by_device(device):
    faulty = with_causal_mask(lambda q: device)
    assert not problems_with(gate(faulty, "negative_logits").rows())
    summary = first(gate(faulty, "device").rows()).accuracy["summary"]
    assert "ones at test_training_faults.py" in summary and "default device" in summary
    assert not problems_with(gate(with_causal_mask(lambda q: q.device), "device").rows())
