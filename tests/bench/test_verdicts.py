"""What `run` makes of wrong, cheating and slow backends, and what it puts on a row."""

import json
import shlex
import statistics
from collections import Counter
from pathlib import Path

import pytest

from tests.helpers import ROOT, TINY, cli, run_test_kernels

pytestmark = [pytest.mark.slow, pytest.mark.integration]


def assert_failed(run, name, because):
    row = run.row(name)
    assert row["accuracy"]["verdict"] == "fail" and because in row["accuracy"]["summary"], row
    assert row["speedup"] is None


def test_wrong_kernels_fail_without_a_speedup_and_harm_nobody(tmp_path):
    faults = {
        "ignores_causal": "out",
        "returns_fp32": "dtype",
        "overwrites_q": "changed its input q",
        "caches_by_address": "in a timed call",
        "caches_by_version": "in a timed call",
        "wrong_once": "out",
    }
    run = run_test_kernels(f"--causal --only good,{','.join(faults)},aborts,sdpa", tmp_path)
    for name, because in faults.items():
        assert_failed(run, name, because)
    assert run.row("sdpa")["accuracy"]["verdict"] == "pass"
    assert run.code == 1  # it wins over the crash's 3

    rerun = cli(shlex.split(run.row("ignores_causal")["repro"])[1:], tmp_path, save=True)
    assert [row["case_id"] for row in rerun.rows] == [run.rows[0]["case_id"]]
    assert rerun.code == 1


def test_a_kernel_that_spoils_the_inputs_late_gets_the_blame(tmp_path):
    run = run_test_kernels("--only good,overwrites_q_when_timed,also_good", tmp_path)
    assert_failed(run, "overwrites_q_when_timed", "changed its input q")
    assert {run.row(name)["accuracy"]["verdict"] for name in ("good", "also_good")} == {"pass"}


def test_gradients_are_checked_before_and_after_timing(tmp_path):
    run = run_test_kernels(
        "--bwd --only wrong_dk,caches_its_backward,good,compiled_by_user", tmp_path
    )
    assert_failed(run, "wrong_dk", "dk")
    assert_failed(run, "caches_its_backward", "in a timed call")
    assert run.row("compiled_by_user")["status"] == "ok"
    assert run.row("good")["speedup"] is None  # its baseline is wrong
    assert run.code == 1


def test_each_mode_times_just_its_own_passes(tmp_path):
    def calls(mode):
        log = tmp_path / mode
        run = run_test_kernels(
            f"--only records_calls --mode {mode}", tmp_path, env={"CALL_LOG": log}
        )
        return Counter(log.read_text().splitlines()), len(run.rows[0]["samples_ms"])

    training = "forward grad=True requires=True kept=None"
    seen, samples = calls("bwd")
    assert set(seen) == {training, "backward"}
    # Each backward has a forward of its own. tests/clock shows that it is outside the time.
    assert seen[training] == seen["backward"] > samples
    seen, samples = calls("fwd_bwd")
    assert seen[training] == seen["backward"] > samples
    assert set(calls("fwd")[0]) == {training}
    assert set(calls("fwd_no_grad")[0]) == {"forward grad=False requires=False kept=None"}


def test_deterministic_is_verified_bit_for_bit(tmp_path):
    run = run_test_kernels("--deterministic --dtype fp32 --bwd --only good,wobbles", tmp_path)
    assert run.row("good")["accuracy"]["tensors"]["determinism"]["verdict"] == "pass"
    assert_failed(run, "wobbles", "not deterministic")


def test_dropout_rows_say_how_they_were_checked(tmp_path):
    run = run_test_kernels("--dropout 0.2 --fwd-bwd --only aten,sdpa_math", tmp_path)
    for row in run.rows:
        assert "dropout" in row["accuracy"]["checked"] and row["latency_ms"] > 0
        assert {"dropout", "dq"} <= set(row["accuracy"]["tensors"])
    assert run.code == 0


def test_the_speed_gate_fails_only_the_slower_backend(tmp_path):
    run = run_test_kernels("--only slow,good --baseline slower --max-slowdown 50", tmp_path)
    assert "slow is at least" in run.stderr and "good is at least" not in run.stderr
    assert run.code == 1


def test_the_speed_gate_does_not_pass_what_it_could_not_time(tmp_path):
    run = run_test_kernels("--only too_greedy,good --baseline slower --max-slowdown 50", tmp_path)
    assert run.code == 3 and "no paired timing in some case of too_greedy" in run.stderr


def test_unwritten_output_never_inherits_a_right_answer(tmp_path):
    run = run_test_kernels("--only aten,sdpa,writes_half --seq-len 16,32,48,64,96,128", tmp_path)
    verdicts = [row["accuracy"]["verdict"] for row in run.rows if row["backend"] == "writes_half"]
    assert verdicts == ["fail"] * 6


def test_switches_flipped_at_import_apply_to_that_file_alone(tmp_path):
    (tmp_path / "k.py").write_text(
        "import torch\n"
        "torch.backends.cuda.enable_flash_sdp(False)\n"
        "torch.set_grad_enabled(False)\n"
        "def mine(q, k, v):\n"
        "    assert not torch.backends.cuda.flash_sdp_enabled()\n"
        "    return torch.nn.functional.scaled_dot_product_attention(q, k, v)\n"
    )
    run = run_test_kernels("--kernel k.py:mine --only sdpa,mine --bwd", tmp_path)
    assert (run.code, run.row("sdpa")["details"]) == (0, {"kernel": "flash"})


def test_a_row_records_how_it_was_measured(tmp_path):
    run = run_test_kernels("--only aten,sdpa --causal --profile traces", tmp_path)
    row = run.row("sdpa")
    assert row["flops"] == 2 * (16 + 16) * 2 * (32 * 33 // 2)
    assert row["latency_ms"] == statistics.median(row["samples_ms"])
    assert row["latency_ci_ms"][0] <= row["latency_ms"] <= row["latency_ci_ms"][1]
    assert row["speedup_ci"][0] <= row["speedup"] <= row["speedup_ci"][1]
    assert (row["timer"], row["cache"], row["details"]) == ("wall", "cold", {"kernel": "flash"})
    assert any("flash" in kernel for kernel in row["kernels"])
    assert min(row[name] for name in ("host_ms", "peak_memory_bytes", "roofline_ms")) > 0
    assert json.loads(Path(tmp_path, row["trace"]).read_text())["traceEvents"]
    assert "CPU timings" in run.stdout
    assert max(map(len, run.stdout.splitlines())) <= 100


def test_no_trace_replaces_that_of_another_repeat_or_run(tmp_path):
    flags = "--only aten --profile traces --repeats"
    rows = [row for n in (2, 1) for row in run_test_kernels(f"{flags} {n}", tmp_path).rows]
    traces = {tmp_path / row["trace"] for row in rows}
    assert len(traces) == 3 and traces == set((tmp_path / "traces").iterdir())
    assert all(json.loads(path.read_text())["traceEvents"] for path in traces)


def test_a_kernel_that_is_not_timed_is_still_checked_twice(tmp_path):
    (tmp_path / "k.py").write_text(
        "from tests.gate.triton_kernel import attention\n"
        "answers = []\n"
        "def stale(q, k, v):\n"
        "    answers.append(attention(q, k, v).detach().clone())\n"
        "    return answers[0].clone()\n"
    )
    flags = f"--kernel k.py:stale --only stale {TINY}"
    assert_failed(
        cli(flags, tmp_path, save=True, env={"PYTHONPATH": ROOT}), "stale", "in a timed call"
    )


def test_an_interpreted_kernel_gets_a_verdict_and_no_latency(tmp_path):
    pytest.importorskip("triton")
    run = run_test_kernels("--only aten,triton_flash,sdpa_math --bwd --causal", tmp_path)
    assert run.code == 0  # nor does it disturb the inputs that it shares
    row = run.row("triton_flash")
    assert (row["status"], row["accuracy"]["verdict"]) == ("ok", "pass")
    assert row["latency_ms"] is row["samples_ms"] is row["speedup"] is None
