"""What the user typed is what runs, or they are told."""

import subprocess

import pytest

from tests.helpers import COMMAND, FAST, TINY, cli, user_environment
from tests.results.records import row, write
from tests.workloads.common import problems
from tritonbench_attn.cli.main import main
from tritonbench_attn.errors import UsageError


@pytest.fixture
def cases(tmp_path):
    def read(column, cell, *, label="a", delimiter=","):
        lines = [["label", "n_heads", "seq_len", "d_head", column], [label, "2", "1", "32", cell]]
        (tmp_path / "s.csv").write_text("\n".join(map(delimiter.join, lines)), encoding="utf-8")
        return [problem.case for problem in problems(f"--shapes {tmp_path}/s.csv")]

    return read


@pytest.mark.parametrize(
    ("cell", "delimiter", "softcap"),
    [('"0,5"', ",", 0.5), ('"20,0"', ",", 20), ("7,5", ";", 7.5), ("2,25", ";", 2.25)],
)
def test_a_decimal_comma_that_can_be_nothing_else(cases, cell, delimiter, softcap):
    assert cases("softcap", cell, delimiter=delimiter)[0].softcap == softcap


@pytest.mark.parametrize(("cell", "delimiter"), [('"20,40"', ","), ('"2,5"', ","), ("20,40", ";")])
def test_one_that_could_be_a_list_is_refused(cases, cell, delimiter):
    with pytest.raises(UsageError, match=r"line 2, column 5 \(softcap\).*ambiguous"):
        cases("softcap", cell, delimiter=delimiter)


@pytest.mark.parametrize(
    ("cell", "lengths", "is_doubted"),
    [
        ("8\xa0192", (8192,), False),
        ('"1\u202f048\u202f576,\xa0200"', (1048576, 200), False),
        ("2x2\xa0048", (2048, 2048), False),
        ("64 128", (64, 128), False),
        ('"200,37"', (200, 37), False),
        ('"32,768"', (32, 768), True),
        ("1 500", (1, 500), True),
        ('"5,131,72,8,192"', (5, 131, 72, 8, 192), True),
    ],
)
def test_grouped_digits_in_lengths(cases, cell, lengths, is_doubted, capsys):
    assert cases("kv_lens", cell)[0].kv_lens == lengths
    assert ("line 2, column 5 (kv_lens)" in capsys.readouterr().err) == is_doubted


@pytest.mark.parametrize(("column", "cell"), [("kv_lens", "2 048"), ("window", '"1,023"')])
def test_a_group_that_starts_with_zero_is_no_number_of_its_own(cases, column, cell):
    with pytest.raises(UsageError, match="thousands separator"):
        cases(column, cell)


@pytest.mark.parametrize("label", ["#12: long", "#1", '"#hot path"'])
def test_a_label_may_start_with_a_hash(cases, label):
    assert cases("batch", "1,", label=label)[0].label == label.strip('"')


@pytest.mark.parametrize("label", ["# old", "#8b_prefill"])
def test_a_row_that_is_commented_out_is_named(cases, label, capsys):
    with pytest.raises(UsageError, match="no cases"):
        cases("batch", "1", label=label)
    assert "line 2: left out as a comment" in capsys.readouterr().err


def test_a_repeated_flag_keeps_its_last_value_and_says_so(tmp_path, capsys):
    path = str(write(tmp_path / "r.jsonl", [row()]))
    assert main(["report", path, "--format", "csv", "--format=junit", "--format=junit"]) == 0
    shown = capsys.readouterr()
    assert shown.out.startswith("<?xml")
    assert (
        shown.err
        == "warning: --format is given more than once: csv is dropped, and junit is used\n"
    )


@pytest.mark.parametrize(
    ("flags", "idle"),
    [
        ("--format csv --metrics latency", "--metrics"),
        ("--format csv --threshold 5", "--threshold"),
        ("--format hud --relative-to sdpa", "--relative-to"),
        ("--format bencher --benchmark-name x", "--benchmark-name"),
        ("--format hud --benchmark-name x", None),
    ],
)
def test_report_names_a_flag_that_has_no_effect(flags, idle, tmp_path, capsys):
    assert main(["report", str(write(tmp_path / "r.jsonl", [row()])), *flags.split()]) == 0
    warning = capsys.readouterr().err
    assert f"{idle} has no effect" in warning if idle else not warning


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--save taken", "already exists"),
        ("--save taken/r.jsonl", "cannot write"),
        ("--slurm 2 --slurm-option time=soon", "--slurm"),
        pytest.param("--timer events", "needs a GPU", marks=pytest.mark.slow),
    ],
)
def test_a_dry_run_refuses_what_the_run_would(flags, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "taken").touch()
    assert main(f"{TINY} --dry-run {flags}".split()) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(("new_ms", "code"), [(1.0, 0), (2.0, 1)])
def test_a_reader_that_leaves_early_does_not_change_the_exit_code(tmp_path, new_ms, code):
    sides = [write(tmp_path / f"{n}.jsonl", [row(ms=ms)]) for n, ms in enumerate((1.0, new_ms))]
    process = subprocess.Popen([*COMMAND, "compare", *sides], stdout=subprocess.PIPE)
    process.stdout.close()
    assert process.wait() == code


@pytest.mark.slow
def test_an_accented_path_works_in_an_ascii_locale(tmp_path):
    (folder := tmp_path / "données").mkdir()
    (folder / "noyau é.py").write_text("def wrong(q, k, v):\n    return q\n")
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    flags = f"--kernel 'noyau é.py:wrong' --only wrong {TINY} {FAST} --save é.jsonl"
    run = cli(flags, folder, env=ascii_only)
    assert run.code == 1 and f"{folder}/noyau é.py:wrong" in run.stdout
    for name in ("csv", "junit", "markdown"):
        command = [*COMMAND, "report", "é.jsonl", "--format", name]
        shown = subprocess.check_output(command, cwd=folder, env=user_environment(**ascii_only))
        assert "noyau é.py" in shown.decode()
