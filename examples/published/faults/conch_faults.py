"""Conch's faults, without the harness. Run it with TRITON_INTERPRET=1."""

import torch
from conch.ops.attention.varlen_attention import varlen_attention
from triton.runtime.errors import InterpreterError


def mean_of(values, page_size, causal=False):
    """Two queries that weigh all keys alike."""
    v = values.half().view(-1, page_size, 1, 1).repeat(1, 1, 1, 16)
    starts, lengths, table = torch.tensor([0, 2]), torch.tensor([len(values)]), torch.arange(len(v))
    q = torch.zeros(2, 1, 16).half()
    out = varlen_attention(q, v, v, starts, 2, lengths, len(values), table[None], causal=causal)
    return out[-1, 0, 0].item()


found = mean_of(torch.arange(32), 16, causal=True)
print(f"the last of two causal queries averages 0 to 31 as {found}")
assert found == 0.5

found = mean_of(torch.full([1500], 1.3), 1)
print(f"its sums are in fp16, so the mean of 1,500 times 1.3 is {found:.3f}")
assert abs(found - 1.3) > 0.01

try:
    mean_of(torch.ones(48), 48)
except InterpreterError as error:
    print(f"pages of 48 keys: {error}")
else:
    raise AssertionError("pages of 48 keys work")
