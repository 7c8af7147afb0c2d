"""What a backend is given in a run."""

import statistics

import pytest

from tests.helpers import FAST, TINY, cli

pytestmark = pytest.mark.slow

CACHE_KERNELS = """
import torch

def attend(q, k, v, lens):
    hidden = (torch.arange(k.shape[2]) >= lens[:, None])[:, None, None]
    weights = (q.float() @ k.float().mT / q.shape[3] ** 0.5).masked_fill(hidden, -torch.inf)
    return (weights.softmax(-1) @ v.float()).to(q.dtype)

def multiplies_by_zero(q, k, v, *, kv_lens):
    return attend(q, k, v, torch.full((len(q),), k.shape[2]) if kv_lens is None else kv_lens)

def reads_one_more(q, k, v, *, kv_lens):
    return attend(q, k, v, kv_lens + 1)
"""
# The limits are lowered so that a small case stands for one with 64k tokens.
LONG_KERNELS = """
import torch
from tritonbench_attn import register_backend
from tritonbench_attn.families.softmax.accuracy import sample

sample._CPU_LIMITS = (1 << 10, 1 << 20)

def attend(q, k, v):
    scores = q.float() @ k.float().mT / q.shape[3] ** 0.5
    return (scores.softmax(-1) @ v.float()).to(q.dtype)

@register_backend
def right(q, k, v):
    def note(grad):
        with open("zeros.txt", "a") as file:
            file.write("z" if (grad == 0).all(-1).any() else "-")
    out = attend(q, k, v)
    out.register_hook(note)
    return out

@register_backend
def last_rows_miss_dk(q, k, v):
    return torch.cat([attend(q[:, :, :-8], k, v), attend(q[:, :, -8:], k.detach(), v)], 2)
"""


def test_unused_slots_are_finite_but_a_leak_shows_and_check_keeps_nan(tmp_path):
    (tmp_path / "k.py").write_text(CACHE_KERNELS)
    case = "--device cpu --n-heads 2 --seq-len 4 --seq-len-kv 512 --kv-lens 500,37 --d-head 16"
    kernels = "--kernel k.py:multiplies_by_zero --kernel k.py:reads_one_more"
    run = cli(f"{case} {kernels} {FAST}", tmp_path, save=True)
    assert run.row("multiplies_by_zero")["latency_ms"]
    assert run.row("reads_one_more")["accuracy"]["verdict"] == "fail"
    check = cli(f"check {case} --kernel k.py:multiplies_by_zero --mode fwd", tmp_path)
    assert check.code == 1 and "NaN" in check.stdout


def test_a_very_long_backward_is_judged_on_some_rows_then_timed_and_judged_on_all(tmp_path):
    (tmp_path / "k.py").write_text(LONG_KERNELS)
    flags = "--device cpu --batch 1 --n-heads 1 --seq-len 600 --d-head 16 --bwd --plugin k.py"
    run = cli(f"{flags} --only right,last_rows_miss_dk {FAST}", tmp_path, save=True)
    accuracy = run.row("right")["accuracy"]
    assert accuracy["verdict"] == "pass" and "and 64 rows of" in accuracy["checked"]
    assert run.row("last_rows_miss_dk")["accuracy"]["summary"].startswith("dk")
    calls = (tmp_path / "zeros.txt").read_text()
    assert calls == "z" + "-" * (len(calls) - 1)


FAULTING_KERNEL = """
import resource, torch

def attention(q, k, v):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    scratch = [torch.ones(16 << 20, dtype=torch.uint8) for _ in range(6)]
    del scratch
    with open("faults.txt", "a") as file:
        print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before, file=file)
    return torch.nn.functional.scaled_dot_product_attention(q, k, v)
"""


def test_a_timed_call_does_not_pay_for_its_scratch_pages_again(tmp_path):
    (tmp_path / "k.py").write_text(FAULTING_KERNEL)
    assert cli(f"{TINY} {FAST} --kernel k.py:attention --only attention", tmp_path).code == 0
    first, *later = map(int, (tmp_path / "faults.txt").read_text().split())
    assert statistics.median(later) < first / 10
