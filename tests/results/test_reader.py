import codecs
import json
from pathlib import Path

import pytest

from tests.results.records import GPU, row, write
from tritonbench_attn.errors import UsageError
from tritonbench_attn.results.reader import read_file, read_runs
from tritonbench_attn.results.writer import ResultsWriter

ROWS = [row("aten", 2.0), row("sdpa", 1.0), row("flash_v2", status="skipped")]


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "run.jsonl", ROWS)


def test_reads_what_the_writer_wrote(tmp_path):
    with ResultsWriter(tmp_path / "run.jsonl") as writer:
        writer.start_run({"command": ["run"], "environment": GPU, "sweep": "abc"})
        for each in ROWS:
            writer.add(each)
    run = read_file(tmp_path / "run.jsonl")
    assert (run.rows, run.environment, run.header["sweep"]) == (ROWS, GPU, "abc")


def test_a_header_alone_is_a_run_to_resume(tmp_path):
    assert read_file(write(tmp_path / "run.jsonl", [])).rows == []


@pytest.mark.parametrize(
    "resave",
    [
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: codecs.BOM_UTF8 + data,
        lambda data: data.decode().encode("utf-16"),
        lambda data: data.replace(b"\n", b"\n\n"),
        lambda data: data.rstrip(),
        lambda data: data.replace(b'"kind": "row"', b'"kind": "row", "later": [1]'),
        lambda data: data.replace(b'"batch"', b'"later": 1, "batch"'),
    ],
    ids=["crlf", "bom", "utf16", "blank", "no-newline", "field", "case-field"],
)
def test_other_spellings_give_the_same_rows(path, resave, capsys):
    path.write_bytes(resave(path.read_bytes()))
    assert read_file(path).rows == ROWS
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("tail", [b'{"kind": "row", "op": "fl', b'{"reason": "\xc3', b"\0\0\0"])
def test_a_torn_last_line_is_a_warning(path, tail, capsys):
    path.write_bytes(path.read_bytes() + tail)
    assert read_file(path).rows == ROWS
    assert f"{path}, line 5" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("number", "line", "expected"),
    [
        (2, b'{"kind": "row", "op', "damaged"),
        (2, b"[1, 2]", "damaged"),
        (2, b"[" * 100_000, "damaged"),
        (4, b'{"reason": "caf\xe9 au lait"}', "not UTF-8"),
        (1, b"batch,latency", "not a results file"),
        (1, b'{"name": "something else"}', "not a results file"),
        (1, b'{"kind": "run"}', "schema"),
        (1, b'{"kind": "run", "schema": 2}', "newer"),
        (1, b'{"kind": "run", "schema": 1, "environment": []}', "environment"),
        (3, b'{"kind": "row"}', "missing required field `op`"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_line_is_named(path, number, line, expected):
    lines = path.read_bytes().splitlines()
    lines[number - 1] = line
    path.write_bytes(b"\n".join(lines) + b"\n")
    with pytest.raises(UsageError, match=f"run.jsonl, line {number}: .*{expected}"):
        read_file(path)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("latency_ms", "1.5"),
        ("latency_ms", 0),
        ("latency_ms", float("nan")),
        ("samples_ms", [1.0, float("nan"), 2.0]),
        ("samples_ms", [1.0, -1.0]),
        ("samples_ms", [1.0, "2"]),
        ("status", "fine"),
        ("accuracy", {"verdict": "FAIL"}),
        ("case", {"batch": 1}),
    ],
    ids=str,
)
def test_a_bad_value_is_named(tmp_path, name, value):
    path = write(tmp_path / "run.jsonl", [row().to_dict() | {name: value}])
    with pytest.raises(UsageError, match=rf"line 2: .* at `\$\.{name}"):
        read_file(path)


def test_an_unknown_kind_of_line_is_one_warning(path, capsys):
    path.write_bytes(path.read_bytes() + b'{"kind": "later"}\n' * 2)
    assert read_file(path).rows == ROWS
    assert capsys.readouterr().err.count("line 5: left out") == 1


def test_empty_and_absent_files(tmp_path):
    (tmp_path / "empty.jsonl").write_text("\n")
    with pytest.raises(UsageError, match=r"empty.jsonl, line 1: .*empty"):
        read_file(tmp_path / "empty.jsonl")
    with pytest.raises(UsageError, match=r"cannot read .*absent.jsonl"):
        read_file(tmp_path / "absent.jsonl")


def test_joined_files_are_several_runs(path):
    path.write_bytes(path.read_bytes() * 2)
    assert [run.rows for run in read_runs(path)] == [ROWS, ROWS]
    with pytest.raises(UsageError, match="2 runs"):
        read_file(path)


def test_the_fixture_of_schema_1_is_still_read():
    path = Path(__file__).parent.parent / "fixtures/results-schema-1.jsonl"
    stored = [json.loads(line) for line in path.read_text().splitlines()[1:]]
    rows = read_file(path).rows
    assert [each.latency_ms for each in rows] == [each["latency_ms"] for each in stored]
    assert [each.case.id for each in rows] == [each["case_id"] for each in stored]
    assert {"pass", "fail", None} <= {each.verdict for each in rows}
    assert {"ok", "skipped", "error"} <= {each.status for each in rows}
