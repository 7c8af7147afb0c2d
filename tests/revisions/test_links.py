"""The old side follows symbolic links as they were at its revision."""

import shutil

import pytest

from tests.helpers import ROOT, TINY, cli
from tests.revisions.repository import Repository, helper, kernel
from tritonbench_attn.revisions.git import checked_out, work_tree_of

READS_A_FACTOR = """
import torch
def attention(q, k, v):
    factor = float(open({path!r}).read())
    return torch.nn.functional.scaled_dot_product_attention(q * factor, k, v, enable_gqa=True)
"""


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.symlink_to(target)


@pytest.fixture
def repo(tmp_path):
    """`current` is committed as v1, which is right. Today it is v2, and both are wrong."""
    repo = Repository(tmp_path / "repo")
    for version, factor in (("v1", 1), ("v2", 2)):
        files = {"k.py": kernel(), "helper.py": helper(factor), "factor": str(factor)}
        repo.write({f"{version}/{name}": text for name, text in files.items()})
    (tmp_path / "shared.txt").write_text("shared")
    links = {
        "current": "v1",
        "file": "v1/factor",
        "absolute": repo.folder / "current",
        "chain": "absolute",
        "deep/up": "../chain",
        "out_and_back": "../door",
        "out": "../shared.txt",
        "loop": "loop",
    }
    for name, target in links.items():
        link(repo.folder / name, target)
    link(tmp_path / "door", "repo/current")
    repo.commit({})
    link(repo.folder / "current", "v2")
    link(repo.folder / "file", "v2/factor")
    repo.write({"v1/factor": "3", "v1/helper.py": helper(3)})
    return repo


@pytest.mark.parametrize(
    "path",
    [
        "file",
        "current/factor",
        "absolute/factor",
        "chain/factor",
        "deep/up/factor",
        "deep/up/../file",
        "out_and_back/factor",
    ],
)
def test_a_path_leads_where_it_led(path, repo):
    assert (repo.folder / path).read_text() == "2"
    with checked_out(repo.folder, "HEAD") as checkout:
        assert checkout.resolve(repo.folder / path).read_text() == "1"
        assert (checkout.folder / path).read_text() == "1"  # as the old code would open it


def test_links_that_cross_the_edge_of_the_repository(repo, tmp_path):
    link(repo.folder / "library", tmp_path / "shared.txt")
    link(repo.folder / "build/__editable__.mine/factor", repo.folder / "file")
    link(repo.folder / "untracked", "v2")
    with checked_out(repo.folder, "HEAD") as checkout:
        assert checkout.resolve(tmp_path / "door/factor").read_text() == "1"
        assert checkout.resolve(repo.folder / "build/__editable__.mine/factor").read_text() == "1"
        assert (checkout.folder / "out").read_text() == "shared"
        assert checkout.moved(repo.folder / "library") is None
        assert not checkout.resolve(repo.folder / "untracked/factor").exists()


def test_the_current_folder_keeps_its_link_unless_the_shell_is_elsewhere(repo, monkeypatch):
    monkeypatch.chdir(repo.folder / "current")
    with checked_out(repo.folder, "HEAD") as checkout:
        monkeypatch.setenv("PWD", str(repo.folder / "current"))
        assert checkout.resolve("factor") == checkout.folder / "v1/factor"
        monkeypatch.setenv("PWD", str(repo.folder))
        assert checkout.resolve("factor") == checkout.folder / "v2/factor"


def test_the_repository_is_the_one_that_tracks_the_link(repo, tmp_path):
    other = Repository(tmp_path / "other")
    other.commit({"k.py": kernel()})
    link(repo.folder / "current", other.folder)
    link(repo.folder / "untracked", other.folder)
    assert work_tree_of([str(repo.folder / "current/k.py")]) == repo.folder
    assert work_tree_of([str(repo.folder / "untracked/k.py")]) == other.folder


def against(spec, folder, **env):
    flags = f"--kernel {spec} {TINY} --against HEAD"
    return cli(flags, folder, save=True, env={"PWD": str(folder), **env})


def commit_only(repo, *names):
    repo.git("add", *names)
    repo.git("commit", "-qm", "change")


@pytest.mark.slow
@pytest.mark.integration
@pytest.mark.parametrize("way", ["folder", "current folder", "helper", "package", "path", "data"])
def test_an_uncommitted_retargeting_is_a_change(way, repo, tmp_path):
    spec, folder, env = "k.py:attention", repo.folder, {}
    if way == "folder":
        spec = "current/k.py:attention"
    elif way == "current folder":
        folder, env = repo.folder / "current", {"PYTHONPATH": f"{ROOT}:."}
    elif way == "helper":
        repo.write({"k.py": kernel()})
        link(repo.folder / "helper.py", repo.folder / "chain/helper.py")
        commit_only(repo, "k.py", "helper.py")
    elif way == "path":
        spec, env = "k:attention", {"PYTHONPATH": f"{ROOT}:{tmp_path}/door"}
    else:
        text = READS_A_FACTOR.format(path="absolute/factor")
        repo.write({"k.py": kernel("current.helper") if way == "package" else text})
        commit_only(repo, "k.py")
    done = against(spec, folder, **env)
    assert done.code == 1, done.stdout + done.stderr
    verdicts = {row["backend"]: row["accuracy"]["verdict"] for row in done.rows}
    assert verdicts == {"attention@HEAD": "pass", "attention": "fail"}
    if way in ("folder", "current folder"):
        assert "current/k.py:attention" in done.row("attention")["repro"]


@pytest.mark.slow
@pytest.mark.integration
def test_what_cannot_come_from_the_revision_is_refused(repo, tmp_path):
    link(repo.folder / "untracked", "v2")
    done = against("untracked/k.py:attention", repo.folder)
    assert done.code == 2 and "each revision follows its own links" in done.stderr, done.stderr

    repo.write({"k.py": READS_A_FACTOR.format(path=str(tmp_path / "door/factor"))})
    commit_only(repo, "k.py")
    done = against("k.py:attention", repo.folder)
    assert done.code == 2 and "door/factor from the working tree" in done.stderr, done.stderr


@pytest.mark.slow
@pytest.mark.integration
def test_bisect_blames_the_commit_that_moved_the_link(tmp_path):
    repo = Repository(tmp_path)
    repo.write({"v1/k.py": kernel(), "v1/helper.py": helper()})
    shutil.copytree(tmp_path / "v1", tmp_path / "v2")
    link(tmp_path / "current", "v1")
    good = repo.commit({})
    repo.commit({"v2/helper.py": helper(factor=2)}, "innocent")
    link(tmp_path / "current", "v2")
    guilty = repo.commit({}, "guilty")
    check = f"check --fwd-no-grad --kernel current/k.py:attention {TINY}"
    done = cli(f"bisect --good {good} {check}", tmp_path)
    assert done.code == 0 and done.stdout.endswith(f"{guilty} guilty\n"), done.stdout + done.stderr
