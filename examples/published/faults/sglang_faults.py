"""SGLang's faults, without the harness. Run it with TRITON_INTERPRET=1 CUDA_VISIBLE_DEVICES=."""

import math

import torch
from sglang.kernels.ops.attention.decode_attention import decode_attention_fwd


def decode(q, k, v, keys):
    """One query of two heads, over the first `keys` slots."""
    out, parts = torch.empty_like(q), torch.empty(1, 2, 1, 32)
    starts, slots, splits = torch.tensor([0, keys]), torch.arange(len(k)), torch.tensor([1])
    decode_attention_fwd(
        q, k, v, out, starts, slots, parts, torch.empty(1, 2, 1), splits, 1, 1.0, 1.0, 1.0
    )
    return float(out[0, 0, 0])


q, ones = torch.zeros(1, 2, 32).half(), torch.ones(2, 1, 32).half()
assert decode(q, ones, ones, keys=2) == 1
found = decode(q, ones, ones, keys=0)
print(f"a query that sees no key gives {found}")
assert math.isnan(found)

# The logits are q[0] and q[1], which are 16.5 and 16. In fp8 both are 16.
q[..., 0], q[..., 1], k = 16.5, 16, torch.eye(2, 32)[:, None]
assert abs(decode(q, k.half(), k.half(), keys=2) - 0.622) < 0.001
found = decode(q, k.to(torch.float8_e4m3fn), k.to(torch.float8_e4m3fn), keys=2)
print(f"an fp8 cache holds these keys exactly, yet the first gets a weight of {found}, not 0.622")
assert found == 0.5
