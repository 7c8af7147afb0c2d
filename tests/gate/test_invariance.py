import dataclasses
import shlex

import pytest
import torch

from tests.families.softmax import naive
from tests.families.softmax.random_cases import serving_case
from tests.gate import served
from tests.gate.running import gate, problems_with
from tests.helpers import WITH_TESTS, cli
from tritonbench_attn import Case, check, register_backend
from tritonbench_attn.families.softmax.inputs import make_inputs
from tritonbench_attn.families.softmax.trials.rebatching import Piece, case_of, rebatched, rows_of
from tritonbench_attn.launches.launch_log import LaunchLog

PREFILL = Case(2, 2, 1, 200, 200, 32, 32, causal=True)
DECODE = Case(3, 4, 1, 1, 700, 32, 32, kv_lens=(700, 130, 300), causal=True)
ALONE, LARGER, MOVED = "run alone", "run in a larger batch", "moved to another position"
DECODED, CHUNKED = "decoded a token at a time", "prefilled in chunks"


def broken(kernel, case):
    try:
        check(kernel(), device="cpu", cases=[case], batch_invariant=True, probes=["invariance"])
    except AssertionError as error:
        report = " ".join(str(error).split())
        return report.split("broken: a sequence ")[1].split(" batch invariance")[0].split("; ")
    return []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "case", "ways"),
    [
        (served.Served, PREFILL, []),
        (served.Splits, PREFILL, []),
        (served.Splits, DECODE, []),
        (served.SplitsMoreWhenAlone, DECODE, [ALONE]),
        (served.SplitsLessWhenTheGpuIsFull, DECODE, [LARGER]),
        (served.SplitsTheFirstSequenceMore, DECODE, [ALONE, LARGER, MOVED]),
        (served.SplitsADecodeMore, PREFILL, [DECODED]),
        (served.SplitsEvenly, PREFILL, [DECODED, CHUNKED]),
    ],
)
def test_the_report_says_which_invariance_broke(kernel, case, ways, monkeypatch):
    monkeypatch.setattr("tritonbench_attn.gate.worker_side._MOST_SHRINKING_RUNS", 0)
    assert broken(kernel, case) == ways


@pytest.mark.slow
def test_it_runs_only_for_a_kernel_that_claims_it():
    def has_trials(declared, **options):
        steps = gate(
            served.backend(served.Served, **declared), skipped_probes=("combinations",), **options
        ).plan.steps
        return any(step.probe == "invariance" for step in steps)

    assert not has_trials({})
    assert has_trials({"batch_invariant": True}) and has_trials({}, batch_invariant=True)


@pytest.mark.parametrize("is_declared", [False, True])
def test_a_claim_that_no_trial_could_check_is_no_pass(is_declared):
    @register_backend(batch_invariant=is_declared)
    def biased(q, k, v, *, causal=False, bias=None):
        return _with_bias(q, k, v, bias)

    lone = dataclasses.replace(PREFILL, bias="full")
    with pytest.raises(AssertionError, match=r"invariance of \w+ could not be checked"):
        check(
            biased, device="cpu", cases=[lone], batch_invariant=not is_declared, forward_only=True
        )


def _with_bias(q, k, v, bias):
    bias = bias.float().masked_fill(torch.ones_like(bias).triu(1).bool(), -torch.inf)
    return ((q.float() @ k.float().mT * q.shape[3] ** -0.5 + bias).softmax(3) @ v.float()).to(
        q.dtype
    )


@pytest.mark.parametrize("seed", range(40))
def test_a_piece_has_the_answer_that_it_had_in_its_batch(seed):
    off = dict.fromkeys(("bias", "mask_mod", "score_mod", "prefix_len", "doc_lens", "tree"))
    off |= dict.fromkeys(("block_size", "block_density", "block_sharing"))
    case = dataclasses.replace(serving_case(seed), causal=True, **off)
    b = max(range(case.batch), key=lambda b: min(case.lengths[b]))
    queries, keys = case.lengths[b]
    pieces = [Piece.of(case, b, range(max(0, queries - 2), max(1, queries - (keys > 1))))] * 2
    if min(queries, keys):
        inputs = make_inputs(case, "cpu")
        part = rebatched(inputs, pieces, case_of(case, pieces, trims=seed % 2 == 0))
        found = part.query_rows(naive.attention(part)["out"], 1)
        torch.testing.assert_close(
            found, rows_of(inputs, naive.attention(inputs)["out"], pieces[1])
        )


def test_an_autotuner_changes_its_configuration_only_with_its_key():
    log, names = LaunchLog(arrange=list, retunes=True), ["k:N=32", "k:N=64"]
    taken = [log.order(names, key)[0] for key in ("300", "300", "1", "300")]
    assert taken == ["k:N=32", "k:N=32", "k:N=64", "k:N=32"]


@pytest.mark.slow
@pytest.mark.integration
def test_an_invariant_kernel_passes_every_trial():
    assert problems_with(gate(served.backend(served.Splits), "invariance").rows()) == []


@pytest.mark.slow
@pytest.mark.integration
def test_a_break_at_one_head_dim_is_found_and_its_command_fails_again(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from tests.gate import served\n"
        "class Differs(served.SplitsADecodeMore):\n"
        "    def mix(self, weights, v):\n"
        "        return super().mix(weights, v) if v.shape[2] == 128 else weights @ v\n"
        "kernel = Differs()\n"
    )
    flags = (
        "check --kernel mine.py:kernel --device cpu --batch-invariant --probe causal --fail-fast"
    )
    done = cli(flags, tmp_path, save=True, env=WITH_TESTS)
    assert done.code == 1
    assert f"of invariance, when a sequence is {DECODED}" in done.stdout
    rerun = shlex.split(done.rows[-1]["accuracy"]["smallest"]["repro"])
    assert cli(rerun[1:], tmp_path, env=WITH_TESTS).code == 1
