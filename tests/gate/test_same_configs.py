"""Configurations that the interpreter cannot tell apart are compiled, and not run again."""

import pytest

from tests.helpers import cli

pytestmark = [pytest.mark.slow, pytest.mark.integration]

KERNEL = """
import torch, triton
import triton.language as tl

configs = [triton.Config({{"BLOCK": b}}, num_warps=w) for b in (256, 512) for w in {warps}]

@triton.autotune(configs, key=[])
@triton.jit
def copy(X, Out, n, BLOCK: tl.constexpr{parameter}):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(Out + at, tl.load(X + at, at < n, 0.0), at < n)

def attention(q, k, v):
    x = (q.float() @ k.float().mT * q.shape[3] ** -0.5).softmax(-1) @ v.float()
    out = torch.empty_like(x)
    copy[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, out, x.numel())
    return out.to(q.dtype)
"""
ONE_TRIAL = "--probe cases --trial 1 --batch 1 --n-heads 1 --seq-len 40 --d-head 16 --fwd-no-grad"


def check(folder, warps=(2, 4, 8), parameter=""):
    (folder / "k.py").write_text(KERNEL.format(warps=warps, parameter=parameter))
    return cli(f"check --kernel k.py:attention --device cpu {ONE_TRIAL}", folder, save=True)


def test_only_the_tiles_get_a_trial_each(tmp_path):
    done = check(tmp_path)
    assert done.code == 0 and len(done.rows) == 2
    assert "4 more differ only in what the interpreter ignores" in " ".join(done.stdout.split())


def test_a_kernel_that_reads_the_option_gets_them_all(tmp_path):
    done = check(tmp_path, parameter=", num_warps: tl.constexpr")
    assert done.code == 0 and len(done.rows) == 6


def test_one_that_does_not_compile_still_fails_under_its_own_name(tmp_path):
    done = check(tmp_path, warps=(2, 3, 4))
    failed = [row for row in done.rows if row["accuracy"]["verdict"] == "fail"]
    assert done.code == 1 and all("num_warps=3" in row["repro"] for row in failed)
