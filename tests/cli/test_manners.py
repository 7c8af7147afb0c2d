"""Help is short, the shell completes, git stays clean, and long work says how long it has left."""

import re
import shlex
import subprocess

import pytest

from tests.revisions.repository import Repository
from tritonbench_attn import progress
from tritonbench_attn.cli.commands import COMMANDS, module_of, parser_of
from tritonbench_attn.cli.main import main
from tritonbench_attn.results.writer import ResultsWriter, default_path


def printed(capsys, *arguments):
    with pytest.raises(SystemExit):
        main(arguments)
    return capsys.readouterr().out


@pytest.mark.parametrize("command", [[], *([name] for name in COMMANDS)], ids=str)
def test_help_fits_two_screens_and_has_examples(command, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    text = printed(capsys, *command, "--help")
    assert len(text.splitlines()) <= 60 and "examples:" in text


@pytest.mark.parametrize("command", COMMANDS)
def test_its_examples_parse(command):
    for line in re.findall(r"^  tritonbench-attn ([^>\n]*)", module_of(command).EXAMPLES, re.M):
        words = shlex.split(line)
        name = words.pop(0) if words[0] in COMMANDS else "run"
        parser_of(name).parse(words)


def test_tritonbenchs_spellings_are_only_in_the_long_help(capsys):
    short, long = (printed(capsys, "run", flag) for flag in ("--help", "--help-all"))
    for flag in ("--precision", "--csv", "--n-heads-q", "--rtol"):
        assert flag in long and flag not in short


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("che", ["check"]), ("check --lev", ["--level"]), ("check --level q", ["quick"])],
)
def test_bash_completes(typed, offered, capsys):
    pytest.importorskip("shtab")
    assert main(["completion", "bash"]) == 0
    script = f"""{capsys.readouterr().out}
        COMP_WORDS=(tritonbench-attn {typed}); COMP_CWORD={len(typed.split())}
        _shtab_tritonbench_attn; echo "${{COMPREPLY[@]}}"
    """
    done = subprocess.run(["bash"], input=script, capture_output=True, text=True)
    assert done.stdout.split() == offered


def test_the_folder_of_runs_ignores_itself_and_no_other_does(tmp_path, monkeypatch):
    repo = Repository(tmp_path)
    monkeypatch.chdir(tmp_path)
    for path in (default_path("run"), tmp_path / "mine/kept.jsonl"):
        with ResultsWriter(path) as writer:
            writer.start_run({})
    assert repo.git("status", "--porcelain") == "?? mine/"


def test_the_time_left_covers_a_search_that_follows_the_steps(monkeypatch, capsys):
    now = [0.0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: now[0])
    with progress.progress(2, then_seconds=60) as advance:
        for _ in range(3):
            now[0] += 10
            advance("trying")
    assert re.findall(r"about (\d+) s left", capsys.readouterr().err) == ["70", "60", "50"]
