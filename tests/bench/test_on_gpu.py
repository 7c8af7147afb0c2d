"""Whole runs that need a CUDA device."""

import pytest
import torch

from tests.helpers import ON_CUDA, VIRTUAL_ARCH, cli
from tritonbench_attn.config import TIMERS

pytestmark = [pytest.mark.cuda, pytest.mark.slow]
CASE = "--batch 2 --n-heads 8 --seq-len 1024 --d-head 64 --causal --rep 50"
ILLEGAL_ACCESS = """
import torch
def stray(q, k, v, *, causal=False):
    return q[torch.full((q.shape[0],), 1 << 30, device=q.device)]
"""


@pytest.mark.gpu
@pytest.mark.parametrize("timer", TIMERS)
def test_each_timer_checks_and_times_both_passes(timer, tmp_path):
    run = cli(
        f"{CASE} --only aten,sdpa --mode fwd,bwd,fwd_bwd --timer {timer}", tmp_path, save=True
    )
    assert run.code == 0, run.stdout + run.stderr
    for row in run.rows:
        assert (row["status"], row["timer"], row["cache"]) == ("ok", timer, "cold")
        assert row["kernels"] and row["latency_ms"] > row["roofline_ms"]
        assert not row["warnings"]


def test_a_poisoned_context_costs_one_row(tmp_path):
    (tmp_path / "k.py").write_text(ILLEGAL_ACCESS)
    names = ("aten", "stray", "sdpa_math")
    flags = f"{ON_CUDA} --seq-len 128 --kernel k.py:stray --only {','.join(names)}"
    run = cli(flags, tmp_path, save=True)
    assert [run.row(name)["status"] for name in names] == ["ok", "error", "ok"]


@pytest.mark.gpu
def test_a_failed_capture_costs_one_row(tmp_path):
    (tmp_path / "k.py").write_text(
        "from torch.nn.functional import scaled_dot_product_attention as sdpa\n"
        "def syncs(q, k, v, *, causal=False):\n"
        "    q.sum().item()\n"
        "    return sdpa(q, k, v, is_causal=causal)\n"
    )
    run = cli(f"{CASE} --kernel k.py:syncs --only syncs,sdpa --cudagraph", tmp_path, save=True)
    assert [run.row(name)["status"] for name in ("syncs", "sdpa")] == ["error", "ok"]


@pytest.mark.gpu
def test_eager_runs_out_of_memory_and_flash_goes_on(tmp_path):
    shapes = "--batch 1 --n-heads 256 --seq-len 32768 --d-head 32 --causal --rep 1 --warmup 0"
    run = cli(f"{shapes} --only aten,sdpa_flash", tmp_path, save=True)
    assert [run.row(name)["status"] for name in ("aten", "sdpa_flash")] == ["oom", "ok"]
    assert run.code == 0


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_cases_spread_over_two_gpus(tmp_path):
    flags = "--only aten,triton_flash --seq-len 128,256,384,512 --devices 0-1"
    run = cli(f"{ON_CUDA if VIRTUAL_ARCH else ''} {flags}", tmp_path, save=True)
    assert {row["device"] for row in run.rows} == {"cuda:0", "cuda:1"}
    assert run.code == 0
