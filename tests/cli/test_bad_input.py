"""Bad input gets one message and exit 2, and leaves nothing behind."""

import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tritonbench_attn.cli.main import main

FILES = {
    "taken.jsonl": "precious\n",
    "syntax.py": "def attention(q, k, v:\n",
    "aborts.py": "import os\nos.abort()\n",
    "fine.py": "def attention(q, k, v): ...\ndef sdpa(q, k, v): ...\n",
}


def in_worker(*case, skip=False):
    return pytest.param(*case, marks=[pytest.mark.slow, pytest.mark.skipif(skip, reason="a GPU")])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("chek", "Did you mean 'check'"),
        ("--seq-length 4", "Did you mean --seq-len"),
        ("--batch 0", "--batch"),
        ("--seq-len=-4", "--seq-len"),
        ("--bwd --fwd-bwd", "conflict"),
        ("--timeout 0", "above 0"),
        ("--timeout nan", "above 0"),
        ("--shard 3/2", "K from 1 to N"),
        ("--devices 3-1", "not a range"),
        ("--device cpu --devices 0-1", "cannot be combined"),
        ("--cudagraph --timer wall", "cannot be combined"),
        ("--max-slowdown 5", "needs --baseline"),
        ("--metrics latancy", "Did you mean 'latency'"),
        ("--plot chart.gif", ".png"),
        ("--save taken.jsonl", "already exists"),
        ("--save taken.jsonl/out.jsonl", "cannot write"),
        ("--output taken.jsonl/out.csv", "cannot write"),
        ("--save a.jsonl --output a.jsonl", "the results file"),
        ("--resume taken.jsonl", "not a results file"),
        ("--resume absent.jsonl", "No such file"),
        in_worker("--only sdpa_flsh", "Did you mean 'sdpa_flash'"),
        in_worker("--slurm 2 --only sdpa_flsh", "Did you mean"),
        in_worker("--op flash_atention", "Did you mean 'flash_attention'"),
        in_worker("--n-heads 6 --n-heads-kv 4", "multiple of n_heads_kv"),
        in_worker("--kernel syntax.py:attention", "SyntaxError"),
        in_worker("--kernel aborts.py:attention", "cannot import aborts.py"),
        in_worker("--kernel fine.py:atention", "Did you mean 'attention'"),
        in_worker("--kernel fine.py:sdpa", "--kernel NAME=fine.py:sdpa"),
        in_worker("--device cpu --cudagraph", "needs a CUDA GPU"),
        in_worker("--device cuda", "finds no cuda GPU", skip=torch.cuda.is_available()),
    ],
)
def test_one_message_and_exit_2(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        Path(name).write_text(text)
    assert main(shlex.split(arguments)) == 2
    stdout, stderr = capsys.readouterr()
    assert stdout == "" and len(stderr.splitlines()) == 1 and message in stderr
    left = (path for path in tmp_path.rglob("*") if path.is_file() and path.name != ".gitignore")
    assert {path.name: path.read_text() for path in left} == FILES


def test_a_bug_in_the_harness_is_not_a_failed_verdict(monkeypatch, capsys):
    monkeypatch.setattr("tritonbench_attn.cli.list.main", lambda args: {}["oops"])
    assert main(["list"]) == 3
    assert "KeyError" in capsys.readouterr().err


def test_help_loads_nothing_heavy():
    program = (
        "import contextlib, sys\n"
        "from tritonbench_attn.cli.main import COMMANDS, main\n"
        "for command in COMMANDS:\n"
        "    with contextlib.suppress(SystemExit): main([command, '--help'])\n"
        "sys.exit(', '.join({'torch', 'numpy', 'pandas', 'rich'} & set(sys.modules)) or 0)"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.slow
def test_the_parent_of_a_run_never_imports_torch(tmp_path):
    program = (
        "import sys\n"
        "from tritonbench_attn.cli.main import main\n"
        "sys.exit(main('--only aten --seq-len 8 --rep 1'.split()) or 'torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program], cwd=tmp_path).returncode == 0
