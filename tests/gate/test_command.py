"""`check` as a user runs it."""

import shlex

import pytest

from tests.helpers import ROOT, cli
from tritonbench_attn.cli.main import main

KERNELS = """
import ctypes, time
from tests.gate import faulty, honest

right = honest.upcast
wrong = faulty.ClampsLogits()
biased = faulty.TruncatesP()

def crashes(q, k, v, *, causal=False, window=None):
    if window:
        ctypes.string_at(0)
    return right(q, k, v, causal=causal)

def hangs(q, k, v):
    time.sleep(1000)

def crashes_when_shrunk(q, k, v):
    if q.shape[1] == 1:
        ctypes.string_at(0)
    return right(q, k, v) * 2
"""


@pytest.fixture
def check(tmp_path):
    (tmp_path / "my kernels.py").write_text(KERNELS)

    def run(arguments, *kernels):
        loading = [part for name in kernels for part in ("--kernel", f"my kernels.py:{name}")]
        arguments = arguments if isinstance(arguments, list) else ["check", *shlex.split(arguments)]
        environment = {"PYTHONPATH": str(ROOT)}
        return cli([*arguments, *loading, "--device", "cpu"], tmp_path, save=True, env=environment)

    return run


@pytest.mark.slow
def test_a_failure_exits_1_and_its_commands_rerun_just_that(check):
    done = check("--probe large_logits --seed 5", "right", "wrong")
    assert done.code == 1
    assert "right: PASS" in done.stdout and "wrong: FAIL" in done.stdout
    assert {row["backend"] for row in done.rows} == {"right", "wrong"}
    row = next(row for row in done.rows if row["accuracy"]["verdict"] == "fail")
    assert row["probe"] == "large_logits" and row["repro"] in done.stdout

    again = check(shlex.split(row["repro"])[1:])
    assert again.code == 1 and again.row("wrong")["accuracy"] == row["accuracy"]

    smallest = row["accuracy"]["smallest"]
    again = check(shlex.split(smallest["repro"])[1:])
    assert again.code == 1 and again.row("wrong")["case"] == smallest["case"] != row["case"]


@pytest.mark.slow
def test_a_crash_fails_and_the_gate_goes_on(check):
    done = check("--probe features,negative_logits --dtype bf16", "crashes")
    crashed = [row for row in done.rows if row["status"] == "crash"]
    assert done.code == 1 and "SIGSEGV" in done.stdout
    assert {(row["accuracy"]["verdict"], "window" in row["case"]) for row in crashed} == {
        ("fail", True)
    }
    assert done.rows[-1]["probe"] == "negative_logits" and "stopped early" not in done.stdout


@pytest.mark.slow
@pytest.mark.integration
def test_the_gate_gives_up_on_a_kernel_that_always_hangs(check):
    done = check("--timeout 0.5", "hangs")
    assert done.code == 1 and [row["status"] for row in done.rows] == ["timeout"] * 10
    assert "the gate stopped early" in done.stdout


@pytest.mark.slow
def test_a_crash_while_shrinking_keeps_the_failure_and_fail_fast_stops_there(check):
    done = check("--fail-fast --probe features", "crashes_when_shrunk", "right")
    (row,) = done.rows
    assert (done.code, row["status"], row["accuracy"]["verdict"]) == (1, "ok", "fail")


@pytest.mark.slow
@pytest.mark.parametrize(("flag", "code"), [("", 0), ("--strict", 1)])
def test_imprecise_fails_only_when_strict(check, flag, code):
    done = check(f"--batch 1 --n-heads 2 --seq-len 96 --d-head 32 {flag}", "biased")
    assert done.code == code and "biased: IMPRECISE" in done.stdout
    assert {(row["probe"], row["case"]["seq_len"]) for row in done.rows} == {("cases", 96)}
    assert "other probes" in done.stdout


@pytest.mark.slow
def test_a_gate_that_checked_nothing_exits_3(check):
    done = check("--probe packed", "right")
    assert done.code == 3 and "does not claim cu_seqlens_q" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--probe windows", "Did you mean 'window'"),
        ("--trial 3", "exactly one --probe"),
        ("--probe cases", "needs cases"),
        ("--level slow", "unknown level"),
    ],
)
def test_bad_flags_exit_2(arguments, message, capsys):
    assert main(["check", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
