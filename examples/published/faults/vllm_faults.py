"""vLLM's faults, without the harness. Run it with TRITON_INTERPRET=1 CUDA_VISIBLE_DEVICES=."""

import math

import torch
from triton.runtime.interpreter import InterpreterBuilder
from vllm.v1.attention.ops.triton_unified_attention import unified_attention


def mean_of_ones(queries, keys, table, causal=True, window=-1, heads=1, **features):
    """Each query's, with all logits equal."""
    q, v = torch.zeros(queries, heads, 16).half(), torch.ones(2, 16, 1, 16).half()
    out, starts, lengths = torch.full_like(q, 7), torch.tensor([0, queries]), torch.tensor([keys])
    unified_attention(
        q, v, v, out, starts, queries, lengths, keys, 1.0, causal, (window, window), table,
        0, None, None, None, **features,
    )  # fmt: skip
    return [round(mean, 2) for mean in out[:, 0, 0].tolist()]


table = torch.tensor([[0, 1]])
found = mean_of_ones(4, 4, table, causal=False, window=1)
print(f"in a two-sided window, the means of ones are {found}")
assert found[0] == 1 and found[-1] == 0

sink, slope = torch.zeros(1), torch.tensor([8.0])
found = mean_of_ones(2, 2, table, sinks=sink, alibi_slopes=slope)
print(f"ALiBi leaves each query its own key and an equal sink, so 0.5 and 0.5, not {found}")
assert found == [0.5, 1]

found = mean_of_ones(3, 2, table)
print(f"of three causal queries over two keys, the first sees none: {found}")
assert math.isnan(found[0])

splitting = {
    "seq_threshold_3D": 8,
    "num_par_softmax_segments": 16,
    "softmax_segm_output": torch.empty(4, 7, 16, 16),
    "softmax_segm_max": torch.empty(4, 7, 16),
    "softmax_segm_expsum": torch.empty(4, 7, 16),
}
assert mean_of_ones(1, 2, table, **splitting) == [1]
found = mean_of_ones(1, 0, table, **splitting)
print(f"when it splits the keys, an empty sequence's output stays as it was: {found}")
assert found == [7]

load, addresses = InterpreterBuilder.create_masked_load, set()


def watched_load(builder, pointers, mask, *more):
    addresses.update(pointers.data[mask.data].tolist())
    return load(builder, pointers, mask, *more)


InterpreterBuilder.create_masked_load = watched_load
mean_of_ones(2, 2, table[:, :1])
print("it reads the entry after the end of a table of one page")
assert table[0, 1].data_ptr() in addresses

store, stored = InterpreterBuilder.create_masked_store, {}


def watched_store(builder, pointers, values, mask, *more):
    for address, value in zip(pointers.data[mask.data], values.data[mask.data], strict=True):
        stored.setdefault(address, set()).add(float(value))
    return store(builder, pointers, values, mask, *more)


InterpreterBuilder.create_masked_store = watched_store
mean_of_ones(4, 4, table, causal=False, window=1, heads=5)
print("in groups of five heads, tiles overlap and two programs store unlike values for a query")
assert any(len(values) > 1 for values in stored.values())

stored.clear()
assert mean_of_ones(4, 19, table, window=1, heads=7, **splitting) == [1] * 4
sums = stored[splitting["softmax_segm_expsum"][2, 0, 0].data_ptr()]
print(f"under a window, they store {sums} as the sum of a split in which the query sees nothing")
assert sums == {0, 1}
