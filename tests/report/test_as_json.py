"""--format json prints one object, with the fields that the manual lists."""

import json
import re
import shlex

import pytest

from tests.gate import edited
from tests.helpers import FAST, ROOT, TINY, cli
from tritonbench_attn.cli.main import main

DOCUMENTED = set(re.findall(r"`(\w+)`", (ROOT / "docs/reference/results.md").read_text()))
_DESCRIBED_ELSEWHERE = ("environment", "case", "smallest_case")


def names_in(value):
    if isinstance(value, list):
        return {name for each in value for name in names_in(each)}
    if not isinstance(value, dict):
        return set()
    inner = [each for name, each in value.items() if name not in _DESCRIBED_ELSEWHERE]
    return set(value) | names_in(inner)


def parsed(done, outcome):
    found = json.loads(done.stdout, parse_constant=pytest.fail)
    assert (found["outcome"], found["exit_code"]) == (outcome, done.code)
    assert names_in(found) <= DOCUMENTED
    return found


@pytest.mark.slow
def test_check_gives_each_cause_with_a_rerun_that_fails(tmp_path):
    (tmp_path / "k.py").write_text(edited.source("wide") + "print('noise')")
    found = parsed(edited.check(tmp_path, "--probe head_dims --format json"), "fail")
    (cause,) = found["causes"]
    assert cause["failures"] == found["kernels"][0]["failures"] > 0
    assert "logits from" in cause["explanation"] and cause["summary"]
    assert cli(shlex.split(cause["rerun"])[1:], tmp_path).code == 1


@pytest.mark.slow
def test_run_and_compare(tmp_path):
    done = cli(f"{TINY} {FAST} --only aten,sdpa --format json", tmp_path, save=True)
    found = parsed(done, "pass")
    times = {row["backend"]: row["latency_ms"] for row in found["rows"]}
    assert times == {row["backend"]: row["latency_ms"] for row in done.rows}

    file = found["results"]
    compared = cli(["compare", file, file, "--threshold", "1000", "--format", "json"], tmp_path)
    assert {change["time_ratio"] for change in parsed(compared, "pass")["changes"]} == {1}


@pytest.mark.parametrize(
    "arguments", ["check --probe nothing", "--dry-run", "compare no.jsonl no.jsonl", "check --what"]
)
def test_bad_input_still_gives_an_object(arguments, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main([*arguments.split(), "--format", "json"]) == 2
    found = json.loads(capsys.readouterr().out)
    assert (found["outcome"], found["exit_code"]) == ("undecided", 2) and found["messages"]
