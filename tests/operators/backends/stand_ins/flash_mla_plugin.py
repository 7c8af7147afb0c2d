"""For --plugin: the real Python of SGLang's build of FlashMLA, over stand-ins for its operators.

The assertions are those of FlashMLA's C++.
"""

import math
from unittest import mock

import torch
from folders import use
from stand_in import StandIn, unread

from tritonbench_attn_operators.backends import flash_mla
from tritonbench_attn_operators.backends.library import architecture


class Current:
    @staticmethod
    def sparse_prefill_fwd(q, kv, indices, *rest):
        assert architecture(q.device) >= 100 and q.shape[2] == 512
        return Legacy.sparse_prefill_fwd(q, kv, indices, *rest)


class Legacy:
    @staticmethod
    def dense_decode_fwd(q, k, d_v, counts, pages, scale, causal, schedule, splits):
        assert architecture(q.device) == 90 and q.dtype == k.dtype
        assert (k.shape[1], k.shape[3], d_v) == (64, 576, 512)
        assert q.stride(3) == k.stride(3) == pages.stride(1) == counts.stride(0) == 1
        kernel = StandIn(scale, causal, key_counts=counts, pages=pages)
        return kernel.forward(q, k, k[..., :d_v]), unread(1), unread(1), unread(1)

    @staticmethod
    def sparse_prefill_fwd(q, kv, indices, scale, d_v, sinks, *_):
        assert q.dtype == kv.dtype == torch.bfloat16 and indices.dtype == torch.int32
        assert q.shape[1] in (64, 128) and kv.shape[1] == 1 and d_v == 512
        assert indices.shape[:2] == (len(q), 1) and indices.shape[2] % 128 == 0
        assert q.stride(2) == kv.stride(2) == indices.stride(2) == 1
        is_valid = (indices >= 0) & (indices < len(kv))
        keys = torch.where(is_valid.mT, kv[indices[:, 0].clamp(0, len(kv) - 1), 0].float(), 0)
        logits = (q.float() @ keys.mT * scale).masked_fill(~is_valid, -math.inf)
        total = logits.logsumexp(-1) if sinks is None else logits.logsumexp(-1).logaddexp(sinks)
        weights = torch.where(is_valid, (logits - total[..., None]).exp(), 0)
        return (weights @ keys[..., :d_v]).to(q.dtype), unread(1), unread(1)


use("flash_mla")
with mock.patch.object(torch.ops, "load_library"):  # its extensions need the CUDA driver
    library = flash_mla.LIBRARY.load()
library.flash_mla_interface.get_ops = lambda use_legacy: Legacy if use_legacy else Current
flash_mla.LIBRARY.is_machine_code = False
