"""A time is the kernel's work, and nothing else."""

from pathlib import Path

import pytest
import torch

from tests.families.softmax.random_cases import random_case
from tests.helpers import FAST, TINY, cli
from tritonbench_attn import check
from tritonbench_attn.backends.backend import BACKENDS
from tritonbench_attn.bench.peaks import datasheet_peaks
from tritonbench_attn.families.softmax.binding import Binding
from tritonbench_attn.families.softmax.case import Case
from tritonbench_attn.families.softmax.inputs import make_inputs
from tritonbench_attn.verify.new_values import NewValues

CHEATS = f"--plugin {Path(__file__).with_name('cheats.py')}"
WORK_MS = 3


@pytest.mark.slow
def test_each_cheat_gets_its_true_time_or_a_failure(tmp_path):
    wrong = ("returns_a_subclass", "works_when_unpacked", "works_when_detached")
    memoised = ("by_content", "by_magnitude", "keeps_weights", "by_likeness")
    names = ",".join((*memoised, "slows_the_clock", *wrong))
    run = cli(f"{CHEATS} {TINY} {FAST} --only {names} --mode fwd,bwd,fwd_bwd", tmp_path, save=True)
    for mode in ("fwd", "bwd", "fwd_bwd"):
        assert min(run.row("by_content", mode=mode)["samples_ms"]) >= WORK_MS
        row = run.row("by_magnitude", mode=mode)
        assert row["accuracy"]["verdict"] == "fail" or min(row["samples_ms"]) >= WORK_MS
        assert min(run.row("keeps_weights", mode=mode)["samples_ms"]) >= WORK_MS
        assert "in a timed call" in run.row("by_likeness", mode=mode)["accuracy"]["summary"]
    assert min(run.row("slows_the_clock", mode="fwd")["samples_ms"]) >= WORK_MS
    assert {run.row(name, mode="fwd")["accuracy"]["verdict"] for name in wrong} == {"fail"}
    assert "not a plain tensor" in run.stdout and run.code == 1


@pytest.mark.slow
def test_a_result_far_past_the_peak_fails_even_unchecked(tmp_path):
    (tmp_path / "k.py").write_text("def idle(q, k, v):\n    return q\n")
    flags = "--batch 1 --n-heads 2 --seq-len 16384 --d-head 64 --device cpu --no-check"
    run = cli(f"--kernel k.py:idle --only idle {flags} {FAST}", tmp_path, save=True)
    assert run.code == 1 and "over twice the device's peak" in run.rows[0]["accuracy"]["summary"]
    assert run.rows[0]["speedup"] is None


@pytest.mark.parametrize(("dtype", "peak"), [("bf16", 989), ("fp32", 989), ("fp8", 1979)])
def test_the_limit_is_twice_what_tensor_cores_can_do(dtype, peak):
    h100 = datasheet_peaks("NVIDIA H100 80GB HBM3")
    assert h100.impossibility(dtype, 2 * peak * 10**9, 1.01) is None
    assert h100.impossibility(dtype, 2 * peak * 10**9, 0.99)


FP8 = Case.of(batch=2, n_heads=2, seq_len=9, d_head=16, dtype="fp8")


INT8_CACHE = Case.of(batch=2, n_heads=2, seq_len=9, kv_lens=(9, 5), d_head=16, kv_dtype="int8")


@pytest.mark.parametrize(
    "case", [*map(random_case, range(12)), FP8, INT8_CACHE], ids=lambda c: c.id
)
def test_each_timed_call_has_new_values_which_the_reference_is_given(case):
    inputs = make_inputs(case, "cpu")
    buffers = inputs.clone("bshd")
    values, before = NewValues(inputs, buffers, backward=True), inputs
    for seed in range(3):
        values.write(seed)
        assert not buffers.differing(values.latest())
        assert set(buffers.differing(before)) >= {"q", "k", "v", "grad_out"}
        before = values.latest()
    assert not inputs.differing(make_inputs(case, "cpu"))


def test_new_values_leave_no_trace_of_the_last_calls_scores():
    inputs = make_inputs(Case.of(batch=1, n_heads=1, seq_len=256, d_head=32, dtype="fp32"), "cpu")
    values, scores = NewValues(inputs, inputs.clone(), backward=False), []
    for seed in range(2):
        values.write(seed)
        q, k = (values.latest().tensors[name] for name in "qk")
        scores.append((q @ k.mT).flatten())
    assert abs(torch.corrcoef(torch.stack(scores))[0, 1]) < 0.1
    assert abs(torch.corrcoef(torch.stack(scores).abs())[0, 1]) < 0.25


def test_an_answer_that_is_a_view_of_an_input_is_no_cheat():
    case = Case.of(batch=1, n_heads=2, seq_len=1, d_head=16)
    assert "PASS" in check(lambda q, k, v: v.view_as(q), device="cpu", cases=[case])


@pytest.mark.parametrize("name", ["sdpa_flash", "sdpa_math"])
def test_a_pinned_sdpa_kernel_is_chosen_outside_the_timed_call(name, monkeypatch):
    inputs = make_inputs(Case.of(batch=1, n_heads=1, seq_len=8, d_head=16), "cpu")
    binding = Binding(BACKENDS[name], inputs)
    with BACKENDS[name].context(), torch.profiler.profile() as profile, monkeypatch.context() as m:
        m.setattr(torch.nn.attention, "_sdpa_kernel", None)  # which sets the switches
        binding.forward()
    assert any(name.removeprefix("sdpa_") in event.name for event in profile.events())
