"""Every format leads with the same outcome, and what leaves the machine works on another."""

import dataclasses
import html
import json
import re
import shlex
import shutil

import junitparser
import pytest
from markdown_it import MarkdownIt

from tests.gate import edited
from tests.helpers import FAST, TINY, cli
from tests.report.nights import a_little_each_night, write_nights
from tests.results.records import GPU, HOSTILE, row, write
from tests.revisions.repository import Repository
from tritonbench_attn.report.overview import Overview
from tritonbench_attn.report.portable import shortener
from tritonbench_attn.results.runs import load_runs


def headlines(command, *files):
    """Returns the different first lines of the formats, and whether JUnit shows a problem."""
    text = {
        name: command("report", *files, "--format", name).out
        for name in ("table", "markdown", "html", "annotations", "junit")
    }
    title = MarkdownIt().render(text["markdown"].splitlines()[0])
    suites = junitparser.JUnitXml.fromstring(text["junit"].encode())
    found = {
        text["table"].splitlines()[0],
        *(html.unescape(re.sub("<.*?>", "", part)).strip() for part in (title, _h1(text["html"]))),
        text["annotations"].splitlines()[0].split("::")[2].split("%0A")[0].replace("%25", "%"),
        *(each.value for suite in suites for each in suite.properties()),
    }
    return found, bool(suites.failures or suites.errors)


def _h1(page):
    return re.search("<h1>(.*?)</h1>", page)[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "header", "expected"),
    [
        (
            [row(), row("a", verdict="imprecise")],
            {},
            "PASS: no wrong answer in 2 rows (1 imprecise)",
        ),
        ([row(), row("a", verdict="fail")], {}, "FAIL: failed accuracy: a"),
        ([row(), row("a", status="crash")], {}, "UNDECIDED: could not run: a"),
        ([row()], {"shard": [1, 2]}, "UNDECIDED: the run of r.jsonl is missing shard 2/2"),
        ([row(accuracy=None)], {}, "PASS: 1 row ran, and accuracy was not checked"),
    ],
)
def test_saved_rows(command, tmp_path, rows, header, expected):
    path = write(tmp_path / "r.jsonl", rows, **header)
    assert headlines(command, path) == ({expected}, not expected.startswith("PASS"))


@pytest.mark.slow
@pytest.mark.parametrize("nights", [{"slowdown": a_little_each_night}, {"spread": 0.5}, {}])
def test_a_folder_says_what_compare_says_against_the_baseline(command, tmp_path, nights):
    write_nights(tmp_path, **nights)
    shutil.copy(tmp_path / "1.jsonl", tmp_path / "baseline.jsonl")
    compared = command("compare", tmp_path / "baseline.jsonl", tmp_path / "7.jsonl")
    word, reason = compared.out.splitlines()[0].split(": ")
    (headline,), is_red = headlines(command, tmp_path)
    assert headline.startswith(word) and f"{reason}, against the baseline 2222abcd" in headline
    assert is_red == bool(compared.code) == bool(nights)


@pytest.mark.slow
def test_a_run_that_fails_only_by_its_flags_fails_in_its_reports(command, tmp_path):
    flags = f"{TINY} {FAST} --only aten,sdpa --config BLOCK=1 --save r.jsonl --format json"
    found = json.loads(cli(flags, tmp_path).stdout)
    assert found["headline"] == "UNDECIDED: no autotuner took --config BLOCK=1"
    assert headlines(command, tmp_path / "r.jsonl") == ({found["headline"]}, True)


def test_a_whole_gate_of_newer_code_replaces_the_failures_of_older_code(command, tmp_path):
    coverage = {
        "kind": "coverage", "backend": "sdpa", "required": True, "checked": 1, "declined": 0,
        "out_of_memory": 0, "backward_checked": 0, "backward_missed": 0, "not_run": [],
        "unclaimed": [],
    }  # fmt: skip
    write(tmp_path / "0.jsonl", [row(ms=None, probe="p", trial=9, verdict="fail")])
    for is_whole, word in ((False, "FAIL"), (True, "PASS")):
        lines = [row(ms=None, probe="p", trial=1), coverage | {"has_every_probe": is_whole}]
        write(tmp_path / "1.jsonl", lines, GPU | {"git_commit": "fixed"})
        assert command("report", tmp_path).out.startswith(word)


@pytest.fixture(scope="module")
def failed_gate(tmp_path_factory):
    """A gate with two causes, run in a folder of a checkout whose path needs quoting."""
    repo = Repository(tmp_path_factory.mktemp("gate") / "the runner's répo")
    repo.commit({"kernels/k.py": edited.source("wide", "raise")})
    flags = "check --kernel k.py:attention --device cpu --probe head_dims,models --save ../r.jsonl"
    return repo.folder, cli(flags, repo.folder / "kernels")


@pytest.mark.slow
def test_a_gates_reports_have_its_first_line_and_its_causes(command, failed_gate):
    folder, done = failed_gate
    assert headlines(command, folder / "r.jsonl") == ({done.stdout.splitlines()[0]}, True)
    text = command("report", folder / "r.jsonl", "--format", "markdown").out
    causes = re.findall(r"^\d+ failure[\w ,]*", done.stdout, re.MULTILINE)
    assert len(causes) == 2 == len(re.findall(r"^### attention: \d+ failure", text, re.MULTILINE))
    assert all(f"### attention: {cause}" in text for cause in causes)
    assert len(text.splitlines()) < 80


@pytest.mark.slow
def test_a_reports_rerun_works_from_the_top_of_another_checkout(command, failed_gate, tmp_path):
    folder, _ = failed_gate
    for name in ("markdown", "html", "junit", "csv", "annotations"):
        text = command("report", folder / "r.jsonl", "--format", name).out
        assert "runner" not in text.replace(str(folder / "r.jsonl"), ""), name
    markdown = command("report", folder / "r.jsonl", "--format", "markdown").out
    rerun = re.search("^tritonbench-attn .*", markdown, re.MULTILINE)[0]
    Repository(tmp_path).git("pull", "-q", folder, "main")
    assert cli(shlex.split(rerun)[1:], tmp_path).code == 1


@pytest.mark.slow
def test_annotations_stand_at_the_line_that_raised_or_else_at_the_kernel(command, failed_gate):
    folder, _ = failed_gate
    text = command("report", folder / "r.jsonl", "--format", "annotations").out
    source = (folder / "kernels/k.py").read_text().splitlines()
    lines = [source[int(n) - 1] for n in re.findall(r"::error file=kernels/k.py,line=(\d+)", text)]
    assert sorted(line.split()[0] for line in lines) == ["def", "raise"]


def test_text_cannot_start_a_workflow_command(command, tmp_path):
    hostile = f"a::b,c\n::stop-commands::{HOSTILE}"
    path = write(tmp_path / "r.jsonl", [row(hostile, status="error", reason=hostile)])
    lines = command("report", path, "--format", "annotations").out.splitlines()
    assert len(lines) == 2 and all(line.startswith("::error title=") for line in lines)
    assert lines[1].split("::")[1].startswith("error title=a%3A%3Ab%2Cc%0A")


def test_only_paths_inside_the_checkout_are_shortened():
    shorten = shortener({"roots": ["/w/é"]})
    given = ["/w/é/k.py:f", "/x/w/é/k.py", "/w/é2/k.py", "n=/w/é/-k.py", json.dumps("/w/é/m.py")]
    assert shorten(given) == ["k.py:f", "/x/w/é/k.py", "/w/é2/k.py", "n=./-k.py", '"m.py"']


@pytest.mark.parametrize(("verdict", "word"), [("pass", "PASS"), ("fail", "FAIL")])
def test_a_whole_gate_replaces_an_earlier_rerun_only_if_that_passed(tmp_path, verdict, word):
    def gate(day, rows, **reach):
        run = load_runs([write(tmp_path / f"{day}.jsonl", rows, started=f"2026-01-0{day}")])[0]
        coverage = {"backend": "k", "checked": len(rows), "required": True, **reach}
        return dataclasses.replace(run, coverage=[coverage])

    rerun = gate(1, [row("k", probe="heads", trial=9, verdict=verdict)], has_every_probe=False)
    whole = gate(2, [row("k", probe="heads", trial=n) for n in (1, 2)], has_every_probe=True)
    headline = Overview([rerun, whole]).outcome.headline
    assert headline.startswith(word) and "1 trial" not in headline
