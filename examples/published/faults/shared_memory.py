"""Compiles gpt_oss or fla at head dim 256 for an H100, without the harness or a GPU."""

import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

H100_BYTES, needs, run = 227 * 1024, {}, JITFunction.run


def compile_only(kernel, *args, warmup, **kwargs):
    needs[kernel.__name__] = run(kernel, *args, warmup=True, **kwargs).metadata.shared


q, k, v = (torch.zeros(1, 128, 1, 256, dtype=torch.float16, requires_grad=True) for _ in "qkv")
if sys.argv[1] == "fla":
    from fla.ops.attn import parallel

    parallel.check_shared_mem = lambda *_: True  # as on an H100
else:
    from gpt_oss.triton.attention import attention

JITFunction.run = compile_only
triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
    )
)
if sys.argv[1] == "fla":
    parallel.parallel_attn(q, k, v).sum().backward()
else:
    attention(q[:, :, None], k, v, torch.zeros(1), 1.0, None, torch.zeros(1, dtype=torch.int32))
print(f"an H100 has {H100_BYTES} bytes of shared memory, and these need {needs}")
assert max(needs.values()) > H100_BYTES
