"""Whatever one backend does, it costs only its own row. Real subprocesses throughout."""

import pytest

from tests.helpers import FAST, cli, run_test_kernels

pytestmark = [pytest.mark.slow, pytest.mark.integration]


def assert_unharmed(run, *names):
    for name in names:
        row = run.row(name)
        assert (row["status"], row["accuracy"]["verdict"]) == ("ok", "pass"), row
        assert row["speedup"] > 0


def test_each_fault_is_blamed_on_its_own_backend(tmp_path):
    expected = {
        "segfaults": ("crash", "SIGSEGV"),
        "aborts": ("crash", "SIGABRT"),
        "exits": ("crash", "exited with status 0"),
        "calls_sys_exit": ("error", "SystemExit"),
        "raises": ("error", "ValueError: no <b>luck</b>"),
        "poisons": ("error", "illegal memory access"),
        "segfaults_when_timed": ("crash", "SIGSEGV"),
        "raises_when_timed": ("error", "late"),
        "crashes_on_import": ("crash", "SIGABRT"),
    }
    run = run_test_kernels(f"--only good,{','.join(expected)},aten,also_good", tmp_path)
    for name, (status, reason) in expected.items():
        row = run.row(name)
        assert row["status"] == status and reason in row["reason"], row
        assert (row["latency_ms"], row["speedup"], row["accuracy"]) == (None, None, None)
    assert_unharmed(run, "good", "aten", "also_good")
    assert run.code == 3
    assert "Traceback" not in run.stderr


def test_the_timeout_is_each_backends_own(tmp_path):
    """Together the slow two take longer than the timeout."""
    run = run_test_kernels("--only slow,hangs,also_slow --timeout 4", tmp_path)
    assert run.row("hangs")["status"] == "timeout"
    assert_unharmed(run, "slow", "also_slow")
    assert sum(sum(run.row(name)["samples_ms"]) for name in ("slow", "also_slow")) > 3000
    assert run.code == 3


def test_output_and_flipped_switches_reach_nobody(tmp_path):
    run = run_test_kernels("--only good,floods,flips_switches,also_good --bwd", tmp_path)
    assert_unharmed(run, "good", "floods", "also_good")
    assert "kind" not in run.stdout
    assert len(run.stderr) < 100_000 and "\x1b" not in run.stderr


def test_out_of_memory_is_retried_alone_and_is_no_failure(tmp_path):
    run = run_test_kernels("--only good,needs_room,too_greedy,also_good", tmp_path)
    assert run.row("too_greedy")["status"] == "oom"
    retried = run.row("needs_room")
    assert (retried["status"], retried["speedup"]) == ("ok", None)
    assert "alone" in retried["warnings"][-1]
    assert_unharmed(run, "good", "also_good")
    assert run.code == 0


def test_the_next_backend_stands_in_for_a_default_baseline_that_runs_out_of_memory(tmp_path):
    flags = "--only too_greedy,good,also_good"
    run = run_test_kernels(f"{flags} --output-json theirs.json", tmp_path)
    assert run.row("also_good")["baseline"] == "good" and run.row("also_good")["speedup"] > 0
    assert "too_greedy ran out of memory, so speedups are against this backend" in run.stdout
    assert "speedup" not in (tmp_path / "theirs.json").read_text()

    named = run_test_kernels(f"{flags} --baseline too_greedy --max-slowdown 900", tmp_path)
    assert (named.row("also_good")["speedup"], named.code) == (None, 3)


def test_a_case_that_cannot_fit_is_refused_from_its_size(tmp_path):
    shapes = "--batch 1,1000000000 --n-heads 2 --seq-len 32 --d-head 16"
    run = cli(f"--only sdpa {shapes} {FAST}", tmp_path, save=True)
    assert [row["status"] for row in run.rows] == ["ok", "oom"]
    assert "GiB" in run.rows[1]["reason"]
    assert run.code == 0


def test_a_named_backend_that_runs_no_case_is_exit_3(tmp_path):
    run = run_test_kernels("--only good,declines,uninstalled", tmp_path)
    assert run.row("declines")["status"] == run.row("uninstalled")["status"] == "skipped"
    assert "pip install nothing" in run.stdout
    assert "ran no case: declines, uninstalled" in run.stderr
    assert run.code == 3
