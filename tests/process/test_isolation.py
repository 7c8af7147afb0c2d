"""Each user's kernel has a process of its own, and its rerun command stands on its own."""

import os
import shlex

import pytest

from tests.helpers import FAST, TINY, cli

pytestmark = [pytest.mark.slow, pytest.mark.integration]

SCALED = """
import torch
from helper import FACTOR

def attention(q, k, v):
    return torch.nn.functional.scaled_dot_product_attention(q, k, v) * FACTOR
"""
MEDDLER = """
import os, torch
sdpa = torch.nn.functional.scaled_dot_product_attention

def meddles(q, k, v):
    torch.backends.mkldnn.enabled = False
    torch.Tensor.softmax = None
    return sdpa(q, k, v)

def notices(q, k, v):
    assert torch.backends.mkldnn.enabled
    return sdpa(q, k, v)

forks_left = [True] * 6

def child_is_right(q, k, v):
    if forks_left and forks_left.pop() and not os.fork():
        return sdpa(q, k, v)
    os.wait()
    return sdpa(q, k, v) * 2

def child_raises(q, k, v):
    if forks_left and forks_left.pop():
        if not os.fork():
            raise ValueError("the child's")
        os.wait()
    return sdpa(q, k, v)
"""
OPERATOR = """
from tritonbench_attn import Case, register_operator

@register_operator(defaults={"clips": 1})
def audio_attention(*, clips, overlapping=False):
    yield Case.of(batch=1, n_heads=1, seq_len=7 * clips + overlapping, d_head=16)
"""


def test_a_speedup_across_processes_allows_for_their_bias(tmp_path):
    kernels = "--kernel torch.nn.functional:scaled_dot_product_attention --baseline sdpa"
    run = cli(f"{kernels} {TINY} --rep 300", tmp_path, save=True)
    row = run.row("scaled_dot_product_attention")
    low, high = row["speedup_ci"]
    assert low < row["speedup"] / 1.019 and high > row["speedup"] * 1.019
    assert run.row("sdpa")["speedup_ci"] == [1, 1]


def test_two_checkouts_keep_their_own_helpers_and_a_rerun_works_from_elsewhere(tmp_path):
    for folder, factor in (("main", 1), ("branch", 2)):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "kernel.py").write_text(SCALED)
        (tmp_path / folder / "helper.py").write_text(f"FACTOR = {factor}")
    kernels = "--kernel a=main/kernel.py:attention --kernel b=branch/kernel.py:attention"
    done = cli(f"check {kernels} {TINY} --timeout 77", tmp_path, save=True)
    verdicts = {(row["backend"], row["accuracy"]["verdict"]) for row in done.rows}
    assert (done.code, verdicts) == (1, {("a", "pass"), ("b", "fail")})

    command = done.rows[-1]["repro"]
    assert "--timeout 77" in command
    again = cli(shlex.split(command)[1:], tmp_path / "main", save=True)
    assert again.row("b")["accuracy"]["tensors"] == done.rows[-1]["accuracy"]["tensors"]


def test_switches_patches_and_forked_children_reach_nobody(tmp_path):
    (tmp_path / "k.py").write_text(MEDDLER)
    names = ("meddles", "notices", "child_raises", "child_is_right")
    kernels = " ".join(f"--kernel k.py:{name}" for name in names)
    run = cli(f"{kernels} {TINY} {FAST}", tmp_path, save=True)
    for name in ("aten", *names[:3]):
        assert run.row(name)["accuracy"]["verdict"] == "pass" and run.row(name)["speedup"] > 0
    assert run.row("child_is_right")["accuracy"]["verdict"] == "fail"


def test_a_plugin_operator_takes_its_own_flags_and_no_others(tmp_path):
    (tmp_path / "audio.py").write_text(OPERATOR)
    command = f"--plugin audio.py --op audio_attention --only aten --device cpu {FAST}"
    run = cli(f"{command} --clips 2,3 --overlapping", tmp_path, save=True)
    assert [row["case"]["seq_len"] for row in run.rows] == [15, 22]

    refused = cli(f"{command} --clip 2", tmp_path)
    assert refused.code == 2 and "--clips" in refused.stderr


CORES = """
import os, torch

def attention(q, k, v):
    with open("cores", "a") as file:
        print(os.getpid(), *os.sched_getaffinity(0), file=file)
    return torch.nn.functional.scaled_dot_product_attention(q, k, v)
"""


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
@pytest.mark.parametrize(("threads", "pinned"), [("1", 2), ("2", 0)])
def test_processes_of_one_thread_are_timed_on_one_core(tmp_path, threads, pinned):
    (tmp_path / "k.py").write_text(CORES)
    flags = f"--kernel a=k.py:attention --kernel b=k.py:attention --only a,b {TINY} {FAST}"
    done = cli(flags, tmp_path, env={"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads})
    assert done.code == 0, done.stderr
    calls = [line.split() for line in (tmp_path / "cores").read_text().splitlines()]
    confined = {(pid, cores[0]) for pid, *cores in calls if len(cores) == 1}
    assert len(confined) == pinned and len({core for _, core in confined}) <= 1
    last_calls = {pid: cores for pid, *cores in calls}
    assert all(len(cores) > 1 for cores in last_calls.values())
