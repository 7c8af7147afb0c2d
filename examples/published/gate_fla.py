"""flash-linear-attention's parallel_attn: causal, forward and backward."""

import torch
from fla.ops.attn import parallel_attn

from tritonbench_attn import register_backend


@register_backend(layout="bshd", needs=["causal"], unequal_lengths=False, unequal_head_dims=True)
def fla(q, k, v, *, causal, scale=None, window=None, sinks=None, cu_seqlens_q=None,
        cu_seqlens_k=None):  # fmt: skip
    if (cu_seqlens_q is None) != (cu_seqlens_k is None):
        raise NotImplementedError("queries and keys are packed alike")
    keys = window[0] + 1 if window and window[0] >= 0 else None
    starts = None if cu_seqlens_q is None else cu_seqlens_q.long()
    with torch.cuda.device(q.device):
        return parallel_attn(q, k, v, None, scale, keys, starts, sink_bias=sinks)
