"""gpt-oss's kernel skips the cache, unlike its own reference. Run it with TRITON_INTERPRET=1."""

import torch
from gpt_oss.triton.attention import attention, attention_ref

q, k, sinks = (
    torch.zeros(1, 1, 1, 1, 64).half(),
    torch.zeros(1, 65, 1, 64).half(),
    torch.tensor([-9.0]),
)
v = torch.ones_like(k)
v[:, 64] = 0  # the query's own key
arguments = q, k, v, sinks, 0.125, None, torch.tensor([64], dtype=torch.int32)
out, expected = attention(*arguments).mean(), attention_ref(*arguments).mean()
print(f"after 64 cached ones it gives {out:.2f}, and its reference {expected:.2f}")
assert out == 0 and expected > 0.9
