"""The Action's tasks `measure` and `track`."""

from pathlib import Path

import pytest

from tests.action.runner import checkout, run_action
from tests.helpers import FAST, TINY
from tests.results.records import GPU, row, write
from tests.revisions.repository import Repository

pytestmark = [pytest.mark.slow, pytest.mark.integration]


@pytest.fixture
def origin(tmp_path):
    repo = Repository(tmp_path / "origin")
    repo.commit({"kernel.py": "", ".gitignore": "*.jsonl"})
    return repo


def test_the_baseline_stays_until_one_is_accepted(origin, tmp_path):
    def night(number, ms, accept="", **fields):
        results = write(
            tmp_path / f"artifact{number}/results.jsonl",
            [row(ms=ms, **fields)],
            GPU | {"git_commit": f"commit{number}"},
            started=f"2026-01-0{number}T03:00:00Z",
        )
        workspace = checkout(origin.folder, "main", tmp_path / f"night{number}")
        return run_action(
            workspace, task="track", accept=accept, artifact=results.parent, number=number
        )

    assert night(1, 0.5, verdict="fail").code == 1  # which does not become the baseline
    assert night(2, 1.0).code == night(3, 1.04).code == 0
    crept = night(4, 1.08)
    assert crept.summary.startswith("## FAIL: 1 regression, against the baseline commit2")
    assert "commit3" in Path(crept.outputs["folder"], "index.html").read_text()
    assert night(5, 1.08, accept="true").code == 0
    assert night(6, 1.3, spread=0.5).outputs["outcome"] == "undecided"
    kept = origin.git("ls-tree", "-r", "--name-only", "attention-results").splitlines()
    assert kept[0] == "baseline.jsonl" and len(kept) == 7


def test_measure_compares_with_a_file(origin, tmp_path):
    flags = f"{TINY} {FAST} --only aten"
    first = run_action(
        checkout(origin.folder, "main", tmp_path / "a"), task="measure", run_flags=flags
    )
    assert first.code == 0, first.log
    second = run_action(
        checkout(origin.folder, "main", tmp_path / "b"),
        task="measure",
        run_flags=flags,
        baseline=first.outputs["results"],
        compare_flags="--threshold 1e6",
    )
    assert second.code == 0 and "no regression found, against the baseline" in second.summary
