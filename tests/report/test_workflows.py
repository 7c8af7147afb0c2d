"""The example workflows: their syntax, their flags, and the nightly's scripts with a real git."""

import importlib
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.helpers import ROOT, TINY, user_environment
from tests.results.records import GPU, row, write
from tests.revisions.repository import Repository, helper, kernel
from tritonbench_attn.cli.parser import Parser

FOLDER = ROOT / "examples/workflows"
WORKFLOWS = sorted(FOLDER.glob("*.yml"))
PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}"


@pytest.mark.exhaustive
def test_actionlint_accepts_them():
    assert shutil.which("actionlint"), "needs actionlint on PATH (conda-forge has it)"
    assert len(WORKFLOWS) == 3
    done = subprocess.run(["actionlint", *WORKFLOWS], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("path", WORKFLOWS, ids=lambda path: path.stem)
def test_their_flags_exist(path):
    text = path.read_text()
    for name, value in yaml.safe_load(text)["env"].items():
        text = text.replace(f'"${{{name.lower()}[@]}}"', str(value))
    commands = re.findall(r'tritonbench-attn"? (\w+) ([^>|\n]*)', text)
    assert len(commands) >= 2
    for name, flags in commands:
        parser = Parser(name)
        importlib.import_module(f"tritonbench_attn.cli.{name}").add_arguments(parser)
        parser.parse(shlex.split(flags))


@pytest.mark.exhaustive
def test_a_pull_request_is_held_against_its_base(tmp_path):
    workflow = yaml.safe_load((FOLDER / "accuracy-gate.yml").read_text())
    scripts = {step.get("name"): step.get("run") for step in workflow["jobs"]["check"]["steps"]}
    repo, summary = Repository(tmp_path), tmp_path / "summary.md"
    variables = user_environment(
        PATH=PATH, GITHUB_STEP_SUMMARY=str(summary), KERNEL="k.py:attention", CASES=TINY
    )

    def push(files):
        repo.commit(files, "a change")
        script = ["bash", "-ec", scripts["Compare with the base"]]
        return subprocess.run(script, cwd=repo.folder, env=variables).returncode

    repo.commit({"helper.py": helper()}, "the base")
    assert push({"k.py": kernel()}) == 0 and not summary.exists()
    assert push({"helper.py": helper(factor=2)}) == 1
    assert summary.read_text().startswith("**Against HEAD^: 1 less accurate")


@pytest.mark.exhaustive
def test_the_nightly_keeps_its_baseline_until_one_is_accepted(tmp_path):
    workflow = yaml.safe_load((FOLDER / "nightly-sweep.yml").read_text())
    scripts = {step.get("name"): step.get("run") for step in workflow["jobs"]["compare"]["steps"]}
    setup = "git init -q code && cd code && touch kernel.py && git add . && "
    setup += "git -c user.name=a -c user.email=a@example.com commit -qm code"
    subprocess.run(["bash", "-ec", setup], cwd=tmp_path, check=True)

    def night(number, ms, accept="", spread=0.002):
        clone = tmp_path / f"night{number}"
        subprocess.run(["git", "clone", "-q", tmp_path / "code", clone], check=True)
        write(
            clone / "tonight.jsonl",
            [row(ms=ms, spread=spread)],
            GPU | {"git_commit": f"commit{number}"},
        )
        variables = os.environ | {
            "PATH": PATH,
            "GITHUB_STEP_SUMMARY": str(clone / "summary.md"),
            "GITHUB_RUN_ID": str(number),
            "MEASURED": "success",
            "ACCEPT": accept,
        }
        names = ["Fetch earlier results", "Compare", "Keep the results"] + ["Report"] * (
            number == 4
        )
        codes = {
            name: subprocess.run(
                ["bash", "-ec", scripts[name]], cwd=clone, env=variables
            ).returncode
            for name in names
        }
        return [name for name, code in codes.items() if code]

    assert night(0, 1.0) == []
    assert night(1, 1.04) == []
    assert night(2, 1.08) == ["Compare"]
    assert night(3, 1.08, accept="true") == []
    assert night(4, 1.08) == []
    assert "commit2" in (tmp_path / "night4/site/index.html").read_text()
    assert not (tmp_path / "night4/history/kernel.py").exists()
    assert night(5, 1.3, spread=0.5) == ["Compare"]
    assert (tmp_path / "night5/summary.md").read_text().startswith("## Undecided")
