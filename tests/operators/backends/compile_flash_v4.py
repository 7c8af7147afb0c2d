"""Calls flash-attn 4 through the adapters, on fake tensors of a GPU that is not here.

As a program, `ARCH SET` prints the outcomes of one of `SETS` as JSON.
"""

import contextlib
import dataclasses
import functools
import json
import os
import site
import subprocess
import sys

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._pytree import tree_map_only

from tests.helpers import ROOT
from tests.operators.backends.matrix import ALL_CASES, CASES, cache, case
from tests.operators.backends.stand_ins.folders import folder_of
from tritonbench_attn.backends.backend import BACKENDS
from tritonbench_attn.backends.plugins import load_installed_plugins
from tritonbench_attn.backends.selection import unsupported_reasons
from tritonbench_attn.errors import summarize
from tritonbench_attn.families.softmax.binding import Binding
from tritonbench_attn.families.softmax.inputs import Inputs, make_inputs
from tritonbench_attn.reasons import joined
from tritonbench_attn_operators.backends import flash_v4

GPU = torch.device("cuda:0")
FAKE = FakeTensorMode()
READ_IN_SET_UP = ("block_mask", "kv_lens")  # these stay real until the library is called
DIMS = (24, 64, 72, 128, 192, 256)
VARIANTS = {
    "grouped": case(),
    "ungrouped": case(n_heads_kv=4),
    "sinks": case(sinks=True),
    "deterministic": case(deterministic=True),
    "softcap": case(softcap=1.5),
    "small pages": cache(1, (70, 256), capacity=256, page_size=16),
    "large pages": cache(1, (70, 256), capacity=256, page_size=256),
}
BLOCK_VARIANTS = {
    "each head": {"seq_len": 600, "causal": True},
    "shared": {"seq_len": 600, "block_sharing": "all", "window": (300, 5), "sinks": True},
    "one row": {"seq_len": 100, "seq_len_kv": 600, "n_heads_kv": 4, "softcap": 1.5},
    "deterministic": {"deterministic": True},
    "cache": {"seq_len": 1, "seq_len_kv": 700, "kv_lens": (600,), "block_sharing": "all"},
}
SETS = {
    "matrix": CASES,
    "blocks": {name: each for name, each in ALL_CASES.items() if each.block_size},
    "softcap and pages": {name: CASES[name] for name in ("softcap", "small pages", "mixed")},
    "latent": {name: each for name, each in ALL_CASES.items() if "latent" in name},
    # These go through the library's checks for both passes, but are too many to compile.
    "limits": {
        f"{name} {d_head}/{d_head_v}": dataclasses.replace(each, d_head=d_head, d_head_v=d_head_v)
        for name, each in VARIANTS.items()
        for d_head in DIMS
        for d_head_v in DIMS
    },
    "block limits": {
        f"{name} {size} {d_head}/{d_head_v}": case(
            batch=1, block_size=size, d_head=d_head, d_head_v=d_head_v, **fields
        )
        for name, fields in BLOCK_VARIANTS.items()
        for size in (32, 64, 128, 192, 256)
        for d_head, d_head_v in ((64, 64), (96, 96), (128, 128), (192, 128), (256, 256))
    },
}


def flash_v4_outcomes(arch, name):
    program = [sys.executable, "-m", __name__, str(arch), name]
    done = subprocess.run(program, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def fake(x):
    if isinstance(x, FakeTensor):
        return x
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=GPU)


def with_fake_options(attend, *qkv, **options):
    return attend(*qkv, **tree_map_only(torch.Tensor, fake, options))


def outcome(backend, case, backward):
    if reasons := unsupported_reasons(backend, case, GPU):
        return f"skipped: {joined(reasons)}"
    real = make_inputs(case, "cpu").clone(backend.layout)
    learnable = real.learnable if backward and not backend.is_fwd_only(GPU) else ()

    read = READ_IN_SET_UP if not case.top_k else ()  # top-k also makes tensors on q's device
    try:
        with FAKE:
            tensors = {name: x if name in read else fake(x) for name, x in real.tensors.items()}
            inputs = Inputs(case, tensors, fake(real.grad_out))
        with contextlib.nullcontext() if read else FAKE:
            binding = Binding(backend, inputs, learnable)
        with FAKE:
            returned = binding.forward()
            if learnable:  # what autograd's engine would do, if it could start without a driver
                for hook in (returned[0]._backward_hooks or {}).values():
                    hook(binding.grad_out)
                returned[0].grad_fn.apply(binding.grad_out, None)
            else:  # `binding.answer` would refuse a fake tensor
                out = returned[0] if isinstance(returned, tuple) else returned
                assert (out.shape, out.dtype) == (binding.grad_out.shape, binding.grad_out.dtype)
    except NotImplementedError as error:
        return f"skipped: {error}"
    except Exception as error:
        return f"error: {summarize(error)}"
    return "pass"  # the library accepted it


def main(arch, name):
    os.environ |= {
        "FLASH_ATTENTION_ARCH": f"sm_{arch}",
        "CUTE_DSL_ARCH": f"sm_{arch}a" if arch >= 90 else f"sm_{arch}",
        "FLASH_ATTENTION_NUM_SMS": "132",
    }
    site.addsitedir(str(folder_of("flash_v4")))
    torch.cuda.get_device_capability = lambda device=None: divmod(arch, 10)
    load_installed_plugins()
    library = flash_v4.LIBRARY.load()
    for entry in ("flash_attn_func", "flash_attn_varlen_func"):
        setattr(library, entry, functools.partial(with_fake_options, getattr(library, entry)))
    if backward := name.endswith("limits"):
        from cutlass import cute
        from flash_attn.cute import utils

        cute.compile = lambda *_, **__: lambda *_, **__: None
        utils.convert_from_dlpack_leading_static = lambda *_, **__: None  # it needs a driver
    return {
        backend: {c: outcome(BACKENDS[backend], each, backward) for c, each in SETS[name].items()}
        for backend in ("flash_v4", "flash_v4_kvcache")
    }


if __name__ == "__main__":
    print(json.dumps(main(int(sys.argv[1]), sys.argv[2])))
