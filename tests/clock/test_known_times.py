"""Whole runs through the real event and graph timers, whose right readings are known."""

import pytest

from tests.clock import simulation
from tests.clock.kernels import BACKWARD_MS, FORWARD_MS, MISS_MS
from tests.clock.running import KERNELS, SIMULATED_ONLY, SMALL, latencies, simulated
from tests.clock.simulation import LAUNCH_MS, OPERATOR_MS

pytestmark = SIMULATED_ONLY
PLUGIN = f"--plugin {KERNELS} {SMALL}"
each_timer = pytest.mark.parametrize("timer", ["events", "cudagraph"])


def exactly(expected):
    return pytest.approx(expected, abs=OPERATOR_MS / 10)


@pytest.mark.parametrize(
    ("timer", "case"),
    [("events", "--model llama3-8b"), ("cudagraph", "--batch 1 --n-heads 2 --causal")],
)
def test_the_main_job_gives_the_known_times(timer, case, tmp_path):
    flags = f"{case} --bwd --seq-len 16 --warmup 0 --rep 1 --skip flex_attention"
    done = simulated(f"{flags} --timer {timer}", tmp_path)
    # Ours launch a kernel for dQ and one for dK and dV, and zero one small tensor for them.
    ours = 2 * LAUNCH_MS + OPERATOR_MS
    found = {backend: ms for (backend, _), ms in latencies(done).items()}
    assert found.keys() == {"aten", "sdpa_math", "triton_flash", "triton_flash_tma"}
    assert [found["triton_flash"], found["triton_flash_tma"]] == exactly([ours, ours])
    row = done.row("triton_flash")
    assert (row["timer"], row["cache"], row["accuracy"]["verdict"]) == (timer, "cold", "pass")
    assert row["speedup"] == pytest.approx(found["aten"] / ours, rel=1e-3)
    assert not any(row["warnings"] for row in done.rows)
    assert "virtual GPU" in done.stdout


@each_timer
def test_the_flush_the_set_up_and_a_backwards_forward_are_outside_the_time(timer, tmp_path):
    modes = "--mode fwd,fwd_no_grad,bwd,fwd_bwd"
    done = simulated(f"{PLUGIN} --only known {modes} --timer {timer}", tmp_path)
    times = {"fwd": FORWARD_MS, "fwd_no_grad": FORWARD_MS, "bwd": BACKWARD_MS}
    found = latencies(done)
    assert {mode: found["known", mode] for mode in times} == exactly(times)
    assert found["known", "fwd_bwd"] == exactly(FORWARD_MS + BACKWARD_MS)


def test_each_sample_starts_from_a_cold_cache_with_nothing_to_write_back(tmp_path):
    done = simulated(f"{PLUGIN} --only misses,writes_back", tmp_path)
    assert done.row("misses")["samples_ms"] == exactly([FORWARD_MS + MISS_MS] * 8)
    assert done.row("writes_back")["samples_ms"] == exactly([FORWARD_MS] * 8)


def test_a_warm_backward_finds_its_own_tensors_whatever_ran_before_it(tmp_path):
    done = simulated(f"{PLUGIN} --only evicts,misses --bwd --warm-cache --rep 600", tmp_path)
    samples = done.row("misses", cache="warm")["samples_ms"]
    assert samples == exactly([BACKWARD_MS] * len(samples))


def test_a_warm_kernel_does_not_write_back_the_new_values_of_its_inputs(tmp_path):
    flags = f"{PLUGIN} --only writes_back --seq-len 256 --warm-cache"
    done = simulated(flags, tmp_path, l2_bytes=24 << 10)  # less than one of q, k and v
    assert latencies(done) == exactly({("writes_back", "fwd"): FORWARD_MS})


@pytest.mark.parametrize("timer", ["events", "wall"])
def test_each_backend_has_the_clocks_of_its_own_calls(timer, tmp_path):
    done = simulated(f"{PLUGIN} --only known,hot --timer {timer}", tmp_path)
    cool, hot = done.row("known"), done.row("hot")
    assert (cool["clocks"]["sm_mhz"], cool["warnings"]) == (simulation.FULL_MHZ, None)
    assert hot["warnings"] == ["the GPU was throttled to 900 MHz: software thermal limit"]


def test_two_processes_that_each_need_most_of_the_memory_are_timed_together(tmp_path):
    kernels = f"--kernel a={KERNELS}:greedy --kernel b={KERNELS}:greedy --only a,b"
    done = simulated(f"{kernels} {SMALL} --metrics wall_time", tmp_path, memory_bytes=1500 << 20)
    assert latencies(done) == exactly({("a", "fwd"): FORWARD_MS, ("b", "fwd"): FORWARD_MS})
    assert (done.row("b")["speedup"], done.row("b")["warnings"]) == (pytest.approx(1), None)


def test_a_failed_capture_in_the_gate_leaves_no_trace_on_later_trials(tmp_path):
    (tmp_path / "k.py").write_text(SPOILS_A_CAPTURE)
    flags = "--kernel k.py:attention --probe stream --seq-len 16 --dtype bf16 --fwd-no-grad"
    done = simulated(f"check {flags}", tmp_path)
    assert [(row["probe"], row["status"]) for row in done.rows[:3]] == [
        ("stream", "ok"),
        ("stream", "skipped"),
        ("cases", "ok"),
    ]
    assert "cannot be captured" in done.rows[1]["reason"]
    assert done.code == 0, done.stdout + done.stderr


def test_a_failed_capture_in_a_run_costs_one_row(tmp_path):
    flags = f"{PLUGIN} --only synchronises,known --cudagraph"
    done = simulated(flags, tmp_path)
    assert "cannot be captured in a CUDA graph" in done.row("synchronises")["reason"]
    assert done.row("known")["latency_ms"] == exactly(FORWARD_MS)


def test_work_that_outlasts_the_call_on_another_stream_gets_no_time(tmp_path):
    done = simulated(f"{PLUGIN} --only on_another_stream,synchronises", tmp_path)
    row = done.row("on_another_stream")
    assert (row["status"], row["latency_ms"]) == ("error", None) and "another stream" in row[
        "reason"
    ]
    assert "synchronises with the host" in done.row("synchronises")["warnings"][0]


SPOILS_A_CAPTURE = """
import torch
from tests.gate.honest import upcast

def attention(q, k, v):
    if torch.cuda.is_current_stream_capturing():
        torch.cuda.synchronize()
    if q.shape[2] == 16:
        assert torch.cuda.current_stream() == torch.cuda.default_stream()
    return upcast(q, k, v)
"""
