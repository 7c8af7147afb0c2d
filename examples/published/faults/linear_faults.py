"""Faults of vLLM's and SGLang's chunked delta rules, without the harness.

Run it with TRITON_INTERPRET=1 CUDA_VISIBLE_DEVICES=, and give it `vllm` or `sglang`.
"""

import contextlib
import importlib
import sys

import torch
import triton.language as tl
from triton.runtime.autotuner import Autotuner
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

library = sys.argv[1]
folder = {
    "vllm": "vllm.third_party.flash_linear_attention.ops",
    "sglang": "sglang.kernels.ops.attention.fla",
}[library]

# Each row names a chunk's sequence and its place there. The kernels compute only these chunks.
index = importlib.import_module(f"{folder}.index")
index.async_tensor_h2d = lambda table, **_: table  # vLLM's copy to the GPU
found = index.prepare_chunk_indices(torch.tensor([0, 5, 5, 14]), 64).tolist()
print(f"sequences of 5, 0 and 9 tokens have the chunks [[0, 0], [2, 0]], not {found}")
assert found == [[0, 0], [1, 0]]


def kda(q, k, v, log_decay, beta):
    """Returns each token's first output. q, k and v are [tokens, 16], for one head."""
    q, k, v = (each[None, :, None].half() for each in (q, k, v))
    gates = torch.full(k.shape, log_decay), torch.full(k.shape[:3], beta)
    pool, slots = torch.zeros(1, 1, 16, 16), torch.tensor([0])
    out = importlib.import_module(f"{folder}.kda").chunk_kda(q, k, v, *gates, 1.0, pool, slots)
    return [round(each, 3) for each in out[0, :, 0, 0].tolist()]


def dot(builder, a, b, *rest, original=InterpreterBuilder.create_dot):
    """The interpreter would multiply the bits of bf16 numbers as integers."""
    if a.dtype.is_bf16():
        a, b = (TensorHandle((x.data.astype("u4") << 16).view("f4"), tl.float32) for x in (a, b))
    return original(builder, a, b, *rest)


if library == "sglang":
    # There is no GPU to select, or to time configurations on.
    importlib.import_module(f"{folder}.utils").custom_device_ctx = contextlib.nullcontext
    Autotuner.prune_configs = lambda tuner, _: tuner.configs[:1]
    Autotuner._bench = lambda *_, **__: [0.0]
    # Unlike the compiler, the interpreter follows no alias, and gives a loop plain integers.
    importlib.import_module(f"{folder}.op").exp2 = lambda x: tl.exp2(x)
    states = importlib.import_module(f"{folder}.chunk_delta_h")
    states.range = lambda count: [tl.full([], each, tl.int32) for each in range(count)]
    InterpreterBuilder.create_dot = dot

    same = torch.eye(16)[[0] * 16]
    assert max(kda(same, same, same, log_decay=-5.5, beta=0.5)) < 0.51
    found = kda(same, same, same, log_decay=-10.0, beta=0.5)
    print(f"a log_decay of -10 leaves each token only its own write of 0.5, not {found}")
    assert found[:9] == [0.5] * 9 and found[-1] > 0.9

    # Only the first token writes, and each query reads that with a factor that bf16 cannot hold.
    first = torch.eye(17, 16) * torch.eye(17)[:, :1]
    found = kda(torch.full((17, 16), 1 + 2**-9), first, first, log_decay=0.0, beta=1.0)
    print(f"in fp16, each output should be 1.002, and they are {found}")
    assert found == [1.002] * 16 + [1]
