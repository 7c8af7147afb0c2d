import csv
import io
import json
import re

import jsonschema
import junitparser
import pytest
from markdown_it import MarkdownIt

from tests.results.records import GPU, HOSTILE, row, write
from tritonbench_attn.families.softmax.case import Case
from tritonbench_attn.report import markdown

ROWS = [
    *(row("good", ms, repeat=n, baseline="good", speedup=1.0) for n, ms in enumerate([1, 2.0, 9])),
    row("rough", 4.0, verdict="imprecise"),
    row("wrong", 0.5, accuracy={"verdict": "fail", "summary": "out is off"}, repro="run it again"),
    row("flaky", 0.5),
    row("flaky", status="crash", repeat=1),
    row("big", status="oom"),
    row("off", status="skipped"),
    row("interpreted", None),
]
NAME = "flash_attention/fwd/b1-h2-s128-d64-bf16/"
TEXT, NUMBER = {"type": "string"}, {"type": "number"}
TEXT_MAP = {"type": "object", "additionalProperties": TEXT}


def exactly(**properties):
    shape = {"properties": properties, "required": list(properties), "additionalProperties": False}
    return {"type": "object"} | shape


def list_of(items):
    return {"type": "array", "items": items, "minItems": 1}


@pytest.fixture
def export(tmp_path, command):
    def run(name, rows=ROWS, **header):
        done = command("report", write(tmp_path / "run.jsonl", rows, **header), "--format", name)
        assert done.code == 0
        return done.out

    return run


def test_hud(export):
    records = json.loads(export("hud"))
    record = exactly(  # the columns of ClickHouse's table oss_ci_benchmark_v3
        benchmark=exactly(name=TEXT, mode=TEXT, dtype=TEXT, extra_info=TEXT_MAP),
        model=exactly(name=TEXT, type=TEXT, backend=TEXT, origins=list_of(TEXT)),
        metric=exactly(name=TEXT, benchmark_values=list_of(NUMBER), extra_info=TEXT_MAP),
    )
    jsonschema.validate(records, list_of(record))
    latencies = {
        each["model"]["backend"]: each["metric"]["benchmark_values"]
        for each in records
        if each["metric"]["name"] == "latency_us"
    }
    assert latencies == {"good": [2000], "rough": [4000]}
    assert {each["model"]["backend"] for each in records} == {"good", "rough"}
    assert records[0]["metric"]["extra_info"]["input_shape"] == ROWS[0].case_id


def test_hud_gives_each_shape_a_series_of_its_own(export):
    def series(record):
        """What the default query groups by, in pytorch/test-infra's benchmarkDataQueryBuilder."""
        benchmark, model = record["benchmark"], record["model"]
        machine = benchmark["extra_info"].get("device"), benchmark["extra_info"]["arch"]
        kind = benchmark["dtype"], benchmark["mode"], record["metric"]["name"]
        return *machine, *kind, model["backend"], model["name"]

    records = json.loads(export("hud", [row(length=n) for n in (64, 128, 256)]))
    assert len({series(record) for record in records}) == len(records) >= 3
    assert {r["benchmark"]["extra_info"]["operator_name"] for r in records} == {"flash_attention"}


@pytest.mark.parametrize("name", ["hud", "github-benchmark", "bencher"])
def test_a_dashboard_gets_no_empty_export(tmp_path, command, name):
    results, out = write(tmp_path / "run.jsonl", ROWS[4:5] + ROWS[6:]), tmp_path / "out.json"
    done = command("report", results, "--format", name, "-o", out)
    assert (done.code, out.exists()) == (2, False)
    assert "no row has both a time and a right answer" in done.err


def test_github_benchmark(export):
    records = json.loads(export("github-benchmark"))
    record = exactly(name=TEXT, value=NUMBER, unit={"const": "ms"}, range=TEXT, extra=TEXT)
    jsonschema.validate(records, list_of(record))
    assert {r["name"]: r["value"] for r in records} == {f"{NAME}good": 2, f"{NAME}rough": 4}


def test_bencher(export):
    benchmarks = json.loads(export("bencher"))
    measures = exactly(latency=exactly(value=NUMBER, lower_value=NUMBER, upper_value=NUMBER))
    jsonschema.validate(benchmarks, {"type": "object", "additionalProperties": measures})
    assert list(benchmarks) == [f"{NAME}good", f"{NAME}rough"]
    nanoseconds = benchmarks[f"{NAME}good"]["latency"]
    assert nanoseconds["value"] == 2e6  # and it spans the intervals of the repeats at 1 and 9 ms
    assert 0.99e6 < nanoseconds["lower_value"] < 1e6 and 9e6 < nanoseconds["upper_value"] < 9.09e6


def test_two_devices_keep_their_own_names(tmp_path, command):
    for name in ("A", "B"):
        write(tmp_path / f"{name}.jsonl", [row()], {"device_name": name})
    benchmarks = json.loads(command("report", tmp_path, "--format", "bencher").out)
    assert list(benchmarks) == [f"A/{NAME}sdpa", f"B/{NAME}sdpa"]


def test_junit(export):
    suites = junitparser.JUnitXml.fromstring(export("junit").encode())
    results = {suite.name: [r for test in suite for r in test.result] for suite in suites}
    kinds = {name: type(found[0]).__name__ for name, found in results.items() if found}
    assert kinds == {"wrong": "Failure", "flaky": "Error", "big": "Skipped", "off": "Skipped"}
    assert (suites.tests, suites.failures, suites.errors) == (7, 1, 1)
    assert results["wrong"][0].text == "out is off\n\nrerun: run it again"


def test_junit_names_differ_in_more_than_punctuation(export):
    shape = {"batch": 1, "n_heads": 1, "seq_len": 64, "d_head": 8}
    rows = [row(case=Case.of(**shape, window=window)) for window in ((1, 23), (12, 3))]
    (suite,) = junitparser.JUnitXml.fromstring(export("junit", rows).encode())
    assert len({re.sub("[^a-z0-9]", "", test.name) for test in suite}) == 2


def test_a_missing_shard_is_an_error_in_junit_and_a_warning_in_markdown(export):
    assert junitparser.JUnitXml.fromstring(export("junit", [row()], shard=[1, 2]).encode()).errors
    assert "missing shard 2/2" in export("markdown", [row()], shard=[1, 2])


def test_csv_has_every_row_and_no_time_for_a_failure(export):
    lines = list(csv.DictReader(io.StringIO(export("csv"))))
    assert [line["backend"] for line in lines] == [each.backend for each in ROWS]
    assert [line["latency_ms"] for line in lines] == [
        "1.0",
        "2.0",
        "9.0",
        "4.0",
        "",
        "0.5",
        *[""] * 4,
    ]
    assert (lines[4]["verdict"], lines[4]["tflops"], lines[4]["seq_len"]) == ("fail", "", "128")


@pytest.mark.parametrize("start", ["=", "+", "-", "@", "\t=", " =", "\n="])
def test_csv_holds_no_formula(export, start):
    case = Case.of(batch=1, n_heads=1, seq_len=8, d_head=8, scale=-1.0)
    rows = [row(f"{start}1", status="error", reason=f"{start}SUM(A1),\r=2", case=case)]
    (line,) = csv.DictReader(io.StringIO(export("csv", rows)))
    assert line["backend"] == f"'{start}1"
    assert line["reason"].startswith("'")
    assert line["scale"] == "-1.0"


HOSTILE_ROWS = [
    row(HOSTILE, op=HOSTILE, case_id=HOSTILE, baseline=HOSTILE, speedup=1.0, warnings=[HOSTILE]),
    row(HOSTILE, status="error", reason=HOSTILE + "\ud800", repro="echo '\n```\n# title'"),
    row("[a](b) @someone _x_ ~~y~~", status="skipped", reason=HOSTILE),
]


def test_text_stays_text_in_junit(export):
    suites = junitparser.JUnitXml.fromstring(export("junit", HOSTILE_ROWS).encode())
    messages = [result.message for suite in suites for test in suite for result in test.result]
    assert all("</script><img src=x" in message for message in messages)
    assert len(messages) == 2


def test_text_stays_text_in_markdown(export):
    text = export("markdown", HOSTILE_ROWS, environment=GPU | {"device_name": HOSTILE})
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(text)
    inline = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in inline} == {"text", "strong_open", "strong_close"}
    assert "html_block" not in {token.type for token in tokens}
    account, rerun = (token.content for token in tokens if token.type == "fence")
    assert "<img src=x" in account and rerun == HOSTILE_ROWS[1].repro + "\n"
    cells = [tokens[n + 1].children for n, token in enumerate(tokens) if token.type == "td_open"]
    assert cells[0][0].content.startswith('=cmd|"/c calc"!A1 </script><img')
    assert cells[1][0].content == "1.000"
    assert "@someone" not in text


def test_markdown_fits_a_job_summary_and_keeps_the_failures(export, monkeypatch):
    monkeypatch.setattr(markdown, "MAX_SUMMARY_BYTES", 2000)
    text = export("markdown", [*(row(length=n) for n in range(1, 50)), row("w", verdict="fail")])
    assert len(text.encode()) <= 2000
    assert "### w: 1 row with a wrong answer" in text
    assert "Cut short" in text
