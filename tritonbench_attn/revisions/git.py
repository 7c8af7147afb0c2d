"""Reads the user's repository, and never writes to it."""

import contextlib
import importlib.util
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tritonbench_attn.errors import UsageError
from tritonbench_attn.git_command import git
from tritonbench_attn.user_code.links import as_typed, follow
from tritonbench_attn.user_code.loading import is_file, is_installed

if TYPE_CHECKING:
    from tritonbench_attn.revisions.old_code import Guard

_SUBMODULE, _LINK = "160000", "120000"
_LINK_TREE = "__editable__."  # starts the name of a folder of links that setuptools installs


@dataclass(frozen=True)
class Checkout:
    """Where a worker takes the code of a repository from."""

    work_tree: Path
    folder: Path  # stands in for the work tree, or is that itself
    label: str = "the working tree"
    commit: str = ""
    suffix: str = ""  # of its backends' names

    def resolve(self, path: str | Path) -> Path:
        """Returns where a path leads at this revision, by the links that the revision has."""
        return follow(path, self._stand_in).end

    def moved(self, path: str | Path) -> Path | None:
        """Returns where a path leads at this revision, or None if it leads there today too."""
        then = self.resolve(path)
        return None if then == follow(path).end else then

    def guard(self) -> "Guard":
        """Makes this process import the repository's code from here. Only a worker calls it."""
        from tritonbench_attn.revisions.old_code import Guard

        return Guard(self)

    def _stand_in(self, place: Path) -> Path:
        """Maps a path in the work tree to the checkout's. Any other path maps to itself."""
        # Temporary files, and so the checkout, may lie inside the work tree.
        if not place.is_relative_to(self.work_tree) or place.is_relative_to(self.folder):
            return place
        inside = place.relative_to(self.work_tree)
        if is_installed(place) or any(part.startswith(_LINK_TREE) for part in inside.parts):
            return place
        entry = self.folder / inside
        leads_out = not Path(os.path.realpath(place)).is_relative_to(self.work_tree)
        is_library = leads_out and os.path.islink(place) and not os.path.lexists(entry)
        return place if is_library else entry


def work_tree_of(locations: Sequence[str]) -> Path:
    """Finds the repository that holds these files and modules, or else the current folder."""
    files = filter(None, map(_file_of, locations))
    trees = set(filter(None, map(_work_tree_at, files)))
    if len(trees) > 1:
        names = " and ".join(sorted(map(str, trees)))
        raise UsageError(f"a revision belongs to one repository, and the kernels are in {names}")
    tree = trees.pop() if trees else _work_tree_at(as_typed("."))
    if tree:
        return tree
    return Path(git(Path.cwd(), "rev-parse", "--show-toplevel"))  # git says why there is none


def _work_tree_at(path: Path) -> Path | None:
    """Finds a path's repository. One that tracks a link on the way to it comes first."""
    links, end = follow(path)
    tracking = (link.parent for link in links if _is_tracked(link))
    folder = next(tracking, end if end.is_dir() else end.parent)
    top = git(folder, "rev-parse", "--show-toplevel", check=False)
    return Path(top).resolve() if top else None


def _is_tracked(path: Path) -> bool:
    return bool(git(path.parent, "--literal-pathspecs", "ls-files", "--", path.name, check=False))


def _file_of(location: str) -> Path | None:
    path = Path(location).expanduser()
    if not is_file(location):
        spec = None
        with contextlib.suppress(ImportError, ValueError):
            spec = importlib.util.find_spec(location.partition(".")[0])  # which imports nothing
        if not (spec and spec.has_location and spec.origin):
            return None
        path = Path(spec.origin)
    return None if is_installed(follow(path).end) else path


def commit_of(work_tree: Path, ref: str) -> str:
    resolve = ("rev-parse", "--verify", "--quiet", "--end-of-options")
    found = git(work_tree, *resolve, ref, check=False)
    if found and (commit := git(work_tree, *resolve, f"{found}^{{commit}}", check=False)):
        return commit
    is_shallow = git(work_tree, "rev-parse", "--is-shallow-repository") == "true"
    hint = "; the clone is shallow, so fetch it first" if is_shallow else ""
    raise UsageError(f"{ref!r} is no commit of the repository at {work_tree}{hint}")


@contextlib.contextmanager
def checked_out(work_tree: Path, ref: str, *, is_baseline: bool = False) -> Iterator[Checkout]:
    """Checks a revision out in a temporary folder. A baseline's backends are named NAME@REF."""
    commit = commit_of(work_tree, ref)
    label = ref if re.fullmatch(r"[\w./~^@{}+-]+", ref) else commit[:10]
    with tempfile.TemporaryDirectory(prefix="tritonbench-attn-") as scratch:
        folder = Path(scratch, "tree", work_tree.name).resolve()
        links = _export(work_tree, commit, folder, Path(scratch, "index"))
        checkout = Checkout(work_tree, folder, label, commit, f"@{label}" if is_baseline else "")
        _redirect(links, checkout)
        yield checkout


def _redirect(links: list[Path], checkout: Checkout) -> None:
    """Points the checkout's links where they led at its revision.

    As git wrote them, an absolute one leads back to today's files, and one that climbs out of the
    repository leads nowhere.
    """
    targets = {
        link: checkout.resolve(checkout.work_tree / link.relative_to(checkout.folder))
        for link in links
    }
    for link, target in targets.items():
        link.unlink()
        link.symlink_to(target)


def _export(work_tree: Path, commit: str, folder: Path, index: Path) -> list[Path]:
    """Writes a commit's files, and returns the links among them.

    `git archive` would leave out what .gitattributes marks export-ignore.
    """
    links = []
    folder.mkdir(parents=True, exist_ok=True)
    index.unlink(missing_ok=True)
    git(work_tree, "-c", "core.sparseCheckout=false", "read-tree", commit, index=index)
    git(work_tree, "checkout-index", "--all", f"--prefix={folder}/", index=index)
    for entry in filter(None, git(work_tree, "ls-tree", "-rz", commit).split("\0")):
        fields, _, name = entry.partition("\t")
        mode, _, content = fields.split()
        if mode == _LINK and (folder / name).is_symlink():  # core.symlinks can turn them off
            links.append(folder / name)
        if mode == _SUBMODULE and (work_tree / name / ".git").exists():
            submodule = work_tree / name
            links += _export(submodule, commit_of(submodule, content), folder / name, index)
        # Build tools write this file, and a package does not import without it.
        version = Path(name).with_name("_version.py")
        is_built = Path(name).name == "__init__.py" and (work_tree / version).exists()
        if is_built and not (folder / version).exists():
            shutil.copy(work_tree / version, folder / version)
    return links


def title_of(work_tree: Path, commit: str) -> str:
    return git(work_tree, "log", "-1", "--no-show-signature", "--format=%h %s", commit)
