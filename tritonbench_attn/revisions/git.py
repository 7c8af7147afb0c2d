"""Reads the user's repository, and never writes to it."""

import contextlib
import importlib.util
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tritonbench_attn.errors import UsageError
from tritonbench_attn.problem.user_code import is_file, is_installed

_SETTINGS = ("core.hooksPath=/dev/null", "core.splitIndex=false", "core.fsmonitor=false")
_OF_A_HOOK = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")  # would point git at another folder
_SUBMODULE = "160000"


@dataclass(frozen=True)
class Checkout:
    """Where a worker takes the code of a repository from."""

    work_tree: Path
    folder: Path  # stands in for the work tree, or is that itself
    label: str = "the working tree"
    commit: str = ""
    suffix: str = ""  # of its backends' names

    def moved(self, path: str | Path) -> Path | None:
        """Its place in this checkout. None if it is no part of the repository."""
        path = Path(path).expanduser().resolve()
        if not path.is_relative_to(self.work_tree) or is_installed(path):
            return None
        if path.is_relative_to(self.folder):  # temporary files may lie inside the work tree
            return path
        return self.folder / path.relative_to(self.work_tree)


def git(folder: Path, *arguments: str, index: Path | None = None, check: bool = True) -> str:
    environment = {name: value for name, value in os.environ.items() if name not in _OF_A_HOOK}
    settings = [word for setting in _SETTINGS for word in ("-c", setting)]
    try:
        done = subprocess.run(
            ["git", "--no-optional-locks", "-C", str(folder), *settings, *arguments],
            capture_output=True,
            env=environment | ({"GIT_INDEX_FILE": str(index)} if index else {}),
        )
    except OSError as error:
        raise UsageError(f"cannot run git: {error.strerror}") from error
    if check and done.returncode:
        raise UsageError(f"git {arguments[0]}, in {folder}: {os.fsdecode(done.stderr).strip()}")
    return os.fsdecode(done.stdout).rstrip("\n")


def work_tree_of(locations: Sequence[str]) -> Path:
    """The repository that holds these files and modules. If none does, the current folder's."""
    trees = {
        Path(top).resolve()
        for folder in filter(None, map(_folder_of, locations))
        if (top := git(folder, "rev-parse", "--show-toplevel", check=False))
    }
    if len(trees) > 1:
        names = " and ".join(sorted(map(str, trees)))
        raise UsageError(f"a revision belongs to one repository, and the kernels are in {names}")
    return trees.pop() if trees else Path(git(Path.cwd(), "rev-parse", "--show-toplevel")).resolve()


def _folder_of(location: str) -> Path | None:
    path = Path(location).expanduser()
    if not is_file(location):
        spec = None
        with contextlib.suppress(ImportError, ValueError):
            spec = importlib.util.find_spec(location.partition(".")[0])  # which imports nothing
        if not (spec and spec.has_location and spec.origin):
            return None
        path = Path(spec.origin)
    return None if is_installed(path.resolve()) else path.resolve().parent


def commit_of(work_tree: Path, ref: str) -> str:
    resolve = ("rev-parse", "--verify", "--quiet", "--end-of-options")
    found = git(work_tree, *resolve, ref, check=False)
    if found and (commit := git(work_tree, *resolve, f"{found}^{{commit}}", check=False)):
        return commit
    is_shallow = git(work_tree, "rev-parse", "--is-shallow-repository") == "true"
    hint = "; the clone is shallow, so fetch it first" * is_shallow
    raise UsageError(f"{ref!r} is no commit of the repository at {work_tree}{hint}")


@contextlib.contextmanager
def checked_out(work_tree: Path, ref: str, *, is_baseline: bool = False) -> Iterator[Checkout]:
    """In a temporary folder. A baseline's backends are named NAME@REF."""
    commit = commit_of(work_tree, ref)
    label = ref if re.fullmatch(r"[\w./~^@{}+-]+", ref) else commit[:10]
    with tempfile.TemporaryDirectory(prefix="tritonbench-attn-") as scratch:
        folder = Path(scratch, "tree", work_tree.name).resolve()
        _export(work_tree, commit, folder, Path(scratch, "index"))
        yield Checkout(work_tree, folder, label, commit, f"@{label}" * is_baseline)


def _export(work_tree: Path, commit: str, folder: Path, index: Path) -> None:
    """Not `git archive`, which leaves out what .gitattributes marks export-ignore."""
    folder.mkdir(parents=True, exist_ok=True)
    index.unlink(missing_ok=True)
    git(work_tree, "-c", "core.sparseCheckout=false", "read-tree", commit, index=index)
    git(work_tree, "checkout-index", "--all", f"--prefix={folder}/", index=index)
    for entry in filter(None, git(work_tree, "ls-tree", "-rz", commit).split("\0")):
        (mode, _, content), name = entry.partition("\t")[0].split(), entry.partition("\t")[2]
        if mode == _SUBMODULE and (work_tree / name / ".git").exists():
            _export(work_tree / name, commit_of(work_tree / name, content), folder / name, index)
        # Build tools write this file, and a package does not import without it.
        version = Path(name).with_name("_version.py")
        is_built = Path(name).name == "__init__.py" and (work_tree / version).exists()
        if is_built and not (folder / version).exists():
            shutil.copy(work_tree / version, folder / version)


def title_of(work_tree: Path, commit: str) -> str:
    return git(work_tree, "log", "-1", "--no-show-signature", "--format=%h %s", commit)
