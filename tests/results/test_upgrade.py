"""Files of earlier releases are read as today's records. Those releases wrote the fixtures."""

import json

import pytest

from tests.helpers import ROOT
from tests.results.records import row, write
from tritonbench_attn.reasons import Stop
from tritonbench_attn.results.reader import read_file, read_runs

FIXTURES = ROOT / "tests" / "fixtures"


def test_our_keys_leave_details_and_the_users_stay():
    rows = read_file(FIXTURES / "results-with-details.jsonl").rows
    tuned = next(each for each in rows if each.backend == "tuned")
    assert tuned.details == {"tile": "wide"}
    assert tuned.interpreted and tuned.autotuned == ["total:B=16,num_warps=4,num_stages=3"]
    assert tuned.accuracy["is_whole"]


def test_a_trials_keys_become_fields():
    rows = [r for run in read_runs(FIXTURES / "check-with-details.jsonl") for r in run.rows]
    assert all(each.trial and not each.details for each in rows)
    assert rows[0].undefined_loads == ["/project/k.py:9"]
    assert rows[2].levels["head dim"] == "small"
    waived = [each for each in rows if each.verdict == "fail"]
    assert len(waived) == 7 and not any(each.is_failure for each in waived)
    assert {(each.waived, each.raised_at) for each in waived} == {
        ("wide heads are not served", "/project/k.py:19")
    }


def test_each_stop_is_worked_out_from_its_sentence():
    rows = read_file(FIXTURES / "results-with-details.jsonl").rows
    assert {(each.backend, each.stop) for each in rows if each.stop} == {
        ("narrow", Stop.RAISED),
        ("sdpa_cudnn", Stop.CUDA_ONLY),
    }


def test_a_skip_for_want_of_a_gpu_still_keeps_a_gate_from_passing(tmp_path):
    reason = "the virtual GPU runs no machine code: a CUDA extension needs a real GPU"
    stored = row(status="skipped", reason=reason).to_dict()
    del stored["interpreted"], stored["stop"]
    (upgraded,) = read_file(write(tmp_path / "old.jsonl", [stored])).rows
    assert upgraded.needs_gpu


def test_the_method_has_the_names_of_todays_options():
    run = read_file(FIXTURES / "results-with-details.jsonl")
    assert run.header["method"] == {
        "baseline": "aten",
        "timer": None,
        "seed": 3,
        "warm_cache": True,
        "no_check": False,
        "rtol": 0.1,
        "atol": 0.1,
    }
    assert run.code["tuned"]["the file"] == "d5543077f5f8" and "k.py" not in run.code


def test_a_digest_that_only_the_header_had_goes_to_the_backends_of_that_file():
    run = read_file(FIXTURES / "results-schema-1.jsonl")
    owners = {each.backend for each in run.rows if "kernels.py" in (each.repro or "")}
    assert owners and run.code == {owner: {"the file": "3f43702a4133"} for owner in owners}


@pytest.mark.parametrize(
    ("words", "seed"), [([], "0"), (["--seed", "7"], "7"), (["--seed=7", "--seed=8"], "8")]
)
def test_a_seed_that_only_the_command_had_is_found(tmp_path, words, seed):
    header = {"kind": "run", "schema": 1, "command": ["tritonbench-attn", "check", *words]}
    (tmp_path / "old.jsonl").write_text(json.dumps(header))
    assert read_file(tmp_path / "old.jsonl").seed == seed
