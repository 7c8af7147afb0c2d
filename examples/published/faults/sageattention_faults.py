"""SageAttention 1's faults, without the harness. Run it with TRITON_INTERPRET=1."""

import torch
from sageattention import sageattn
from sageattention.attn_qk_int8_per_block_causal import forward

torch.Tensor.is_cuda = True  # it asserts this, and the interpreter needs no GPU

# V is all ones, so any weighted mean of it is 1. The padding of the last tile takes a share.
q, k = torch.randn(2, 1, 1, 8, 64).half()
out = sageattn(q, k, torch.ones_like(k))
print(f"the mean of 8 ones is {out.mean():.2f}")
assert out.max() < 0.9

# 64 keys have one scale. What lies after it in memory reaches the output.
ones, after = torch.ones(1, 1, 64, 64), torch.tensor([1.0, torch.nan])
out = forward(
    ones.char(), ones.char(), ones.half(), torch.ones(1, 1, 1, 1), after[:1].view(1, 1, 1, 1)
)
print(f"with NaN after K's scales, {out.isnan().sum()} causal outputs are NaN")
assert out.isnan().any()

k = torch.randn(1, 1, 64, 64).half() + 1
before = k.clone()
sageattn(before, k, before)
print(f"the caller's K moved by {(k - before).mean():.2f}")
assert not torch.equal(k, before)
