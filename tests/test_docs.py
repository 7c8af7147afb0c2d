"""The manual's commands work.

Every `sh` block of a page runs, in order, in one empty folder, after each block that has a
`title="FILE"` has been saved as that file. A command that cannot run here is in a `console` block.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT, user_environment

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r'^```(\w+)(?: title="([^"]+)")?\n(.*?)^```$', re.MULTILINE | re.DOTALL)


def pages(containing=""):
    return [pytest.param(page, id=page.name) for page in PAGES if containing in page.read_text()]


@pytest.mark.slow
@pytest.mark.integration
@pytest.mark.parametrize("page", pages("```sh\n"))
def test_commands_succeed(page, tmp_path):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for language, title, body in BLOCK.findall(page.read_text()):
        if title:
            (tmp_path / title).write_text(body)
        elif language == "sh":
            done = subprocess.run(
                ["bash", "-eo", "pipefail", "-c", body],
                cwd=tmp_path,
                env=user_environment(PATH=path),
                capture_output=True,
                text=True,
            )
            assert done.returncode == 0, f"{body}\n{done.stdout}\n{done.stderr}"
            assert "IMPRECISE" not in done.stdout  # an example must be one to follow


@pytest.mark.parametrize("page", pages())
def test_links_lead_somewhere(page):
    text = BLOCK.sub("", page.read_text())
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.parametrize("page", pages("make "))
def test_make_targets_exist(page):
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"(?:`|^\$? ?)make ([\w-]+)", page.read_text(), re.M)) <= set(targets)
