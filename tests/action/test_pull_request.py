"""The Action's task `gate`, on pull requests from a fork."""

from pathlib import Path

import pytest

from tests.action.runner import checkout, run_action
from tests.revisions.repository import Repository, helper, kernel

pytestmark = [pytest.mark.slow, pytest.mark.integration]
PROJECT = """
[tool.tritonbench-attn]
kernel = "k.py:attention"
device = "cpu"
fwd-no-grad = true

[tool.tritonbench-attn.check]
probe = "heads"
dtype = "bf16"

[tool.tritonbench-attn.run]
batch = 1
n-heads = 2
seq-len = 32
d-head = 16
max-slowdown = 30
"""
BASE = {"pyproject.toml": PROJECT, "k.py": kernel(), "helper.py": helper(), "README.md": "a"}


def pull_request(folder, edits, base=BASE, **inputs):
    """Main moves on after the event is made, as it may on GitHub."""
    origin = Repository(folder / "origin")
    stale = origin.commit(base | {"helper.py": "this does not import"})
    origin.commit(base)
    origin.git("switch", "-qc", "fork")
    head = origin.commit(edits)
    origin.git("switch", "-q", "--detach", "main")
    origin.git("merge", "-q", "--no-ff", "fork", "-m", "merge")
    origin.git("update-ref", "refs/pull/1/merge", "HEAD")
    workspace = checkout(origin.folder, "refs/pull/1/merge", folder / "workspace")
    event = {"pull_request": {"base": {"sha": stale}, "head": {"sha": head}}}
    ended = run_action(workspace, event, **inputs)
    assert not Repository(workspace).git("status", "--porcelain", "--", ":!*__pycache__*")
    return ended


def test_a_good_change_passes(tmp_path):
    ended = pull_request(tmp_path, {"helper.py": helper(slowdown=0.5)})
    assert (ended.code, ended.outputs["outcome"]) == (0, "pass"), ended.log
    assert ended.summary.startswith("## PASS: no new failure") and "| faster |" in ended.summary
    assert "Defaults from pyproject.toml" in ended.summary and "::error" not in ended.log
    kept = {path.name for path in Path(ended.outputs["folder"]).iterdir()}
    assert kept == {"check.jsonl", "run.jsonl", "index.html", "junit.xml", "results.csv"}


def test_a_wrong_change_fails_at_the_kernels_line(tmp_path):
    ended = pull_request(tmp_path, {"helper.py": helper(factor=2)})
    assert (ended.code, ended.outputs["outcome"]) == (1, "fail"), ended.log
    assert ended.summary.startswith("## FAIL: attention did not pass")
    assert "--kernel k.py:attention" in ended.summary and str(tmp_path) not in ended.summary
    assert "\n::error file=k.py,line=6," in ended.log


def test_a_slower_change_fails(tmp_path):
    ended = pull_request(tmp_path, {"helper.py": helper(slowdown=3)})
    assert ended.code == 1 and ended.summary.startswith("## FAIL: attention is slower than at")
    assert "\n::error file=k.py,line=6,title=attention is slower::+" in ended.log
    assert "<failure" in Path(ended.outputs["folder"], "junit.xml").read_text()


def test_an_edit_to_the_readme_is_not_timed(tmp_path):
    ended = pull_request(tmp_path, {"README.md": "b"})
    assert ended.code == 0 and "so it was not timed" in ended.summary.splitlines()[0], ended.log
    assert "so it was checked once" in ended.summary


def test_a_new_kernel_is_gated_alone(tmp_path):
    ended = pull_request(tmp_path, {"new.py": kernel()}, kernel="new.py:attention")
    assert ended.code == 0 and "speed was not compared" in ended.summary.splitlines()[0], ended.log


def test_bad_input_is_the_first_line_and_no_shell_reads_it(tmp_path):
    ended = pull_request(tmp_path, {}, check_flags="--seed '$(touch pwned)'")
    assert (ended.code, ended.outputs["outcome"]) == (2, "undecided")
    assert ended.summary.startswith("## UNDECIDED") and "--seed: expected" in ended.summary
