"""--dump: each script fails while its fault is there, and passes once it is mended."""

import subprocess
import sys

import pytest
from safetensors.torch import load_file

from tests.gate import edited
from tests.helpers import user_environment

pytestmark = [pytest.mark.slow, pytest.mark.integration]

WITHOUT_THE_HARNESS = """
import runpy, sys
sys.modules["tritonbench_attn"] = None
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""

FLASH = """
import torch
def attention(q, k, v, softmax_scale=None, causal=False):
    if causal:
        raise NotImplementedError
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out = torch.nn.functional.scaled_dot_product_attention(
        q.double(), k.double(), v.double(), scale=softmax_scale, enable_gqa=True
    ).to(q.dtype)
    return (out.flip(1) if {is_faulty} else out).transpose(1, 2)
"""

CACHED = """
import torch
kept = {{}}
def attention(q, k, v):
    out = torch.nn.functional.scaled_dot_product_attention(
        q.double(), k.double(), v.double(), enable_gqa=True
    ).to(q.dtype)
    if not {is_faulty}:
        return out
    return kept.setdefault((q.data_ptr(), q.shape), (q, out))[1].clone()
"""

TRITON = """
import torch, triton
import triton.language as tl

@triton.autotune([triton.Config({{"BLOCK": 256}}), triton.Config({{"BLOCK": 512}})], key=[])
@triton.jit
def copy(X, Out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, 256 if {is_faulty} else BLOCK)
    tl.store(Out + at, tl.load(X + at, at < n, 0.0), at < n)

def attention(q, k, v):
    wide = q.double(), k.double(), v.double()
    x = torch.nn.functional.scaled_dot_product_attention(*wide, enable_gqa=True)
    x = x.to(q.dtype).contiguous()
    out = torch.empty_like(x)
    copy[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, out, x.numel())
    return out
"""


def repro(folder, *, with_harness=False):
    start = [] if with_harness else ["-c", WITHOUT_THE_HARNESS]
    command = [sys.executable, *start, folder / "repro.py"]
    return subprocess.run(command, env=user_environment(), cwd="/", capture_output=True).returncode


@pytest.mark.parametrize("fault", ["wide", "dq", "raise", "crash"])
def test_the_script_needs_no_harness_and_follows_the_fault(tmp_path, fault):
    edited.write(tmp_path, fault)
    done = edited.check(tmp_path, "--probe head_dims --dtype bf16 --dump out")
    folder = tmp_path / "out/attention-1"
    assert done.code == 1 and "out/attention-1" in done.stdout
    stored = load_file(folder / "tensors.safetensors")
    assert {"q", "k", "v"} <= stored.keys()
    if fault in ("wide", "dq"):
        assert {"grad_out", "answer.out", "reference.out", "reference.dq"} <= stored.keys()
    assert repro(folder) == 1
    edited.write(tmp_path)
    assert repro(folder) == 0


@pytest.mark.parametrize(
    ("source", "flags"),
    [
        (FLASH, "--probe heads --trial 1"),
        (CACHED, "--probe state --trial 1 --fwd-no-grad"),
        (TRITON, "--fwd-no-grad --batch 1 --n-heads 1 --seq-len 40 --d-head 32"),
    ],
    ids=["another layout", "an earlier call", "one configuration"],
)
def test_the_script_makes_the_calls_as_the_gate_did(tmp_path, source, flags):
    (tmp_path / "k.py").write_text(source.format(is_faulty=True))
    assert edited.check(tmp_path, f"{flags} --dtype bf16 --dump out").code == 1
    assert repro(tmp_path / "out/attention-1") == 1
    (tmp_path / "k.py").write_text(source.format(is_faulty=False))
    assert repro(tmp_path / "out/attention-1") == 0


def test_a_fault_that_only_the_harness_shows_never_gets_a_script_that_passes(tmp_path):
    on_the_default_device = "out = out * torch.ones(1)\n    return out.to"
    (tmp_path / "k.py").write_text(edited.source().replace("return out.to", on_the_default_device))
    (tmp_path / "out/attention-1").mkdir(parents=True)  # an earlier dump, which is kept
    done = edited.check(tmp_path, "--probe device --trial 1 --dtype bf16 --dump out")
    folder = tmp_path / "out/attention-2"
    assert "only the harness shows" in done.stderr
    assert (repro(folder), repro(folder, with_harness=True)) == (3, 1)
