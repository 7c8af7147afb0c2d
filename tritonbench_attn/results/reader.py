"""Reads one results file."""

import codecs
import io
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from tritonbench_attn.errors import UsageError, warn
from tritonbench_attn.family import read_case
from tritonbench_attn.problem import BaseCase
from tritonbench_attn.results import upgrade
from tritonbench_attn.results.records import (
    Code,
    CodeLine,
    Coverage,
    EndLine,
    Environment,
    Header,
    merged_code,
)
from tritonbench_attn.results.row import Row
from tritonbench_attn.results.writer import SCHEMA

_HEADER_START = '{"kind": "run", ...}'

_MOST_SHARDS = 100_000


@dataclass
class Run:
    """One header and the lines under it."""

    path: Path
    header: Header
    rows: list[Row] = field(default_factory=list)
    code: Code = field(default_factory=dict)
    coverage: list[Coverage] = field(default_factory=list)
    is_finished: bool = True  # as is taken of a file that does not record its end
    end: EndLine = field(default_factory=EndLine)
    resumed_plan: Header | None = None  # of a resume that added to a finished run

    @property
    def plan(self) -> Header:
        """The `sweep` and `planned_rows` that it has to finish."""
        return self.resumed_plan or self.header

    @property
    def environment(self) -> Environment:
        return self.header.get("environment") or {}

    @property
    def is_gate(self) -> bool:
        """Whether `check` wrote it."""
        return bool(self.rows) and all(row.probe for row in self.rows)

    @property
    def old_selves(self) -> set[str]:
        """The backends that ran as they were at the revision of --against."""
        return set(self.header["against"]["olds"].values()) if "against" in self.header else set()

    @property
    def seed(self) -> str:
        """The seed of its inputs, as text."""
        return str(self.header.get("method", {}).get("seed", 0))


def read_file(path: Path) -> Run:
    """Reads the one run in `path`, which may have no rows yet."""
    first, *others = read_runs(path)
    if others:
        raise UsageError(f"{path} holds {len(others) + 1} runs joined together, not one")
    return first


def read_runs(path: Path) -> list[Run]:
    """Reads every run in `path`. Files that were joined with `cat` hold several."""
    decoder = _Decoder(path)
    for number, record in _records(path):
        try:
            decoder.add(number, record)
        except ValueError as error:  # msgspec's errors name the field
            raise UsageError(f"{path}, line {number}: {error}") from error
    for kind, number in decoder.unknown_kinds.items():
        warn(f"{path}, line {number}: left out every line of the unknown kind {kind!r:.40}")
    if not decoder.runs:
        raise UsageError(f"{path}, line 1: the file is empty")
    for run in decoder.runs:
        run.header, run.code = upgrade.of_run(run.header, run.code, run.rows)
    return decoder.runs


class _Decoder:
    """Builds a file's runs from its lines, and checks the type of every value on the way."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.runs: list[Run] = []
        self.unknown_kinds: dict[str, int] = {}  # the first line of each
        self._cases: dict[str, BaseCase] = {}

    def add(self, number: int, record: object) -> None:
        """Raises ValueError if the line is not what its kind requires."""
        fields = _without_nulls(record) if isinstance(record, dict) else {}
        kind = fields.get("kind")
        if kind == "run":
            header = _header(fields)
            self.runs.append(Run(self._path, header, is_finished=not header.get("has_end_line")))
            return
        if not self.runs:
            raise ValueError(f"not a results file, which starts with {_HEADER_START}")
        run = self.runs[-1]
        match kind:
            case "row":
                run.rows.append(self._row(fields))
            case "code":
                run.code = merged_code([run.code, msgspec.convert(fields, CodeLine)["code"]])
            case "coverage":
                run.coverage.append(msgspec.convert(fields, Coverage))
            case "resume":
                plan = msgspec.convert(fields, Header)
                if run.is_finished:
                    run.resumed_plan = plan
                run.is_finished, run.end = False, {}
            case "end":
                run.is_finished, run.end = True, msgspec.convert(fields, EndLine)
            case str():  # perhaps from a later release
                self.unknown_kinds.setdefault(kind, number)
            case _:
                raise ValueError('damaged line: it has no "kind"')

    def _row(self, fields: dict[str, Any]) -> Row:
        for name in ("latency_ci_ms", "speedup_ci"):
            if isinstance(fields.get(name), list) and None in fields[name]:  # an end was infinite
                del fields[name]
        row = msgspec.convert(fields, Row, dec_hook=self._case)
        if "status" not in fields:
            raise ValueError("Object missing required field `status`")
        if row.smallest:
            self._case(BaseCase, row.smallest["case"])
        return upgrade.of_row(row) if upgrade.is_older(fields) else row

    def _case(self, _: type, stored: object) -> BaseCase:
        """Decodes the one type that msgspec does not know. A case's rows share one object."""
        if not isinstance(stored, dict):
            raise ValueError("Expected `object`")
        key = repr(stored)
        if key not in self._cases:
            try:
                self._cases[key] = read_case(stored)
            except UsageError as error:
                raise ValueError(f"not a valid case ({error})") from error
        return self._cases[key]


def _without_nulls(record: dict[str, Any]) -> dict[str, Any]:
    """Drops the fields that are null, since that means the same as absent."""
    fields = {name: value for name, value in record.items() if value is not None}
    for name in ("environment", "accuracy"):
        if isinstance(fields.get(name), dict):
            fields[name] = {key: value for key, value in fields[name].items() if value is not None}
    return fields


def _header(fields: dict[str, Any]) -> Header:
    schema = fields.get("schema")
    if type(schema) is not int or schema < 1:
        raise ValueError(f'not a results file: its "schema" is {schema!r:.40}')
    if schema > SCHEMA:
        raise ValueError(
            f"schema {schema} is newer than this release reads ({SCHEMA}): upgrade tritonbench-attn"
        )
    header: Header = msgspec.convert(fields, Header)
    if (shard := header.get("shard")) and not 1 <= shard[0] <= shard[1] <= _MOST_SHARDS:
        raise ValueError(f"`shard` must be [K, N], with K from 1 to N, not {shard}")
    return header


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
