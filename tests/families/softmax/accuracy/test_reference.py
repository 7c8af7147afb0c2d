import dataclasses

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from tests.families.softmax import naive
from tests.families.softmax.random_cases import bend, random_case, serving_case, stripes
from tritonbench_attn.families.softmax.accuracy import reference
from tritonbench_attn.families.softmax.accuracy import sample as sampling
from tritonbench_attn.families.softmax.accuracy.oracle import Oracle
from tritonbench_attn.families.softmax.accuracy.sample import Sample, as_rows
from tritonbench_attn.families.softmax.case import Case
from tritonbench_attn.families.softmax.inputs import make_inputs


def assert_reference_gives(inputs, sample, answer):
    solution = reference.solve(inputs, sample, backward="dq" in answer)
    assert set(answer) <= set(solution.values)
    for name, tensor in answer.items():
        torch.testing.assert_close(
            as_rows(solution.values[name]),
            as_rows(sample.blocks(inputs, name, tensor)),
            rtol=1e-10,
            atol=1e-11,
            msg=lambda text, name=name: f"{name} of {inputs.case.id}: {text}",
        )


@pytest.mark.parametrize("seed", range(140))
def test_agrees_with_the_definition_on_any_mix_of_features(seed, monkeypatch):
    monkeypatch.setattr(reference, "_CPU_CHUNK", [1, 40, 1 << 20][seed % 3])
    case = random_case(seed) if seed < 80 else serving_case(seed)
    inputs = make_inputs(case, "cpu", seed)
    answer = naive.attention(
        inputs, mask_mod=case.mask_mod and stripes, score_mod=case.score_mod and bend
    )
    assert_reference_gives(inputs, Sample.everything(case), answer)


@pytest.mark.parametrize("sample", [Sample((0, 1, 2), (0, 1, 2)), Sample((0, 2), (1,))])
def test_agrees_with_torch_in_float64(sample):
    inputs = make_inputs(Case(3, 6, 3, 70, 131, 24, 40, causal=True), "cpu")
    qkv = [inputs.tensors[name].double().requires_grad_() for name in "qkv"]
    out = scaled_dot_product_attention(*qkv, causal_lower_right(70, 131), enable_gqa=True)
    dq, dk, dv = torch.autograd.grad(out, qkv, inputs.grad_out.double())
    assert_reference_gives(inputs, sample, {"out": out.detach(), "dq": dq, "dk": dk, "dv": dv})


def test_a_large_case_is_sampled_at_both_ends_and_says_so():
    case = Case(4, 32, 8, 4096, 4096, 64, 64)
    sample = Sample.affordable(case, torch.device("cpu"), backward=True)
    assert sample == Sample((0, 3), (0, 7), rows=64)
    assert sample.describe(case) == "64 rows of 8 of 32 heads in 2 of 4 sequences"


def test_a_sample_keeps_every_sequence_when_a_gradient_sums_over_them():
    case = Case(4, 32, 8, 4096, 4096, 64, 64, sinks=True)
    assert Sample.affordable(case, torch.device("cpu"), backward=True).sequences == (0, 1, 2, 3)


def test_many_short_sequences_are_sampled_for_the_sake_of_memory():
    case = Case(512, 32, 32, 128, 128, 128, 128)
    sample = Sample.affordable(case, torch.device("cuda"), backward=True)
    assert len(sample.sequences) * len(sample.kv_heads) * 4 * 128 * 128 <= 1 << 25


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(30))
def test_sampled_rows_give_whole_gradients_once_grad_out_is_confined(seed, monkeypatch):
    monkeypatch.setattr(sampling, "ROW_RUNS", 2)
    case = random_case(seed)
    sample = dataclasses.replace(Sample.everything(case), rows=2)
    inputs = sample.confine(make_inputs(case, "cpu", seed))
    answer = naive.attention(
        inputs, mask_mod=case.mask_mod and stripes, score_mod=case.score_mod and bend
    )
    assert_reference_gives(inputs, sample, answer)


@pytest.mark.parametrize("tokens", [65_536, 1 << 20])
def test_the_work_for_very_long_grouped_heads_is_bounded(tokens):
    case = Case(2, 64, 8, tokens, tokens, 128, 128, causal=True)
    sample = Sample.affordable(case, torch.device("cuda"), backward=True)
    rows = [row for run in sample.runs(tokens) for row in run]
    assert (rows[0], rows[-1], len(set(rows))) == (0, tokens - 1, sample.rows)
    assert len(sample.sequences) * len(sample.heads(case)) * len(rows) * tokens <= 1 << 34
    assert sample.describe(case).startswith(f"{sample.rows} rows of 16 of 64 heads")


@pytest.mark.slow
def test_an_oracle_knows_sums_over_rows_only_if_grad_out_is_confined():
    inputs = make_inputs(Case(1, 2, 1, 100, 40, 16, 16), "cpu")
    sample = Sample((0,), (0,), rows=32)
    assert not Oracle(inputs, backward=True, sample=sample).has_solved("dk")
    oracle = Oracle(sample.confine(inputs), backward=True, sample=sample)
    assert oracle.has_solved("dk")
    out = naive.attention(inputs)["out"]
    out[0, 1, 99] += 1
    (finding,) = oracle.judge({"out": out})
    assert (finding.verdict, finding.worst["head"], finding.worst["position"]) == ("fail", 1, 99)
