"""Compiles conch, fla or gpt_oss at head dim 256 for an H100, without the harness or a GPU."""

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
elif sys.argv[1] == "conch":
    from conch.ops.attention.varlen_attention import varlen_attention
    from conch.platforms import current_platform

    type(current_platform).get_device_name = lambda _: "H100"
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
elif sys.argv[1] == "conch":
    page, starts = torch.zeros(1, 256, 1, 256).half(), torch.tensor([0, 128]).int()
    lengths = starts, 128, starts[1:], 128, torch.zeros(1, 16).int()
    varlen_attention(q[0], page, page, *lengths)
    try:
        varlen_attention(q[0], page[:, :8], page[:, :8], *lengths)
    except triton.CompilationError as error:
        print(f"pages of 8 keys: {error.error_message}")
    else:
        raise AssertionError("pages of 8 keys compile")
else:
    attention(q[:, :, None], k, v, torch.zeros(1), 1.0, None, torch.zeros(1, dtype=torch.int32))
print(f"an H100 has {H100_BYTES} bytes of shared memory, and these need {needs}")
assert max(needs.values()) > H100_BYTES
