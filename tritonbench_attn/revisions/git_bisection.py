"""Has git choose the commits of a bisection, in a scratch clone, so the user's is never touched."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tritonbench_attn.git_command import git


class GitBisection:
    def __init__(self, clone: Path, good: str, bad: str) -> None:
        self._clone, self._bad, self._goods = clone, bad, [good]
        self._skipped: set[str] = set()
        git(clone, "bisect", "start", "--no-checkout", bad, good, check=False)

    @property
    def suspects(self) -> list[str]:
        """The commits that may be the first bad one, newest first."""
        return git(self._clone, "rev-list", self._bad, "--not", *self._goods).split()

    def next_commit(self) -> str | None:
        if set(self.suspects) <= {self._bad, *self._skipped}:
            return None
        return git(self._clone, "rev-parse", "BISECT_HEAD")

    def mark(self, commit: str, mark: str) -> None:
        """Marks a commit as good, bad or skip."""
        if mark == "good":
            self._goods.append(commit)
        elif mark == "bad":
            self._bad = commit
        else:
            self._skipped.add(commit)
        # It exits with an error when only skipped commits are left, which `next_commit` sees.
        git(self._clone, "bisect", mark, commit, check=self.next_commit() is not None)


@contextlib.contextmanager
def bisecting(work_tree: Path, good: str, bad: str) -> Iterator[GitBisection]:
    """Starts a bisection in a bare repository that borrows the user's objects.

    `git clone` would copy a shallow repository, and lose what no branch holds.
    """
    objects, shallow = (
        work_tree / git(work_tree, "rev-parse", "--git-path", name)
        for name in ("objects", "shallow")
    )
    hashing = git(work_tree, "rev-parse", "--show-object-format")
    with tempfile.TemporaryDirectory(prefix="tritonbench-attn-") as scratch:
        clone = Path(scratch)
        git(clone, "init", "--bare", "--template=", f"--object-format={hashing}")
        (clone / "objects/info/alternates").write_bytes(bytes(objects) + b"\n")
        if shallow.exists():
            shutil.copy(shallow, clone)
        git(clone, "update-ref", "HEAD", bad)
        yield GitBisection(clone, good, bad)
