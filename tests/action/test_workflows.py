"""actionlint accepts the Action and the example workflows."""

import shutil
import subprocess

import pytest
import yaml

from tests.action.runner import ACTION
from tests.helpers import ROOT
from tests.revisions.repository import Repository

WORKFLOWS = sorted(ROOT.glob("examples/workflows/*.yml"))


def steps_as_a_workflow():
    """actionlint reads an action's inputs, but its steps only if they are a workflow's."""
    inputs = {name: {"type": "string"} for name in ACTION["inputs"]}
    outputs = {name: output["value"] for name, output in ACTION["outputs"].items()}
    job = {"runs-on": "ubuntu-latest", "outputs": outputs, "steps": ACTION["runs"]["steps"]}
    return yaml.safe_dump({"on": {"workflow_call": {"inputs": inputs}}, "jobs": {"steps": job}})


@pytest.mark.exhaustive
def test_actionlint_accepts_them(tmp_path):
    assert shutil.which("actionlint"), "needs actionlint on PATH (conda-forge has it)"
    files = {"action.yml": (ROOT / "action.yml").read_text()}
    files[".github/workflows/steps.yml"] = steps_as_a_workflow()
    for path in WORKFLOWS:
        local = path.read_text().replace("OWNER/tritonbench-attn@REF", "./")
        files[f".github/workflows/{path.name}"] = local
    Repository(tmp_path).write(files)
    done = subprocess.run(["actionlint"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_pull_request_needs_nothing_that_a_fork_lacks():
    workflow = (ROOT / "examples/workflows/accuracy-gate.yml").read_text()
    assert yaml.safe_load(workflow)["permissions"] == {"contents": "read"}
    for text in (workflow, (ROOT / "action.yml").read_text()):
        assert not any(word in text for word in ("vars.", "secrets.", "token"))


def test_no_input_is_pasted_into_a_script():
    assert not any("${{" in step.get("run", "") for step in ACTION["runs"]["steps"])
