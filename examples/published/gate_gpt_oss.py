"""gpt-oss's attention: causal with sinks, forward only. Its queries may follow a cache."""

import torch
from gpt_oss.triton.attention import attention

from tritonbench_attn import register_backend


@register_backend(fwd_only=True, layout="bshd", contiguous=True, unequal_head_dims=False,
                  needs=["causal", "sinks"], head_dims=[64, 128, 256])  # fmt: skip
def gpt_oss(q, k, v, *, causal, sinks, scale=None, window=None):
    if q.shape[1] > k.shape[1]:
        raise NotImplementedError("every query needs a key")
    start = torch.tensor([k.shape[1] - q.shape[1]], dtype=torch.int32, device=q.device)
    keys = window[0] + 1 if window and window[0] >= 0 else None
    scale = q.shape[3] ** -0.5 if scale is None else scale
    with torch.cuda.device(q.device):
        out = attention(q.unflatten(2, (k.shape[2], -1)), k, v, sinks, scale, keys, start)
    return out.view(q.shape)
