"""Notes what the user's code asks of the file system, in a worker of --against."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

from tritonbench_attn.process.protocol import Access, Touch
from tritonbench_attn.user_code.frames import is_users, package_of

_LISTINGS = ("os.listdir", "os.scandir")
_NEW_PROCESSES = ("subprocess.Popen", "os.system", "os.posix_spawn", "os.spawn", "os.fork")
_LOOKUPS = ("stat", "lstat", "access")  # of the module `os`; Python audits none of them
_BUILDS_EXTENSIONS = "torch.utils.cpp_extension"


class Footprint:
    def __init__(self) -> None:
        self._touches: set[Touch] = set()
        self._is_watching = False
        sys.addaudithook(self._note_event)
        for name in _LOOKUPS:
            self._watch_lookup(name)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        was_watching = self._is_watching
        self._is_watching = True
        try:
            yield
        finally:
            self._is_watching = was_watching

    def take(self) -> set[Touch]:
        """Returns what has been touched since the last call."""
        touches, self._touches = self._touches, set()
        return touches

    def _note_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if not self._is_watching:
            return
        if event == "open":
            path, _, flags = arguments
            if flags & os.O_ACCMODE == os.O_RDONLY:
                self._note(Access.READ, path)
            elif flags & os.O_ACCMODE == os.O_RDWR:
                self._note(Access.UPDATED, path)
        elif event == "sqlite3.connect":
            self._note(Access.UPDATED, arguments[0])
        elif event in _LISTINGS and not _is_import_system(sys._getframe(1)):
            self._note(Access.LISTED, arguments[0] or os.curdir)
        elif event in _NEW_PROCESSES and _is_for_the_user(sys._getframe(1)):
            self._touches.add(Touch(Access.UNSEEN, ""))

    def _watch_lookup(self, name: str) -> None:
        lookup: Callable[..., Any] = getattr(os, name)

        @functools.wraps(lookup)
        def noted(path: Any, *arguments: Any, **keywords: Any) -> Any:
            if self._is_watching:
                self._note(Access.LOOKED_UP, path)
            return lookup(path, *arguments, **keywords)

        # shutil asks these sets what each function of `os` can do.
        for able in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
            if lookup in able:
                able.add(noted)
        setattr(os, name, noted)

    def _note(self, access: Access, path: Any) -> None:
        if isinstance(path, str | bytes | os.PathLike):  # else it is an open descriptor
            self._touches.add(Touch(access, str(Path(os.fsdecode(path)).absolute())))


def _is_import_system(frame: FrameType) -> bool:
    """Whether Python is looking for a module or a package. What it then loads is noted."""
    return package_of(frame) in ("importlib", "_frozen_importlib_external")


def _is_for_the_user(frame: FrameType) -> bool:
    """Whether the user's code starts this process. torch and Triton compile only their own text."""
    while frame.f_back and package_of(frame) in sys.stdlib_module_names:
        frame = frame.f_back
    return is_users(frame) or frame.f_globals.get("__name__") == _BUILDS_EXTENSIONS
