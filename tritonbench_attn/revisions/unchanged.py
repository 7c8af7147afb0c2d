"""Decides whether a kernel loads the same code and data today as at a revision.

If today's kernel touches nothing that differs, its old self would do exactly the same. Whatever
leaves a doubt counts as a change, since timing it costs only time.
"""

import filecmp
import os
from collections.abc import Collection
from pathlib import Path

from tritonbench_attn.git_command import git
from tritonbench_attn.process.protocol import Access, Touch
from tritonbench_attn.revisions.git import Checkout

# Kinds of file that a kernel reads through Python, if at all, where it can be watched. Compiled
# code might read any other kind unseen.
_WATCHABLE_SUFFIXES = (
    *("", ".py", ".pyi", ".ipynb", ".md", ".rst", ".txt", ".html", ".cff", ".lock"),
    *(".json", ".yaml", ".yml", ".toml", ".cfg", ".ini", ".png", ".jpg", ".gif", ".svg", ".pdf"),
)
_PLAIN_FILE_MODES = {"100644", "100755", "000000"}  # the last is of a file that one side lacks


def is_unchanged(touches: Collection[Touch], revision: Checkout) -> bool:
    """`touches` are all that today's kernel has asked of the file system."""
    if any(touch.access is Access.UNSEEN for touch in touches):
        return False
    reads_the_repository = False
    for access, path in touches:
        then = None if any(map(_is_generated, Path(path).parts)) else revision.moved(path)
        if then is None:
            continue
        if not _is_same(access, Path(path), then):
            return False
        reads_the_repository |= access is Access.READ
    return reads_the_repository and _can_see_every_change(revision)


def _is_same(access: Access, now: Path, then: Path) -> bool:
    if now.is_file() and then.is_file():
        return filecmp.cmp(now, then, shallow=False)
    if now.is_dir() and then.is_dir():
        return access is not Access.LISTED or _names_in(now) == _names_in(then)
    return not (now.exists() or then.exists())


def _names_in(folder: Path) -> set[str]:
    return {name for name in os.listdir(folder) if not _is_generated(name)}


def _is_generated(name: str) -> bool:
    """Whether Python or pip made this folder, from the files beside it."""
    return name == "__pycache__" or name.endswith(".egg-info")


def _can_see_every_change(revision: Checkout) -> bool:
    """Whether any use of a file that differs would be among the touches."""
    listing = git(
        revision.work_tree,
        *("diff", "--raw", "-z", "--no-renames", "--ignore-submodules=none", revision.commit, "--"),
    )
    fields = listing.split("\0")[:-1]
    for description, name in zip(fields[::2], fields[1::2], strict=True):
        old_mode, new_mode, *_, status = description.removeprefix(":").split()
        suffix = Path(name).suffix.lower()
        is_plain_file = {old_mode, new_mode} <= _PLAIN_FILE_MODES  # not a link or a submodule
        is_removed_module = status == "D" and suffix == ".py"  # a failed import opens nothing
        if is_removed_module or not is_plain_file or suffix not in _WATCHABLE_SUFFIXES:
            return False
    return True
