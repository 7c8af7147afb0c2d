import subprocess
import sys

import pytest

from tests.gate import faulty, honest
from tests.helpers import ROOT, user_environment
from tritonbench_attn import Case, UsageError, check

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


def test_a_gate_that_checked_nothing_does_not_pass():
    def refuses(q, k, v):
        raise NotImplementedError("needs a newer GPU")

    with pytest.raises(AssertionError, match=r"(?s)nothing was checked.*needs a newer GPU"):
        check(refuses, **QUICK)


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
        ({"probes": "window"}, "takes a list"),
        ({"probes": iter([])}, "probes is empty"),
        ({"dtypes": ["half"]}, "unknown dtype"),
        ({"level": "quick"}, "unknown level"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(UsageError, match=message):
        check(honest.upcast, **options)


@pytest.mark.slow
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
