"""Faults from public reports, which a gate with fixed levels and values did not reach."""

import math

import pytest
import torch

from tests.gate.complete import Complete
from tests.gate.running import first, gate

pytestmark = pytest.mark.slow


class MaskColumnIn16Bits(Complete):
    """ml-explore/mlx#3360: a prefill reads its bias with a signed 16-bit column."""

    def logits(self, s, k):
        if s.bias is not None and s.q.shape[1] > 8:
            s.bias = s.bias[..., s.key % 2**15]
        return super().logits(s, k)


class DecodeLseInAnotherOrder(Complete):
    """vllm-project/flash-attention#87: a split decode permutes a group's log-sum-exps."""

    def store(self, s, out, lse):
        is_decode = len(s.lengths) > 1 and all(queries == 1 for queries, _ in s.lengths)
        if is_decode and len(s.key) > 256 and s.window is None and s.alibi_slopes is None:
            lse = lse.unflatten(0, (len(s.k), -1)).roll(1, 1).flatten(0, 1)
        return out, lse


class WideLatentIsNotCausal(Complete):
    """ROCm/aiter#3046: the fp8 variant for 128 heads has no causal mask."""

    def visible(self, s):
        is_variant = s.q_descale is not None and len(s.q) == 128 * len(s.k)
        if is_variant and s.q.shape[2] == 576 and 1 < s.q.shape[1] <= 4:
            s.causal = False
        return super().visible(s)


class PaddingTimesZero(Complete):
    """ROCm/aotriton#47: padding is set to minus infinity, and then scaled."""

    def softmax(self, s, x):
        if s.scale is None or len(s.key) % 64 == 0:
            return super().softmax(s, x)
        padding = torch.full_like(x[..., :1], -math.inf) * abs(s.scale)
        return torch.cat([x, padding], 2).softmax(2)[..., :-1]


@pytest.mark.parametrize(
    ("kernel", "probe"),
    [
        (MaskColumnIn16Bits, "long"),
        (DecodeLseInAnotherOrder, "models"),
        (WideLatentIsNotCausal, "models"),
        (PaddingTimesZero, "extremes"),
    ],
)
def test_it_is_caught(kernel, probe):
    assert first(gate(kernel(), probe).rows()).status == "ok"
