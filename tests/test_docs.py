"""The manual's commands, outputs, links and generated tables are right."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests import manual
from tests.helpers import FORKING, ROOT, user_environment
from tritonbench_attn.families.softmax.backend import KEYWORDS

FOLDERS = ("docs", "benchmarks", "examples", "operators")
PAGES = [*ROOT.glob("*.md"), *(page for name in FOLDERS for page in (ROOT / name).rglob("*.md"))]
TUTORIAL = ROOT / "docs/tutorial.md"  # tests/install/ follows it, with an installed wheel


def pages(containing="", but=None):
    chosen = (page for page in sorted(PAGES) if containing in page.read_text() and page != but)
    return [pytest.param(page, id=str(page.relative_to(ROOT))) for page in chosen]


@pytest.mark.slow
@pytest.mark.integration
@pytest.mark.parametrize("page", pages("```sh", but=TUTORIAL))
def test_commands_do_what_the_page_says(page, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    program = tmp_path / ".bin/tritonbench-attn"
    program.parent.mkdir()
    program.write_text(f'#!/bin/sh\nexec {shlex.join(FORKING)} "$@"\n')
    program.chmod(0o755)
    manual.follow(page, tmp_path, program.parent, Path(sys.executable).parent)


def test_the_tutorial_shows_the_files_in_examples():
    assert (ROOT / "examples/tutorial/attention.py").read_text() in TUTORIAL.read_text()
    workflow = (ROOT / "examples/workflows/accuracy-gate.yml").read_text()
    assert workflow[workflow.index("name:") :] in TUTORIAL.read_text()


@pytest.mark.slow
def test_the_generated_tables_are_current():
    command = [sys.executable, "-m", "scripts.reference", "--check"]
    subprocess.run(command, cwd=ROOT, env=user_environment(), check=True)


def test_every_keyword_is_described():
    page = (ROOT / "docs/reference/kernels.md").read_text()
    table = page[page.index("### Keywords") : page.index("### Features")]
    assert set(KEYWORDS) <= set(re.findall(r"`(\w+)`", table))


@pytest.mark.parametrize("page", pages())
def test_links_lead_somewhere(page):
    text = manual.BLOCK.sub("", page.read_text())
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.parametrize("page", pages("make "))
def test_make_targets_exist(page):
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"(?:`|^\$ )make ([\w-]+)", page.read_text(), re.M)) <= set(targets)
