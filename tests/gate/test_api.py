import subprocess
import sys

import pytest
import torch

from tests.gate import faulty, honest
from tests.helpers import ROOT, user_environment
from tritonbench_attn import Case, UsageError, annotate, check
from tritonbench_attn.results.reader import read_file

QUICK = {"device": "cpu", "probes": ["negative_logits"]}


def test_a_pass_returns_a_report_that_says_how_far_it_reaches():
    report = check(honest.upcast, **QUICK)
    assert "PASS" in report and "not claimed: " in report and "other probes" in report


def test_a_failure_raises_with_its_explanation():
    with pytest.raises(AssertionError, match=r"(?s)did not pass.*dq holds.*NaN.*smallest"):
        check(faulty.BackwardLeavesPaddingUnmasked(), fail_fast=True, **QUICK)
    check(faulty.BackwardLeavesPaddingUnmasked(), forward_only=True, **QUICK)


def test_strict_rejects_what_is_imprecise():
    options = {"device": "cpu", "probes": ["features"], "dtypes": ["bf16"]}
    assert "IMPRECISE" in check(faulty.TruncatesP(), **options)
    with pytest.raises(AssertionError, match="gain"):
        check(faulty.TruncatesP(), strict=True, fail_fast=True, **options)


@pytest.mark.slow
@pytest.mark.integration
def test_a_gate_that_checked_nothing_does_not_pass():
    def refuses(q, k, v):
        raise NotImplementedError("needs a newer GPU")

    with pytest.raises(AssertionError, match=r"(?s)nothing was checked.*needs a newer GPU"):
        check(refuses, **QUICK)


@pytest.mark.slow
def test_given_cases_are_gated_as_they_are():
    case = Case.of(batch=1, n_heads=2, seq_len=300, d_head=64, causal=True)
    assert f"your 1 case: {case.id}" in check(honest.upcast, device="cpu", cases=[case])
    with pytest.raises(AssertionError, match="probe cases"):
        check(faulty.OneMaskBitOnATileEdge(), device="cpu", cases=[case])


def test_any_iterable_serves_as_a_list():
    case = Case.of(batch=1, n_heads=2, seq_len=24, d_head=32)
    assert f"your 1 case: {case.id}" in check(honest.upcast, device="cpu", cases=iter([case]))
    listed = check(honest.upcast, dtypes=["fp16"], **QUICK)
    probes = iter(QUICK["probes"])
    assert check(honest.upcast, dtypes=iter(["fp16"]), probes=probes, device="cpu") == listed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"probes": ["windows"]}, "Did you mean 'window'"),
        ({"probes": iter([])}, "probes is empty"),
        ({"dtypes": ["int4"]}, "unknown dtype"),
        ({"level": "slow"}, "unknown level"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(UsageError, match=message):
        check(honest.upcast, **options)


@pytest.mark.slow
@pytest.mark.integration
def test_a_triton_kernel_that_was_imported_for_a_gpu_is_still_interpreted(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from tests.gate import triton_kernel\n"
        "def attention(q, k, v):\n"
        "    return triton_kernel.attention(q, k, v)\n"
    )
    script = (
        f"import mine, tritonbench_attn; print(tritonbench_attn.check(mine.attention, **{QUICK}))"
    )
    done = subprocess.run(
        [sys.executable, "-c", script],
        cwd=tmp_path,
        env=user_environment(PYTHONPATH=str(ROOT), CUDA_VISIBLE_DEVICES=""),
        capture_output=True,
        text=True,
    )
    assert "attention: PASS" in done.stdout, done.stderr


def zeros(q, k, v):
    return torch.zeros_like(q)


@pytest.mark.slow
def test_waivers_a_trial_and_a_results_file_are_keywords(tmp_path):
    (tmp_path / "w.yaml").write_text("- {reason: known, probe: heads}")
    options = {"device": "cpu", "probes": ["heads"], "trial": 1, "forward_only": True}
    with pytest.raises(AssertionError, match="did not pass"):
        check(zeros, save=tmp_path / "failed.jsonl", **options)
    rows = read_file(tmp_path / "failed.jsonl").rows
    assert {row.trial for row in rows} == {1} and any(row.smallest for row in rows)
    assert "known" in check(zeros, waivers=tmp_path / "w.yaml", **options)


def test_a_kernel_cannot_waive_its_own_failure():
    def excused(q, k, v):
        annotate(waived="trust me", declined="trial")
        return torch.zeros_like(q)

    with pytest.raises(AssertionError, match="did not pass"):
        check(excused, device="cpu", probes=["heads"], trial=1, forward_only=True)


def test_lossy_is_a_keyword():
    def in_fp8(q, k, v):
        return honest.upcast(*(x.to(torch.float8_e4m3fn).to(x.dtype) for x in (q, k, v)))

    options = {"device": "cpu", "probes": ["heads"], "trial": 1, "forward_only": True}
    with pytest.raises(AssertionError, match="did not pass"):
        check(in_fp8, **options)
    assert "FAIL" not in check(in_fp8, lossy="fp8", **options)


@pytest.mark.slow
@pytest.mark.integration
def test_minutes_is_a_keyword(tmp_path):
    def plain(q, k, v):
        return honest.upcast(q, k, v)

    check(plain, probes=["combinations"], minutes=0.03, device="cpu", save=tmp_path / "r.jsonl")
    assert max(row.trial for row in read_file(tmp_path / "r.jsonl").rows) > 1000
