"""Runs git, without a repository's hooks and without taking its locks."""

import os
import subprocess
from collections.abc import Sequence
from pathlib import Path

from tritonbench_attn.errors import UsageError

_SETTINGS = ("core.hooksPath=/dev/null", "core.splitIndex=false", "core.fsmonitor=false")
_OF_A_HOOK = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")  # would point git at another folder


def git(folder: Path, *arguments: str, index: Path | None = None, check: bool = True) -> str:
    environment = {name: value for name, value in os.environ.items() if name not in _OF_A_HOOK}
    if index:
        environment["GIT_INDEX_FILE"] = str(index)
    settings = [word for setting in _SETTINGS for word in ("-c", setting)]
    try:
        done = subprocess.run(
            ["git", "--no-optional-locks", "-C", str(folder), *settings, *arguments],
            capture_output=True,
            env=environment,
        )
    except OSError as error:
        raise UsageError(f"cannot run git: {error.strerror}") from error
    if check and done.returncode:
        raise UsageError(f"git {arguments[0]}, in {folder}: {os.fsdecode(done.stderr).strip()}")
    return os.fsdecode(done.stdout).rstrip("\n")


def subjects_of(folder: Path, commits: Sequence[str]) -> dict[str, str]:
    """Returns the subject of each of these commits that the folder's repository has."""
    if not commits:
        return {}
    flags = ("--no-walk", "--ignore-missing", "--no-show-signature", "--format=%H %s")
    lines = git(folder, "log", *flags, *commits, "--", check=False).split("\n")
    return {commit: subject for commit, _, subject in (line.partition(" ") for line in lines)}
