"""vLLM's unified_attention: packed queries over a paged cache, with its split-KV path."""

import torch
from vllm.v1.attention.ops.triton_unified_attention import unified_attention

from tritonbench_attn import register_backend


@register_backend(fwd_only=True, layout="bshd", contiguous=True, unequal_head_dims=False,
                  needs=["page_table", "cu_seqlens_q"])  # fmt: skip
def vllm(q, k, v, *, page_table, kv_lens, cu_seqlens_q, max_seqlen_q, causal=False, scale=None,
         window=None, softcap=None, alibi_slopes=None, sinks=None):  # fmt: skip
    left, right = window or (-1, -1)
    if not causal and (left != right or alibi_slopes is not None):
        raise NotImplementedError("without a causal mask: symmetric windows only, and no ALiBi")
    (tokens, heads, dim), out = q[0].shape, torch.empty_like(q)
    sums = torch.empty(2, tokens, heads, 16, device=q.device)
    parts = torch.empty(tokens, heads, 16, 1 << (dim - 1).bit_length(), device=q.device)
    # It reads the table to the end of a tile of keys, which would fail a third of the trials.
    page_table = torch.nn.functional.pad(page_table, (0, 64))
    with torch.cuda.device(q.device):
        unified_attention(
            q[0], k, v, out[0], cu_seqlens_q, max_seqlen_q, kv_lens, int(kv_lens.max()),
            dim**-0.5 if scale is None else scale, causal, (left, right), page_table, softcap or 0,
            None, None, None, 128 // k.shape[2], 16, parts, *sums, alibi_slopes, sinks=sinks,
        )  # fmt: skip
    return out
