"""Remembers what Triton's front end has accepted, in Triton's cache, for all workers and runs."""

import contextlib
import functools
import hashlib
import json
import os
from pathlib import Path
from typing import NamedTuple

import triton
from triton._C import libtriton
from triton.runtime.cache import get_cache_manager

_FILE = "front_end_passes.json"
_UNRELATED_VARIABLES = ("TRITON_INTERPRET", "TRITON_CACHE_DIR")


class Pass(NamedTuple):
    branches: frozenset[str]  # that the accepted launch is known to take
    caveat: str | None  # if only a GPU of another kind accepted it


_known: dict[str, list[Pass]] = {}


def find(key: str, branches: frozenset[str]) -> Pass | None:
    """Returns a pass under `key` that took all of these branches."""

    def covering() -> Pass | None:
        return next((each for each in _known.get(key, ()) if branches <= each.branches), None)

    if covering() is None:
        _read(key)
    return covering()


def add(key: str, new: Pass) -> None:
    _read(key)
    _known[key].append(new)
    text = json.dumps([(sorted(each.branches), each.caveat) for each in _known[key]])
    # Another worker may write at the same time. To lose its pass costs only a compile.
    with contextlib.suppress(OSError, RuntimeError):
        get_cache_manager(_stored_key(key)).put(text, _FILE, binary=False)


def _read(key: str) -> None:
    known = _known.setdefault(key, [])
    with contextlib.suppress(OSError, RuntimeError, ValueError, TypeError):
        if path := get_cache_manager(_stored_key(key)).get_file(_FILE):
            rows = json.loads(Path(path).read_text())
            stored = [Pass(frozenset(branches), caveat) for branches, caveat in rows]
            known += [each for each in stored if each not in known]


def _stored_key(key: str) -> str:
    return hashlib.sha256(f"{_toolchain()} {key}".encode()).hexdigest()


@functools.cache
def _toolchain() -> str:
    """Identifies Triton, its switches and this emulator, without reading Triton's large library."""
    folders = Path(triton.__file__).parent, Path(__file__).parent.parent
    files = [
        Path(libtriton.__file__),
        *folders[0].glob("compiler/*.py"),
        *folders[0].glob("language/**/*.py"),
        *folders[0].glob("backends/*/compiler.py"),
        *folders[1].rglob("*.py"),
    ]
    stamps = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in sorted(files)]
    switches = sorted(
        (name, value)
        for name, value in os.environ.items()
        if name.startswith("TRITON_") and name not in _UNRELATED_VARIABLES
    )
    return hashlib.sha256(repr((triton.__version__, stamps, switches)).encode()).hexdigest()
