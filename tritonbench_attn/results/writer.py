"""Appends to a results file, which belongs to one run at a time."""

import contextlib
import fcntl
import io
import json
import math
import os
import secrets
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from tritonbench_attn.errors import RunError, UsageError
from tritonbench_attn.files import RUNS_FOLDER, make_folder
from tritonbench_attn.results.outcome import Complaint
from tritonbench_attn.results.records import (
    Code,
    Coverage,
    EndLine,
    Header,
    code_changes,
    merged_code,
)
from tritonbench_attn.results.row import Row

SCHEMA = 1


def default_path(command: str) -> Path:
    stamp = time.strftime("%Y%m%d-%H%M%S")
    return RUNS_FOLDER / f"{command}-{stamp}-{secrets.token_hex(2)}.jsonl"


def require_new(path: Path) -> None:
    if os.path.lexists(path):
        raise _taken(path)


def _taken(path: Path) -> UsageError:
    return UsageError(
        f"{path} already exists: choose another name, or continue it with `run --resume`"
    )


class ResultsWriter:
    """Claims `path` at once. A new file that never got a record is removed on leaving."""

    def __init__(self, path: Path, *, resume: bool = False) -> None:
        self.path = path
        self.is_unused = not resume
        self._code: Code = {}
        try:
            if not resume:
                make_folder(path.parent)
            self._file = path.open("r+b" if resume else "xb", buffering=0)
        except FileExistsError:
            raise _taken(path) from None
        except OSError as error:
            raise UsageError(f"cannot write results to {path}: {error.strerror}") from error
        try:
            _lock(self._file)
        except BlockingIOError:
            self._file.close()
            raise UsageError(f"another run is writing to {path}") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()
        if self.is_unused:
            self.path.unlink(missing_ok=True)

    def start_run(self, header: Header) -> None:
        first = {"kind": "run", "schema": SCHEMA, "started": _now(), "has_end_line": True}
        self._append({**first, **header})

    def continue_run(self, header: Header, code: Code) -> None:
        """Moves to the end of a resumed file, dropping a last line that was torn."""
        self._code = code
        content = self._file.readall()
        if last_line := content.rpartition(b"\n")[2]:
            try:
                json.loads(last_line)
            except ValueError:
                self._cut_to(len(content) - len(last_line))
            else:
                self._write(b"\n")
        plan = {name: header.get(name) for name in ("sweep", "planned_rows")}
        self._append({"kind": "resume", "started": _now(), **plan})

    def add(self, row: Row) -> None:
        self._append(row.to_dict())

    def add_code(self, code: Code) -> None:
        """Records what is new in `code`. One file never holds rows of two versions of it."""
        if changes := code_changes(self._code, code):
            raise RunError(
                f"the code is no longer what {self.path} measured: {'; '.join(changes)}. "
                "Start a new results file"
            )
        new = {
            owner: added
            for owner, parts in code.items()
            if (added := dict(sorted(parts.items() - self._code.get(owner, {}).items())))
        }
        if new:
            self._append({"kind": "code", "code": new})
            self._code = merged_code([self._code, new])

    def add_coverage(self, coverage: Coverage) -> None:
        self._append({"kind": "coverage", **coverage})

    def replace_rows(self, replacements: Sequence[tuple[Row, Row]]) -> None:
        """Replaces rows that were added earlier. A kill at any moment leaves a whole file."""
        if not replacements:
            return
        new_lines = {_line(old.to_dict()): _line(new.to_dict()) for old, new in replacements}
        partial = self.path.with_name(f".{secrets.token_hex(6)}.partial")
        try:
            with self.path.open("rb") as lines:
                partial.write_bytes(b"".join(new_lines.get(line, line) for line in lines))
            file = partial.open("ab", buffering=0)
            _lock(file)
            partial.replace(self.path)
        except OSError as error:
            partial.unlink(missing_ok=True)
            raise RunError(f"cannot write to {self.path}: {error.strerror}") from error
        self._file.close()
        self._file = file

    def end_run(self, complaints: Sequence[Complaint] = (), more: EndLine | None = None) -> None:
        """Marks the file as whole. If it has such a line already, the new one counts."""
        end: EndLine = {"finished": _now(), **(more or {})}
        stored = [
            {"exit_code": int(each.code), "text": each.text, "advice": each.advice}
            for each in complaints
        ]
        self._file.seek(0, os.SEEK_END)
        self._append({"kind": "end", **end, "complaints": stored})

    def _append(self, record: Mapping[str, Any]) -> None:
        self._write(_line(record))
        self.is_unused = False

    def _write(self, data: bytes) -> None:
        start = self._file.tell()
        try:
            while data:
                data = data[os.write(self._file.fileno(), data) :]
        except OSError as error:
            with contextlib.suppress(OSError):
                self._cut_to(start)
            raise RunError(
                f"cannot write to {self.path}: {error.strerror}. The rows before this one are "
                "saved; make room, then continue with --resume"
            ) from error

    def _cut_to(self, size: int) -> None:
        self._file.truncate(size)
        self._file.seek(size)


def _lock(file: io.FileIO) -> None:
    """Raises BlockingIOError if another process has the file."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise
    except OSError:
        pass  # some network file systems have no locks; exclusive creation still holds


def _line(record: Mapping[str, Any]) -> bytes:
    return json.dumps(without_nan(record), default=str).encode() + b"\n"


def _now() -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())


def without_nan(value: Any) -> Any:
    """Replaces NaN and infinity with None, as strict JSON parsers refuse them."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {key: without_nan(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_nan(item) for item in value]
    return value
