"""Conch's varlen_attention: packed queries over a paged cache."""

import torch
from conch.ops.attention.varlen_attention import varlen_attention

from tritonbench_attn import register_backend


@register_backend(fwd_only=True, layout="bshd", contiguous=True, unequal_head_dims=False,
                  needs=["page_table", "cu_seqlens_q"])  # fmt: skip
def conch(q, k, v, *, page_table, kv_lens, cu_seqlens_q, max_seqlen_q, causal=False, scale=None,
          softcap=None):  # fmt: skip
    with torch.cuda.device(q.device):
        return varlen_attention(
            q[0], k, v, cu_seqlens_q, max_seqlen_q, kv_lens, int(kv_lens.max()), page_table,
            causal=causal, scale=scale, softcap=softcap or 0.0,
        )[None]  # fmt: skip
