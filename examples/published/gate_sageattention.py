"""SageAttention 1, which computes its logits in int8."""

import torch
from sageattention import sageattn

from tritonbench_attn import register_backend


@register_backend(fwd_only=True, lossy="int8", contiguous=True, unequal_head_dims=False,
                  head_dims=[64, 96, 128])  # fmt: skip
def sageattention(q, k, v, *, causal=False, scale=None):
    if causal and q.shape[2] != k.shape[2]:
        raise NotImplementedError("a causal mask needs equal lengths")
    with torch.cuda.device(q.device):
        # It subtracts K's mean in place, which would fail every trial.
        return sageattn(q, k.clone(), v, is_causal=causal, sm_scale=scale)
