"""No head, sequence or stretch of rows of a large case goes unexamined."""

import dataclasses
import random

import pytest
import torch

from tests.families.softmax.random_cases import random_case
from tritonbench_attn.backends.backend import BACKENDS
from tritonbench_attn.families.softmax.accuracy import sample
from tritonbench_attn.families.softmax.accuracy.examiner import Examiner
from tritonbench_attn.families.softmax.accuracy.oracle import confined
from tritonbench_attn.families.softmax.accuracy.sample import Sample
from tritonbench_attn.families.softmax.binding import Binding
from tritonbench_attn.families.softmax.case import Case
from tritonbench_attn.families.softmax.inputs import make_inputs
from tritonbench_attn.verify.finding import worst_finding

LARGE = Case.of(batch=3, n_heads=6, n_heads_kv=3, seq_len=300, d_head=32, causal=True)


@pytest.fixture(autouse=True)
def _small_cases_stand_for_large_ones(monkeypatch):
    monkeypatch.setattr(sample, "_CPU_LIMITS", (1 << 4, 1 << 20))
    monkeypatch.setattr(sample, "_CPU_PART", (1 << 17, 1 << 20))


def answer_to(inputs, backend="sdpa_math"):
    return Binding(BACKENDS[backend], inputs.clone(), inputs.learnable).run(
        backward=bool(inputs.learnable)
    )


def verdict(findings):
    return worst_finding(findings).verdict


@pytest.mark.slow
@pytest.mark.parametrize("is_confined", [False, True])
@pytest.mark.parametrize("name", ["out", "dq", "dk", "dv"])
def test_a_wrong_row_or_a_slightly_wrong_stretch_fails_wherever_it_is(name, is_confined):
    inputs = make_inputs(LARGE, "cpu")
    inputs = confined(inputs) if is_confined else inputs
    examiner, right, chance = Examiner(inputs, backward=True), answer_to(inputs), random.Random(0)
    assert verdict(examiner.judge(right, None)) == "pass"
    assert examiner.checked.text.startswith("all heads against fp32, and 64 rows of 4 of 6 heads")
    for _ in range(6):
        b, head = 1 if is_confined else chance.randrange(3), chance.randrange(right[name].shape[1])
        row = chance.randrange(1, 100)
        for rows, factor in ((slice(row, row + 1), 0), (slice(row, row + 128), 1.1)):
            wrong = right | {name: right[name].clone()}
            wrong[name][b, head, rows] *= factor
            found = worst_finding(examiner.judge(wrong, None))
            assert (found.verdict, found.tensor) == ("fail", name)
            assert (found.worst["sequence"], found.worst["head"]) == (b, head)
            assert rows.start <= found.worst["position"] < rows.stop


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_on_any_features_a_right_answer_passes_and_each_zeroed_head_fails(seed):
    case = dataclasses.replace(random_case(seed), dtype="bf16")
    inputs = make_inputs(case, "cpu", seed)
    backward, right = bool(inputs.learnable), answer_to(inputs, "aten")
    examiner = Examiner(inputs, backward=backward)
    assert verdict(examiner.judge(right, None)) != "fail"
    assert verdict(examiner.spot_check(right, None, seed)) != "fail"
    for head in range(case.n_heads):
        out = right["out"].clone()
        out[:, head] = 0
        if not torch.equal(out, right["out"]):
            assert verdict(examiner.judge({"out": out}, None)) == "fail"


@pytest.mark.slow
@pytest.mark.parametrize("field", [{"sinks": True}, {"bias": "relative"}, {"bias": "head"}])
def test_a_gradient_that_is_summed_over_the_batch_is_examined_in_every_head(field):
    inputs = make_inputs(dataclasses.replace(LARGE, **field), "cpu")
    examiner, right = Examiner(inputs, backward=True), answer_to(inputs, "aten")
    assert verdict(examiner.judge(right, None)) != "fail"
    name = list(right)[-1]
    wrong = right[name].clone()
    wrong.movedim(1 if name == "dbias" else 0, 0)[3] = 0
    assert verdict(examiner.judge(right | {name: wrong}, None)) == "fail"


def test_a_nan_outside_the_sample_is_found_and_placed():
    inputs = make_inputs(LARGE, "cpu")
    out = answer_to(inputs)["out"]
    out[1, 2, 77, 5] = torch.nan
    found = worst_finding(Examiner(inputs, backward=False).judge({"out": out}, None))
    assert "NaN" in found.summary and (found.worst["head"], found.worst["position"]) == (2, 77)


def test_a_head_outside_the_sample_can_make_it_imprecise():
    inputs = make_inputs(LARGE, "cpu")
    out = answer_to(inputs)["out"]
    out[1, 2:4] *= 1 + 0.012 * torch.randn(2, 300, 32, generator=torch.manual_seed(0))
    assert verdict(Examiner(inputs, backward=False).judge({"out": out}, None)) == "imprecise"


def test_the_users_own_tolerance_holds_outside_the_sample_too():
    inputs = make_inputs(LARGE, "cpu")
    examiner, out = (
        Examiner(inputs, backward=False, tolerance=(0.005, 1e-5)),
        answer_to(inputs)["out"],
    )
    assert verdict(examiner.judge({"out": out}, None)) == "pass"
    out[1, 2, 77, 5] *= 1.02
    assert "--rtol" in worst_finding(examiner.judge({"out": out}, None)).summary


@pytest.mark.slow
@pytest.mark.parametrize("rate", [0.1, 0.5])
@pytest.mark.parametrize("name", ["out", "dq", "dv"])
def test_with_dropout_a_zeroed_head_fails_too(name, rate):
    torch.manual_seed(0)
    inputs = make_inputs(dataclasses.replace(LARGE, dropout=rate), "cpu")
    examiner, answer = Examiner(inputs, backward=True), answer_to(inputs)
    assert verdict(examiner.judge_random(answer)) == "pass"
    answer[name][1, 1] = 0
    assert verdict(examiner.judge_random(answer)) == "fail"


@pytest.mark.parametrize("seed", range(12))
def test_the_parts_hold_each_kv_head_of_each_sequence_once(seed, monkeypatch):
    monkeypatch.setattr(sample, "_CPU_PART", (1 << seed, 1 << 20))
    case = random_case(seed)
    parts = Sample.parts(make_inputs(case, "cpu"), backward=True)
    held = [(b, head) for part in parts for b in part.sequences for head in part.kv_heads]
    assert sorted(held) == [(b, h) for b in range(case.batch) for h in range(case.n_heads_kv)]
