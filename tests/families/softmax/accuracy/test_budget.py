import math

import pytest
import torch

from tests.families.softmax import naive
from tritonbench_attn.backends.inputs import TORCH_DTYPES
from tritonbench_attn.families.softmax.accuracy.oracle import Oracle
from tritonbench_attn.families.softmax.case import Case
from tritonbench_attn.families.softmax.inputs import make_inputs
from tritonbench_attn.verify.budget import MAX_EAGER_SHARE, rounding_noise
from tritonbench_attn.verify.finding import accuracy_record, worst_finding


def oracle_for(dtype="bf16", queries=64, keys=256, *, backward=False, seed=0, **fields):
    case = Case(1, 2, 1, queries, keys, 32, 32, dtype=dtype, **fields)
    return Oracle(make_inputs(case, "cpu", seed), backward=backward)


def exact(oracle):
    return oracle.expected["out"].view(oracle.inputs.grad_out.shape)


def judge(oracle, out):
    (finding,) = oracle.judge({"out": out.to(TORCH_DTYPES[oracle.inputs.case.out_dtype])})
    return finding


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_rounding_model_matches_real_rounding(dtype):
    values = torch.exp2(torch.linspace(0, 4, 100_000, dtype=torch.float64))
    measured = (values.to(dtype) / values - 1).square().mean().sqrt()
    assert float(measured) == pytest.approx(rounding_noise(dtype), rel=0.03)


@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32"])
def test_growing_noise_goes_from_pass_through_imprecise_to_fail(dtype):
    oracle = oracle_for(dtype)
    noise = torch.randn(exact(oracle).shape, generator=torch.Generator().manual_seed(0))
    unit = judge(oracle, exact(oracle) * (1 + 0.1 * noise))
    one_budget = 0.1 / unit.budget_used
    verdicts = [
        judge(oracle, exact(oracle) * (1 + share * one_budget * noise)).verdict
        for share in (0.5, 1.4, 8)
    ]
    assert verdicts == ["pass", "imprecise", "fail"]
    assert one_budget < (2 if dtype != "fp32" else 40) * torch.finfo(TORCH_DTYPES[dtype]).eps


@pytest.mark.parametrize("keys", [1, 64, 8192])
def test_zeros_fail_however_small_the_output_gets(keys):
    oracle = oracle_for(queries=4, keys=keys)
    assert oracle.rejects_zeros("out")
    assert judge(oracle, torch.zeros_like(exact(oracle))).verdict == "fail"


def test_zeros_fail_in_fp8():
    oracle = oracle_for("fp8")
    assert judge(oracle, exact(oracle)).verdict == "pass"
    assert judge(oracle, torch.zeros_like(exact(oracle))).verdict == "fail"


def test_one_bad_row_among_many_fails_and_is_located():
    oracle = oracle_for(queries=2048, keys=64)
    out = exact(oracle).clone()
    out[0, 1, 1500] *= 1.3
    finding = judge(oracle, out)
    assert finding.verdict == "fail"
    assert "row error" in finding.summary
    assert (finding.worst["head"], finding.worst["position"]) == (1, 1500)


def test_truncation_shows_as_gain():
    oracle = oracle_for()
    truncated = (exact(oracle).float().view(torch.int32) & -65536).view(torch.float32)
    finding = judge(oracle, truncated)
    assert finding.verdict == "imprecise"
    assert "gain" in finding.summary


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_one_value_that_is_not_finite_fails(value):
    oracle = oracle_for()
    out = exact(oracle).clone()
    out[0, 0, 3, 5] = value
    assert judge(oracle, out).verdict == "fail"


def test_large_logits_do_not_blind_the_limit_for_fail():
    oracle = oracle_for(scale=40.0)
    assert judge(oracle, exact(oracle) * (1 - 2 * MAX_EAGER_SHARE)).verdict == "fail"


def test_a_row_that_sees_no_key_must_be_zero():
    oracle = oracle_for(queries=64, keys=32, causal=True)
    out = exact(oracle).clone()
    out[0, 0, 0] = oracle.inputs.tensors["v"][0, 0].mean(0)
    assert judge(oracle, out).verdict == "fail"


@pytest.mark.parametrize("seed", range(10))
def test_a_lucky_yardstick_does_not_fail_a_right_answer(seed):
    """With one query and two keys, a yardstick's error is often next to nothing."""
    oracle = oracle_for(queries=1, keys=2, backward=True, seed=seed, sinks=True)
    answer = naive.attention(oracle.inputs, torch.float32)
    low = {n: t if n in ("lse", "dsinks") else t.bfloat16() for n, t in answer.items()}
    assert worst_finding(oracle.judge(low)).verdict == "pass"


def test_the_record_holds_the_worst_verdict_and_each_tensor():
    oracle = oracle_for()
    findings = [judge(oracle, exact(oracle)), judge(oracle, -exact(oracle))]
    record = accuracy_record(findings, oracle.checked)
    assert record["verdict"] == record["tensors"]["out"]["verdict"] == "fail"
    assert record["tensors"]["out"]["relative_error"] == pytest.approx(2, rel=0.01)
