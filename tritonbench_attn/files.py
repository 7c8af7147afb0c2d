"""Writes an output whole or not at all."""

import contextlib
import os
import secrets
import shutil
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

from tritonbench_attn.errors import UsageError

RUNS_FOLDER = Path("results/runs")  # where output goes if nobody says otherwise


def make_folder(folder: Path) -> None:
    """Makes a folder and its parents. If that makes RUNS_FOLDER, git is told to ignore it."""
    is_new = not RUNS_FOLDER.exists()
    with contextlib.suppress(FileExistsError):  # then opening a file in it names the real cause
        folder.mkdir(parents=True, exist_ok=True)
    if is_new and RUNS_FOLDER.is_dir():
        (RUNS_FOLDER / ".gitignore").write_text("# Made by tritonbench-attn.\n*\n")


def write_atomically(path: Path, content: str | bytes) -> None:
    """Writes a file so that readers see the old content or the new. Makes missing folders."""
    data = _as_bytes(content)
    try:
        if path.exists() and not path.is_file():  # /dev/stdout or a pipe must not be replaced
            path.write_bytes(data)
        else:
            _replace(Path(os.path.realpath(path)), data)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error


def _as_bytes(content: str | bytes) -> bytes:
    return content.encode(errors="backslashreplace") if isinstance(content, str) else content


def _replace(target: Path, data: bytes) -> None:
    make_folder(target.parent)
    partial = target.with_name(f".{secrets.token_hex(6)}.partial")
    try:
        with partial.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, partial)
        partial.replace(target)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def refuse_to_replace(output: Path | None, inputs: Iterable[Path]) -> None:
    """Raises UsageError if `output` is a results file, so that a slip in -o loses nothing."""
    if output is None or not os.path.isfile(output):
        return
    if output.suffix.lower() == ".jsonl" or any(output.samefile(path) for path in inputs):
        raise UsageError(f"{output} is a results file, and will not be overwritten")


def deliver(content: str | bytes, output: Path | None) -> None:
    """Writes to `output`, or to stdout if there is none."""
    if output is not None and str(output) != "-":
        write_atomically(output, content)
    else:
        sys.stdout.flush()
        sys.stdout.buffer.write(_as_bytes(content))


def require_writable(folder: Path) -> None:
    """Raises UsageError now, rather than after a night's sweep."""
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise UsageError(f"cannot write to {folder}: {error.strerror}") from error
