"""A result says which code it measured, and whether its run was whole."""

import json

import pytest

from tests.helpers import FAST, TINY, cli, run_test_kernels
from tests.results.records import CPU, row, write
from tritonbench_attn import load_results
from tritonbench_attn.cli.main import main
from tritonbench_attn.results.reader import read_file
from tritonbench_attn.results.runs import load_runs, revisions

KERNEL = """
import torch, einops, eager_helper

def one(q, k, v):
    import lazy_helper
    return torch.nn.functional.scaled_dot_product_attention(q, k, v)

def other(q, k, v):
    return one(q, k, v)
"""


@pytest.mark.slow
@pytest.mark.integration
def test_resume_refuses_another_function_or_a_changed_helper(tmp_path):
    (tmp_path / "k.py").write_text(KERNEL)
    helpers = [tmp_path / f"{name}_helper.py" for name in ("eager", "lazy")]
    for helper in helpers:
        helper.write_text("TILE = 1")

    def run(function, flags):
        return cli(f"--kernel a=k.py:{function} --only a {TINY} {FAST} {flags}", tmp_path)

    assert run("one", "--save r.jsonl").code == 0
    code = read_file(tmp_path / "r.jsonl").code["a"]
    assert {"the file", "eager_helper", "lazy_helper"} <= set(code) and "." in code["einops"]

    refused = run("other", "--resume r.jsonl")
    assert refused.code == 2 and "the function of a was one and is other" in refused.stderr
    for helper, exit_code in zip(helpers, (2, 3), strict=True):
        helper.write_text("TILE = 22")
        refused = run("one", "--resume r.jsonl --repeats 2")
        assert refused.code == exit_code and f"{helper.stem} of a was" in refused.stderr
        helper.write_text("TILE = 1")
    assert len(read_file(tmp_path / "r.jsonl").rows) == 1


def measured(path, ms, day, **code):
    lines = [{"kind": "code", "code": {"mine": code}}, row("mine", ms)]
    return write(path, lines, started=f"2026-01-0{day}")


def test_runs_of_different_code_are_history_and_not_repeats(tmp_path, capsys):
    measured(tmp_path / "new/1.jsonl", 1.0, 1, helper="aaa")
    measured(tmp_path / "new/2.jsonl", 1.0, 2, helper="aaa", imported_later="ccc")
    measured(tmp_path / "new/3.jsonl", 10.0, 3, helper="bbb")
    assert [len(each.runs) for each in revisions(load_runs([tmp_path / "new"]))] == [2, 1]
    assert main(["compare", str(tmp_path / "new/1.jsonl"), str(tmp_path / "new")]) == 1
    shown = capsys.readouterr().out
    assert "+900.0%" in shown and "helper of mine was aaa and is bbb" in shown


def test_the_first_releases_digests_tell_code_apart_too(tmp_path):
    for name in "ab":
        write(tmp_path / f"{name}.jsonl", [row()], method={"digest of k.py": name})
    assert len(revisions(load_runs([tmp_path]))) == 2


@pytest.fixture
def files(tmp_path):
    header = {"has_end_line": True, "planned_rows": 2}
    whole = write(tmp_path / "whole.jsonl", [row(), row("aten"), {"kind": "end"}], CPU, **header)
    killed = write(tmp_path / "killed.jsonl", [row()], CPU, **header)
    return str(whole), str(killed)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["table", "markdown", "junit", "hud", "github-benchmark", "bencher", "html", "svg"]
)
def test_a_killed_run_is_marked_in_every_report(files, name, capsys):
    for path, is_killed in zip(files, (False, True), strict=True):
        assert main(["report", path, "--format", name]) == 0
        shown = capsys.readouterr()
        assert ("it has 1 of 2 row(s)" in shown.err) == is_killed
        is_marked = any(
            mark in shown.out for mark in ("did not finish", ' "incomplete"', ": incomplete")
        )
        assert is_marked == is_killed or name == "bencher"  # which has no place for text
        if name == "junit":
            junitparser = pytest.importorskip("junitparser")
            assert junitparser.JUnitXml.fromstring(shown.out.encode()).errors == is_killed


def test_a_killed_run_cannot_pass_compare_on_either_side(files, tmp_path):
    whole, killed = files
    assert load_results(*files)["run_finished"].tolist() == [True, True, False]
    assert [main(["compare", *pair]) for pair in ((whole, whole), (killed, killed))] == [0, 3]
    assert main(["compare", killed, whole]) == 3

    unmarked = str(write(tmp_path / "first-release.jsonl", [row()], CPU))
    assert main(["compare", unmarked, unmarked]) == 0


@pytest.mark.slow
@pytest.mark.integration
def test_only_a_resume_that_runs_all_the_rest_finishes_a_run(tmp_path):
    path = tmp_path / "r.jsonl"

    def is_finished_after(flags):
        assert cli(f"{TINY} {FAST} {flags} {path}", tmp_path).code == 0
        return read_file(path).is_finished

    assert is_finished_after("--only aten,sdpa --save")
    lines = path.read_text().splitlines(keepends=True)
    is_kept = [json.loads(line).get("backend") != "sdpa" for line in lines[:-1]]
    path.write_text("".join(line for line, keep in zip(lines, is_kept, strict=False) if keep))
    assert not is_finished_after("--only aten,sdpa_math --resume")
    assert is_finished_after("--only aten,sdpa --resume")
    assert is_finished_after("--only aten,sdpa_flash --resume")


@pytest.mark.slow
@pytest.mark.integration
def test_a_named_backend_that_no_shard_would_run_is_exit_3_in_each(tmp_path):
    flags = "--only good,declines,uninstalled,only_long --seq-len 32,64"
    for shard in ("1/3", "3/3"):  # the last is empty
        run = run_test_kernels(f"{flags} --shard {shard}", tmp_path)
        assert run.code == 3 and "ran no case: declines, uninstalled\n" in run.stderr
