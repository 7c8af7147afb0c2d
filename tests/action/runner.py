"""Runs the steps of action.yml as GitHub's runner would, against local repositories."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import yaml

from tests.helpers import ROOT, user_environment

ACTION = yaml.safe_load((ROOT / "action.yml").read_text())


@dataclass
class Ended:
    code: int
    log: str
    summary: str
    outputs: dict


def checkout(origin, ref, folder):
    """As actions/checkout leaves it: one commit, and no branch."""
    folder.mkdir(parents=True)
    script = 'git init -q && git remote add origin "$0" && git fetch -q --depth=1 origin "$1"'
    script += " && git checkout -q --detach FETCH_HEAD"
    subprocess.run(["bash", "-ec", script, f"file://{origin}", ref], cwd=folder, check=True)
    return folder


def run_action(workspace, event=None, *, artifact=None, python=None, number=1, **inputs):
    """There is no token, secret or variable. Without its own `python`, nothing is installed."""
    temp = workspace.parent / f"temp-{workspace.name}"
    temp.mkdir()
    (temp / "event.json").write_text(json.dumps(event or {}))
    (temp / "summary").touch()
    given = {name.replace("_", "-"): value for name, value in inputs.items()}
    defaults = {name: declared["default"] for name, declared in ACTION["inputs"].items()}
    assert given.keys() <= defaults.keys()
    context = {f"inputs.{name}": value for name, value in (defaults | given).items()}
    context["runner.temp"] = str(temp)
    variables = user_environment(
        PATH=f"{Path(python or sys.executable).parent}:{os.environ['PATH']}",
        RUNNER_TEMP=str(temp),
        GITHUB_ACTION_PATH=str(ROOT),
        GITHUB_EVENT_PATH=str(temp / "event.json"),
        GITHUB_STEP_SUMMARY=str(temp / "summary"),
        GITHUB_OUTPUT=str(temp / "output"),
        GITHUB_RUN_ID=str(number),
        GITHUB_RUN_ATTEMPT="1",
        GITHUB_SHA="abc",
    )

    def filled(text):
        return re.sub(r"\$\{\{ (.*?) \}\}", lambda found: context.get(found[1], ""), text)

    code, log = 0, ""
    for step in ACTION["runs"]["steps"]:
        if "download-artifact" in step.get("uses", "") and artifact:
            shutil.copytree(artifact, filled(step["with"]["path"]), dirs_exist_ok=True)
        if "run" not in step or code or (step["name"] == "Install" and not python):
            continue
        (temp / "output").write_text("")
        done = subprocess.run(
            ["bash", "-eo", "pipefail", "-c", step["run"]],
            cwd=workspace / filled(step.get("working-directory", ".")),
            env=variables | {name: filled(text) for name, text in step.get("env", {}).items()},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        code, log = done.returncode, log + done.stdout
        for line in (temp / "output").read_text().splitlines():
            name, _, value = line.partition("=")
            context[f"steps.{step['id']}.outputs.{name}"] = value
    outputs = {name: filled(output["value"]) for name, output in ACTION["outputs"].items()}
    return Ended(code, log, (temp / "summary").read_text(), outputs)
