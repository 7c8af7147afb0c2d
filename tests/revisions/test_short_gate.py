"""`run --against` asks more of a change than the cases that it times."""

import shlex

import pytest

from tests.helpers import FAST, TINY, cli
from tests.revisions.repository import Repository

pytestmark = [pytest.mark.slow, pytest.mark.integration]
KERNEL = """
def attention(q, k, v):
    n, group = k.shape[2], q.shape[1] // k.shape[1]
    k, v = (x[:, :, : {keys}].float().repeat_interleave(group, 1) for x in (k, v))
    return ((q.float() @ k.mT * {scale}).softmax(-1) @ v).to(q.dtype)
"""
RIGHT = {"keys": "n", "scale": "q.shape[3] ** -0.5"}
WHOLE_TILES, ONE_HEAD_DIM = {"keys": "max(1, n // 32 * 32)"}, {"scale": "0.25"}


def edit(tmp_path, before, after):
    repo = Repository(tmp_path / "repo")
    repo.commit({"k.py": KERNEL.format(**RIGHT | before)})
    repo.write({"k.py": KERNEL.format(**RIGHT | after) + "# edited\n"})
    flags = f"--kernel k.py:attention {TINY} {FAST} --against HEAD --max-slowdown 1000"
    return cli(flags, repo.folder, save=True)


@pytest.mark.parametrize("fault", [WHOLE_TILES, ONE_HEAD_DIM])
def test_an_edit_that_breaks_only_other_shapes_fails(tmp_path, fault):
    done = edit(tmp_path, {}, fault)
    assert done.code == 1 and "attention is less accurate than at HEAD" in done.stderr
    (failure,) = [row for row in done.rows if row["accuracy"]["verdict"] == "fail"]
    assert failure["probe"] and cli(shlex.split(failure["repro"])[1:], tmp_path).code == 1


def test_a_harmless_edit_passes_and_says_what_ran(tmp_path):
    done = edit(tmp_path, {}, {})
    assert done.code == 0 and "trials, forward only: 0 newly fail." in done.stdout


def test_a_fault_that_was_there_before_is_noted_and_fails_nothing(tmp_path):
    done = edit(tmp_path, ONE_HEAD_DIM, ONE_HEAD_DIM)
    assert done.code == 0 and "fail on both sides" in " ".join(done.stdout.split())
