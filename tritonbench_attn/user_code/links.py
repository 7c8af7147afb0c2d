"""Follows a path one symbolic link at a time, as a revision may have had other links."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

_MOST_LINKS = 40  # Linux takes more than these for a loop


class Route(NamedTuple):
    links: list[Path]  # in the order in which they were followed
    end: Path


def as_typed(path: str | Path) -> Path:
    """Makes a path absolute, and keeps its links, even those that led to the current folder."""
    path = Path(path).expanduser()
    if path.is_absolute():
        return path
    # Only the shell knows how the user came here. Its variable is stale after a `chdir`.
    shell_folder = Path(os.environ.get("PWD", ""))
    with contextlib.suppress(OSError):
        if shell_folder.is_absolute() and shell_folder.samefile("."):
            return shell_folder / path
    return path.absolute()


def through_current_folder(path: str) -> str:
    """Puts back the links to the current folder, which Python drops as it makes a path absolute."""
    if not Path(path).is_relative_to(Path.cwd()):
        return path
    return str(as_typed(Path(path).relative_to(Path.cwd())))


def follow(path: str | Path, read_at: Callable[[Path], Path] = Path) -> Route:
    """Resolves a path. `read_at` says where on the disk to look for each step of it."""
    place = Path("/")
    steps = list(as_typed(path).parts)
    links: list[Path] = []
    while steps:
        step = steps.pop(0)
        place = place.parent if step == ".." else place / step
        entry = read_at(place)
        if os.path.islink(entry) and len(links) < _MOST_LINKS:
            links.append(place)
            place, steps = place.parent, [*entry.readlink().parts, *steps]
    return Route(links, read_at(place))
