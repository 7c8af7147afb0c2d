"""`bisect` on real histories of 16 commits."""

import pytest

from tests.helpers import TINY, cli
from tests.revisions.repository import Repository, helper, kernel

pytestmark = [pytest.mark.slow, pytest.mark.integration]
CHECK = "check --kernel k.py:attention --device cpu --probe features --dtype fp16"
RUN = f"run --kernel k.py:attention {TINY} --max-slowdown 25"


def history(folder, planted, unloadable, **fault):
    repo = Repository(folder)
    commits = [repo.commit({"k.py": kernel(), "helper.py": helper()}, "commit 0")]
    for number in range(1, 17):
        text = helper(**fault) if number >= planted else helper()
        files = {"helper.py": "def (" if number in unloadable else text, "count": str(number)}
        commits.append(repo.commit(files, f"commit {number}"))
    return repo, commits


@pytest.mark.parametrize(
    "command, planted, fault", [(CHECK, 11, {"factor": 2}), (RUN, 5, {"slowdown": 2})], ids=str
)
def test_it_names_the_planted_commit(command, planted, fault, tmp_path):
    repo, commits = history(tmp_path, planted, [8], **fault)
    repo.write({"helper.py": "an uncommitted edit"})
    before, done = repo.state(), cli(f"bisect --good {commits[0]} {command}", repo.folder)
    assert done.code == 0, done.stdout + done.stderr
    evidence, answer = done.stdout.strip().split("\n\n")
    assert answer == f"The first bad commit is {commits[planted]} commit {planted}"
    assert evidence.startswith(f"Confirmed against its parent, {commits[planted - 1][:7]}")
    assert f"skip {commits[8][:7]}" in done.stderr
    assert repo.state() == before


def test_it_does_not_guess_among_skipped_commits(tmp_path):
    repo, commits = history(tmp_path, 3, [2], factor=2)
    done = cli(f"bisect --good {commits[1]} --bad {commits[3]} {CHECK}", repo.folder)
    assert done.code == 3
    assert [each for each in commits if each in done.stdout] == commits[2:4]


@pytest.mark.parametrize("good, bad, message", [(0, 2, "is not bad"), (4, 6, "is not good")])
def test_it_confirms_both_ends(good, bad, message, tmp_path):
    repo, commits = history(tmp_path, 3, [], factor=2)
    done = cli(f"bisect --good {commits[good]} --bad {commits[bad]} {CHECK}", repo.folder)
    assert done.code == 2 and message in done.stderr and not done.stdout
