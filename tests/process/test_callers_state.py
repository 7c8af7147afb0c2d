"""`benchmark` and `check` run a function as the caller has it, and not only as its file has it."""

import importlib
import os
import subprocess
import sys
import threading
from unittest import mock

import pytest
import torch

from tests.helpers import ROOT, user_environment
from tests.revisions.repository import Repository
from tritonbench_attn import Case, UsageError, benchmark, check
from tritonbench_attn.process.caller.exporting import worker_spec

pytestmark = pytest.mark.slow
CASE = Case.of(batch=1, n_heads=2, seq_len=32, d_head=32)
QUICK = {"cases": [CASE], "device": "cpu", "warmup": 0, "rep": 1}
HELPER = """
FACTOR = LATE = 1
OPTIONS = {"factor": 1}
def one():
    return 1
"""
KERNEL = """
import functools, threading
import torch
import my_helper
from my_helper import OPTIONS

FACTOR, EDITED, UNUSED = 1, 1, None
TABLE, WORKSPACE = torch.ones(1), torch.rand(4)
STATE = {"factor": 1, "calls": 0}
_NOTHING, _LOCK, _cache, _compiled = object(), threading.Lock(), {}, None

class Base:
    factor = 1
    def one(self):
        return 1

class Tiles(Base, torch.nn.Module):
    def __init__(self):
        super().__init__()

tiles = Tiles()

def set_factor(value):
    global FACTOR
    FACTOR = value

@functools.cache
def cached():
    return 1

def default(factor=1, other=_NOTHING):
    return factor if other is _NOTHING else 0

def edited():
    return 1  # old

def factors():
    global _compiled
    from my_helper import LATE
    with _LOCK:
        STATE["calls"] += 1
        _cache["table"] = TABLE + 0 * WORKSPACE[0]
        _cache["handle"] = threading.Lock()
        _compiled = _compiled or torch.compile(lambda x: -x, backend="eager")
        _compiled(TABLE)
    return [
        FACTOR, my_helper.FACTOR, LATE, OPTIONS["factor"], STATE["factor"], my_helper.one(),
        Tiles.factor, tiles.one(), cached(), default(), int(TABLE), EDITED, edited(),
        int(torch.get_float32_matmul_precision() == "high") + 1,
    ]

def attention(q, k, v):
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=True)
    return out * max(factors())
"""
TRITON = """
import torch, triton, triton.language as tl

FACTOR = tl.constexpr(1)
ON_GPU = torch.cuda.is_available()

@triton.autotune([triton.Config({"TILE": 512})], key=[])
@triton.jit
def scale(x, TILE: tl.constexpr):
    at = x + tl.program_id(0) * TILE + tl.arange(0, TILE)
    tl.store(at, tl.load(at) * FACTOR)

def attention(q, k, v):
    assert ON_GPU == q.is_cuda
    out = (q.float() @ k.float().mT * q.shape[3] ** -0.5).softmax(-1) @ v.float()
    scale[lambda meta: (out.numel() // meta["TILE"],)](out)
    return out.to(q.dtype)
"""


@pytest.fixture
def mine(tmp_path, monkeypatch):
    (tmp_path / "my_helper.py").write_text(HELPER)
    (tmp_path / "my_kernel.py").write_text(KERNEL)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    precision = torch.get_float32_matmul_precision()
    yield importlib.import_module("my_kernel")
    torch.set_float32_matmul_precision(precision)
    del sys.modules["my_kernel"], sys.modules["my_helper"]


def in_a_new_process(function, folder):
    """What the function returns once it has been sent, as it is to a worker."""
    spec = worker_spec(function, folder / "sent.py")
    load = "from tritonbench_attn.user_code.loading import load_function"
    done = subprocess.run(
        [sys.executable, "-c", f"{load}; print(load_function({spec!r})())"],
        env=user_environment(PYTHONPATH=os.pathsep.join(sys.path)),
        capture_output=True,
        text=True,
    )
    return done.stdout.strip() or done.stderr


@pytest.mark.integration
def test_every_kind_of_change_arrives(mine, tmp_path):
    mine.factors()
    mine.set_factor(2)
    mine.my_helper.FACTOR, mine.my_helper.LATE = 3, 4
    mine.OPTIONS["factor"], mine.STATE["factor"] = 5, 6
    mine.my_helper.one = lambda: 7
    mine.Base.factor, mine.Tiles.one = 8, lambda self: 9
    mine.cached = mine.functools.cache(mine.functools.wraps(mine.cached)(lambda: 10))
    mine.default.__defaults__ = (11, mine._NOTHING)
    mine.TABLE.fill_(12)
    text = KERNEL.replace("= 1, 1, None", "= 1, 13, None").replace("1  # old", "14")
    (tmp_path / "my_kernel.py").write_text(text)
    torch.set_float32_matmul_precision("high")
    assert in_a_new_process(mine.factors, tmp_path) == str([*range(2, 13), 1, 1, 2])


@pytest.mark.integration
def test_a_wrapper_takes_along_the_changes_to_what_it_calls(mine, tmp_path):
    mine.FACTOR = 2
    assert in_a_new_process(lambda: mine.factors()[0], tmp_path) == "2"


@pytest.mark.integration
def test_a_setting_fails_the_kernel_and_caches_keep_the_rerun_command(mine):
    mine.attention(*torch.randn(3, 1, 1, 8, 8))
    mine.UNUSED = threading.Lock()
    (row,) = benchmark(mine.attention, **QUICK).itertuples()
    assert row.verdict == "pass" and f"{mine.__file__}:attention" in row.repro

    mine.STATE["factor"] = 2
    frame = benchmark(mine.attention, **QUICK)
    assert list(frame.verdict) == ["fail"] and frame.repro.isna().all()


def with_an_assert(q, k, v):
    assert q.dim() == 4
    return torch.nn.functional.scaled_dot_product_attention(q, k, v)


def test_pytests_rewriting_is_no_change(tmp_path):
    assert worker_spec(with_an_assert, tmp_path / "sent.py").endswith("state:with_an_assert")


@pytest.mark.integration
def test_what_cannot_be_sent_is_refused_by_name(mine, tmp_path):
    mine.OPTIONS["factor"] = threading.Lock()
    with pytest.raises(UsageError, match=r"OPTIONS, as it is in this process, cannot be sent"):
        benchmark(mine.attention, **QUICK)


def test_a_patch_of_torch_is_refused(mine):
    patch = mock.patch("torch.nn.functional.scaled_dot_product_attention", lambda q, k, v: v)
    with patch, pytest.raises(UsageError, match="scaled_dot_product_attention was replaced"):
        benchmark(mine.attention, **QUICK)


def test_autocast_is_refused(mine):
    with torch.autocast("cpu"), pytest.raises(UsageError, match="autocast does not reach"):
        benchmark(mine.attention, **QUICK)


@pytest.mark.integration
def test_a_change_in_memory_has_no_revision(mine, tmp_path):
    Repository(tmp_path).commit({})
    mine.FACTOR = 2
    with pytest.raises(UsageError, match=r"`against` runs the code in .* my_kernel\.FACTOR"):
        benchmark(mine.attention, against="HEAD", **QUICK)


@pytest.mark.integration
def test_a_failure_in_this_process_says_what_its_rerun_command_lacks(mine, capsys):
    mine.FACTOR = 2
    with pytest.raises(AssertionError):
        check(mine.attention, cases=[CASE], device="cpu", forward_only=True)
    assert "this process has changed my_kernel.FACTOR\n" in capsys.readouterr().err


TRITON_SCRIPT = f"""
import pathlib, torch, triton.language as tl
import tiled
from tritonbench_attn import Case, check

def outcome():
    case = Case.from_dict({CASE.to_dict()!r})
    try:
        check(tiled.attention, cases=[case], arch="sm_90", forward_only=True)
    except Exception as error:
        return type(error).__name__ + (" edited" if "was edited" in str(error) else "")
    return "pass"

tiled.attention(*torch.randn(3, 1, 2, 32, 32))
print(outcome())
tiled.FACTOR = tl.constexpr(2)
print(outcome())
file = pathlib.Path(tiled.__file__)
file.write_text(file.read_text().replace("* FACTOR", "* 1.0"))
print(outcome())
"""


@pytest.mark.integration
def test_a_triton_kernel_that_has_run_here_is_checked_on_a_virtual_gpu(tmp_path):
    (tmp_path / "tiled.py").write_text(TRITON)
    done = subprocess.run(
        [sys.executable, "-c", TRITON_SCRIPT],
        cwd=tmp_path,
        env=user_environment(PYTHONPATH=str(ROOT), TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES=""),
        capture_output=True,
        text=True,
    )
    assert done.stdout.splitlines() == ["pass", "AssertionError", "UsageError edited"], done.stderr
