"""`compare` and `report`, from flags to files."""

import os
import subprocess
import sys

import pytest

from tests.helpers import ROOT
from tests.results.records import GPU, HOSTILE, row, write
from tritonbench_attn.errors import UsageError
from tritonbench_attn.files import write_atomically
from tritonbench_attn.report.formats import FORMATS
from tritonbench_attn.report.markdown import MAX_COMMENT_BYTES

FIXTURE = ROOT / "tests/fixtures/results-schema-1.jsonl"
FIXED_FIELDS = (
    "kind op case_id backend mode case status reason forced flops latency_ms samples_ms speedup "
    "accuracy repro"
)


@pytest.fixture
def sides(tmp_path):
    newer = GPU | {"versions": {"torch": "2.12.0", "triton": "3.6.0"}}
    base = write(tmp_path / "base.jsonl", [row("aten", 4.0), row("sdpa", 1.0), row("mine")])
    broken = row("mine", status="error", reason=HOSTILE, repro="run it again")
    return base, write(tmp_path / "new.jsonl", [row("aten", 4.0), row("sdpa", 1.44), broken], newer)


@pytest.mark.parametrize("name", ["table", "markdown"])
def test_compare_leads_with_versions_then_the_worst(command, sides, name):
    done = command("compare", *sides, "--format", name)
    order = ["torch: 2.11.0", "+20.0% (geometric mean over 2 rows", "mine", "+44.0%", "aten"]
    places = [done.out.index(text) for text in [*order, "run it again"]]
    assert (done.code, places) == (1, sorted(places))
    assert "\x1b" not in done.out
    assert ("<img" in done.out) == (name == "table")


def test_compare_writes_its_file_and_still_gates(command, sides, tmp_path):
    done = command("compare", *sides, "-o", tmp_path / "comment.md")
    assert (done.code, done.out) == (1, "")
    assert (tmp_path / "comment.md").read_text().startswith("## FAIL: 2 regressions")


@pytest.mark.slow
def test_every_regression_is_listed_and_a_comment_still_fits(command, tmp_path):
    base = write(tmp_path / "a.jsonl", [row(length=n) for n in range(1, 900)])
    new = write(tmp_path / "b.jsonl", [row(ms=2.0, length=n) for n in range(1, 900)])
    assert command("compare", base, new).out.count("\nslower ") == 899
    comment = command("compare", base, new, "--format", "markdown").out
    assert MAX_COMMENT_BYTES / 2 < len(comment.encode()) <= MAX_COMMENT_BYTES
    assert "and 849 more" in command("compare", base, base).out
    assert command("compare", base, base, "--all").out.count("\nsame ") == 899


NOISY, UNCHECKED, UNTIMED = {"spread": 0.5}, {"accuracy": None}, {"ms": None}


@pytest.mark.parametrize(
    ("before", "after", "flags", "code", "first_line"),
    [
        ({}, [{}, {}, {}], [], 0, "PASS: no regression found"),
        ({}, [{}, {}, NOISY], [], 0, "PASS: no regression in 2 of 3 timed rows (1 undecided)"),
        ({}, [{}, {}, NOISY], ["--strict"], 3, "UNDECIDED: 1 of 3 timed rows could not be judged"),
        ({}, [{}, NOISY, NOISY], [], 3, "UNDECIDED: 2 of 3 timed rows could not be judged"),
        ({}, [{}, {}, NOISY | {"ms": 1.2}], [], 3, "UNDECIDED: 1 row may be slower, by an"),
        ({}, [{}, {}, UNCHECKED], [], 3, "UNDECIDED: accuracy is unchecked in 1 row"),
        (UNTIMED, [UNTIMED], [], 0, "PASS: no regression in accuracy; speed was not judged"),
    ],
)
def test_the_first_line_claims_only_what_was_decided(
    command, tmp_path, before, after, flags, code, first_line
):
    newer = GPU | {"driver": "2.0"}
    base = write(tmp_path / "a.jsonl", [row(f"k{n}", **before) for n in range(len(after))])
    new = write(tmp_path / "b.jsonl", [row(f"k{n}", **each) for n, each in enumerate(after)], newer)
    for name in ("table", "markdown"):
        done = command("compare", base, new, "--format", name, *flags)
        assert done.code == code
        assert done.out.removeprefix("## ").startswith(first_line)
        assert "inconclusive" not in done.out


def test_strict_does_not_let_an_old_failure_pass(command, tmp_path):
    for verdict, codes in (("fail", [0, 1]), ("pass", [0, 0])):
        path = write(tmp_path / f"{verdict}.jsonl", [row(verdict=verdict)])
        assert [command("compare", path, path, *flag).code for flag in ([], ["--strict"])] == codes


def test_a_reference_that_broke_is_a_regression(command, sides):
    assert command("compare", *sides, "--relative-to", "mine").code == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("compare base.jsonl new.jsonl --threshold -1", "--threshold"),
        ("compare base.jsonl new.jsonl --threshold nan", "--threshold"),
        ("compare base.jsonl new.jsonl --relative-to atn", "Timed there: aten"),
        ("compare base.jsonl absent.jsonl", "absent.jsonl"),
        ("compare base.jsonl new.jsonl -o new.jsonl", "will not be overwritten"),
        ("report base.jsonl --format csv -o new.jsonl", "will not be overwritten"),
        ("report base.jsonl -o out.json", "pass --format"),
        ("report base.jsonl --format pdf", "invalid choice"),
        ("report base.jsonl --metrics nope", "unknown metric"),
        ("report base.jsonl -o base.jsonl/out.csv", "cannot write"),
        ("report base.jsonl --format csv -o .", "cannot write"),
    ],
)
def test_bad_input_is_one_message(command, sides, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    done = command(*arguments.split())
    assert (done.code, done.out, done.err.count("\n")) == (2, "", 1)
    assert message in done.err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.slow
def test_every_format_takes_a_file_with_only_the_fixed_fields(command, tmp_path):
    rows = [row(name, length=n, speedup=2.0) for name in ("aten", "sdpa") for n in (64, 128)]
    rows += [row("wrong", verdict="fail"), row("off", status="skipped")]
    records = [{name: each.to_dict()[name] for name in FIXED_FIELDS.split()} for each in rows]
    paths = [write(tmp_path / f"runs/{name}.jsonl", records, {}) for name in "ab"]
    for name in FORMATS:
        assert command("report", *paths, "--format", name, "-o", tmp_path / name).code == 0
        assert name in ("png", "annotations") or "sdpa" in (tmp_path / name).read_text()
    assert command("compare", *paths, "--relative-to", "aten").code == 0


@pytest.mark.slow
def test_a_real_run_is_reported_and_compared_without_torch(tmp_path):
    script = f"""
import sys
# What the nightly workflow leaves out where it only compares and reports.
sys.modules.update(dict.fromkeys("torch triton rich psutil yaml safetensors pynvml".split()))
from tritonbench_attn import load_results
from tritonbench_attn.cli.main import main
fixture = {str(FIXTURE)!r}
assert len(load_results(fixture))
assert main(["compare", fixture, fixture]) == 3  # its times are too noisy to decide
for name in {list(FORMATS)}:
    assert main(["report", fixture, "--format", name, "-o", name]) == 0
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert {path.name for path in tmp_path.iterdir()} == set(FORMATS)


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    path = tmp_path / "report.md"
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(UsageError, match="No space left"):
        write_atomically(path, "new")
    assert ([*tmp_path.iterdir()], path.read_text()) == ([path], "old")


def test_a_write_keeps_links_and_permissions(tmp_path):
    real, link = tmp_path / "real", tmp_path / "link"
    real.touch(0o600)
    link.symlink_to(real)
    write_atomically(link, "new")
    assert (link.is_symlink(), real.read_text(), real.stat().st_mode & 0o777) == (
        True,
        "new",
        0o600,
    )
