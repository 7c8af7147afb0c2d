"""Reads one results file."""

import codecs
import dataclasses
import io
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tritonbench_attn.errors import UsageError, warn
from tritonbench_attn.families.softmax.case import Case
from tritonbench_attn.results.records import Code, Coverage, merged_code
from tritonbench_attn.results.row import Row
from tritonbench_attn.results.validate import check_coverage, check_header, check_row, checked_code
from tritonbench_attn.results.writer import SCHEMA

_PLAIN_FIELDS = frozenset(field.name for field in dataclasses.fields(Row)) - {"case"}
_HEADER_START = '{"kind": "run", ...}'


@dataclass
class Run:
    """One header and the lines under it."""

    path: Path
    header: dict[str, Any]
    rows: list[Row] = field(default_factory=list)
    code: Code = field(default_factory=dict)
    coverage: list[Coverage] = field(default_factory=list)
    is_finished: bool = True  # as is taken of a file that does not record its end
    resumed_plan: dict[str, Any] | None = None  # of a resume that added to a finished run

    @property
    def plan(self) -> dict[str, Any]:
        """The `sweep` and `planned_rows` that it has to finish."""
        return self.resumed_plan or self.header

    @property
    def environment(self) -> dict[str, Any]:
        return self.header.get("environment") or {}


def read_file(path: Path) -> Run:
    """The one run in `path`, which may have no rows yet."""
    first, *others = read_runs(path)
    if others:
        raise UsageError(f"{path} holds {len(others) + 1} runs joined together, not one")
    return first


def read_runs(path: Path) -> list[Run]:
    """Every run in `path`: files joined with `cat` hold several."""
    runs: list[Run] = []
    cases: dict[str, tuple[dict[str, Any], Case]] = {}
    unknown_kinds: dict[str, int] = {}
    for number, record in _records(path):
        try:
            kind = record.get("kind") if isinstance(record, dict) else None
            if kind == "run":
                runs.append(Run(path, _header(record), is_finished=not record.get("has_end_line")))
            elif not runs:
                raise ValueError(f"not a results file, which starts with {_HEADER_START}")
            elif kind == "row":
                runs[-1].rows.append(_row(record, cases))
            elif kind == "code":
                runs[-1].code = merged_code([runs[-1].code, checked_code(record)])
            elif kind == "coverage":
                check_coverage(record)
                runs[-1].coverage.append(record)
            elif kind == "resume":
                check_header(record)
                if runs[-1].is_finished:
                    runs[-1].resumed_plan, runs[-1].is_finished = record, False
            elif kind == "end":
                runs[-1].is_finished = True
            elif isinstance(kind, str):  # perhaps from a later release
                unknown_kinds.setdefault(kind, number)
            else:
                raise ValueError('damaged line: it has no "kind"')
        except ValueError as error:
            raise UsageError(f"{path}, line {number}: {error}") from error
    for kind, number in unknown_kinds.items():
        warn(f"{path}, line {number}: left out every line of the unknown kind {kind!r:.40}")
    if not runs:
        raise UsageError(f"{path}, line 1: the file is empty")
    return runs


def _records(path: Path) -> Iterator[tuple[int, Any]]:
    lines = _lines(path)
    filled = [number for number, line in enumerate(lines, 1) if line.strip()]
    for number in filled:
        try:
            yield number, json.loads(lines[number - 1].strip("\ufeff\n"))
        except (ValueError, RecursionError) as error:
            place = f"{path}, line {number}"
            if number == filled[0]:
                raise UsageError(
                    f"{place}: not a results file, which has one JSON object on each line and "
                    f"starts with {_HEADER_START}"
                ) from error
            if number != filled[-1]:
                raise UsageError(f"{place}: damaged line: {_describe(error)}") from error
            warn(f"{place}: the last line is cut short or damaged, and was left out")


def _describe(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"{error.msg.removesuffix(' at')} at column {error.colno}"
    return "it cannot be parsed"


def _lines(path: Path) -> list[str]:
    try:
        content = path.read_bytes()
        # An incremental decoder leaves out a last character that was cut in two.
        text = codecs.getincrementaldecoder(json.detect_encoding(content))().decode(content)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {number}: it is not {error.encoding.upper()}") from error
    return io.StringIO(text, newline=None).readlines()


def _header(record: dict[str, Any]) -> dict[str, Any]:
    schema = record.get("schema")
    if type(schema) is not int or schema < 1:
        raise ValueError(f'not a results file: its "schema" is {schema!r:.40}')
    if schema > SCHEMA:
        raise ValueError(
            f"schema {schema} is newer than this release reads ({SCHEMA}): upgrade tritonbench-attn"
        )
    check_header(record)
    return record


def _row(record: dict[str, Any], cases: dict[str, tuple[dict[str, Any], Case]]) -> Row:
    check_row(record)
    stored = record["case"]
    known = cases.get(record["case_id"])
    if known is None or known[0] != stored:  # a case's rows share one Case, which is slow to build
        known = cases[record["case_id"]] = (stored, _case(stored))
    fields = {k: v for k, v in record.items() if v is not None and k in _PLAIN_FIELDS}
    for name in ("latency_ci_ms", "speedup_ci"):
        if None in fields.get(name, ()):  # an end that was infinite
            del fields[name]
    return Row(case=known[1], **fields)


def _case(stored: dict[str, Any]) -> Case:
    try:
        return Case.from_dict(stored)
    except (TypeError, KeyError, ValueError, OverflowError) as error:
        raise ValueError(f'"case" is not a valid case: {error}') from error
