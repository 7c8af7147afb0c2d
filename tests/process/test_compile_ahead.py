"""Compiling ahead, with real compiles for sm_90. A CPU worker stands in for the one on a GPU."""

import subprocess
import sys

import pytest

from tests.helpers import user_environment
from tritonbench_attn import benchmark, check
from tritonbench_attn.process.compile_ahead import CompileAhead
from tritonbench_attn.process.workers import Workers

pytestmark = [pytest.mark.slow, pytest.mark.integration]

KERNEL = """
import torch, triton
import triton.language as tl

@triton.autotune([triton.Config({"BLOCK": 256}), triton.Config({"BLOCK": 512})], key=[])
@triton.jit(do_not_specialize=["n"])
def copy(X, Out, n, DIM: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(Out + at, tl.load(X + at, at < n, 0.0), at < n)

def attention(q, k, v):
    x = (q.float() @ k.float().mT * q.shape[3] ** -0.5).softmax(-1) @ v.float()
    out = torch.empty_like(x)
    copy[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, out, x.numel(), q.shape[3])
    return out.to(q.dtype)
"""
SHAPES = {"batch": 1, "n_heads": 1, "seq_len": 16, "d_head": [16, 32, 64], "mode": "fwd_no_grad"}


@pytest.fixture
def compiled(tmp_path, monkeypatch):
    """Returns a function that counts the kernels in Triton's cache."""
    (tmp_path / "k.py").write_text(KERNEL)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(Workers, "has_real_gpu", True)
    monkeypatch.setattr(CompileAhead, "wanted_for", lambda self, _: not self._threads and "sm_90")
    return lambda: len(list(tmp_path.glob("cache/*/copy.cubin")))


def test_a_sweep_has_every_configuration_of_its_later_cases_compiled(compiled):
    frame = benchmark("k.py:attention", device="cpu", jobs=2, **SHAPES)
    assert set(frame["verdict"]) == {"pass"} and compiled() == 2 * 2


def test_a_gate_has_the_configuration_of_each_later_trial_compiled(compiled, monkeypatch):
    start = CompileAhead.start

    def start_and_wait(self, *args):  # as this gate would end first
        start(self, *args)
        self.wait()

    monkeypatch.setattr(CompileAhead, "start", start_and_wait)
    check("k.py:attention", device="cpu", jobs=2, config="BLOCK=512", **SHAPES)
    assert compiled() == 3


NOTICING = """
import torch, k
from tritonbench_attn.emulator.compiling import compile_launches, only_unclaimed
from tritonbench_attn.launches import compiles
from tritonbench_attn.launches.targets import TARGETS
from pathlib import Path
import sys
compiles.listen()
with compile_launches(TARGETS["sm_90"]), only_unclaimed(Path(sys.argv[1])):
    k.attention(*torch.zeros(3, 1, 1, 16, 16))
print(compiles.take_architecture(), compiles.take_architecture())
"""


def test_only_a_kernel_that_is_neither_cached_nor_claimed_is_compiled(compiled, tmp_path):
    def noticed(claims, cache):
        (tmp_path / claims).mkdir(exist_ok=True)
        environment = user_environment(TRITON_CACHE_DIR=str(tmp_path / cache))
        command = [sys.executable, "-c", NOTICING, claims]
        return subprocess.check_output(command, env=environment, text=True).split()

    assert noticed("claims", "cache") == ["sm_90", "None"]
    assert noticed("no claims", "cache") == ["None", "None"]
    assert noticed("claims", "no cache") == ["None", "None"]
