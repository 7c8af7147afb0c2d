"""--debug, and a breakpoint without it."""

import subprocess

import pytest

from tests.gate import edited
from tests.helpers import COMMAND, user_environment

pytestmark = [pytest.mark.slow, pytest.mark.integration]

TRITON = """
import torch, triton
import triton.language as tl

@triton.jit
def copy(X, Out):
    answer = tl.full([2], 1.5, tl.bfloat16)
    {line}

def attention(q, k, v):
    copy[(1,)](q, q)
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=True)
"""


def debug(folder, typed, flags="--probe head_dims"):
    command = [*COMMAND, "check", "--kernel", "k.py:attention", "--device", "cpu", "--debug"]
    return subprocess.run(
        command + flags.split(),
        cwd=folder,
        env=user_environment(),
        input=typed,
        capture_output=True,
        text=True,
        timeout=300,
    )


def test_without_it_a_breakpoint_is_no_verdict(tmp_path):
    edited.write(tmp_path, "breakpoint")
    done = edited.check(tmp_path, "--probe features")
    assert done.code == 2 and "--debug" in done.stderr and not done.rows


def test_a_breakpoint_stops_in_the_wrapper_and_going_on_gives_the_verdict(tmp_path):
    edited.write(tmp_path, "breakpoint")
    done = debug(tmp_path, "p dim * 1000\nc\n", "--probe head_dims --trial 1 --dtype bf16")
    assert "16000" in done.stdout and "PASS" in done.stdout and done.returncode == 0


def test_an_exception_opens_pdb_in_the_frame_that_raised(tmp_path):
    edited.write(tmp_path, "raise")
    done = debug(tmp_path, "p dim * 1000\nq\n")
    assert "128000" in done.stdout and "FAIL" in done.stdout and done.returncode == 1


@pytest.mark.parametrize(
    ("line", "code"), [("breakpoint()\n    tl.debug_barrier()", 3), ("tl.load(X - 1)", 1)]
)
def test_pdb_opens_inside_an_interpreted_kernel(tmp_path, line, code):
    (tmp_path / "k.py").write_text(TRITON.format(line=line))
    done = debug(tmp_path, "p answer\nq\n", "--probe head_dims --fwd-no-grad")
    assert "1.5, 1.5" in done.stdout and done.returncode == code
