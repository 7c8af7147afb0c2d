"""The package works when installed from a wheel, an sdist or git, outside the checkout.

Each new environment borrows this one's dependencies, as torch alone is several GB.
"""

import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests import manual
from tests.helpers import ROOT, user_environment

pytestmark = pytest.mark.exhaustive
KERNEL = """
import torch
def attention(q, k, v):
    wide = [t.double() for t in (q, k, v)]
    return torch.nn.functional.scaled_dot_product_attention(*wide, enable_gqa=True).to(q.dtype)
"""


def succeed(*command, cwd):
    done = subprocess.run(command, cwd=cwd, env=user_environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """From the last commit, so that a file that was never added is noticed."""
    folder = tmp_path_factory.mktemp("sources")
    succeed("git", "clone", "--quiet", ROOT, "clone", cwd=folder)
    succeed(sys.executable, "-m", "build", "--outdir", ".", "clone", cwd=folder)
    (wheel,), (sdist,) = folder.glob("*.whl"), folder.glob("*.tar.gz")
    return {"wheel": wheel, "sdist": sdist, "git": f"git+file://{folder}/clone"}


def new_environment(folder, source, without=()):
    venv.create(folder / "env")
    python = folder / "env/bin/python"
    install = [sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", source]
    succeed(*install, cwd=folder)
    (site,) = folder.glob("env/lib/*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        is_left_out = "tritonbench" in entry.name or entry.name.startswith(tuple(without))
        if not is_left_out and not (site / entry.name).exists():
            os.symlink(entry, site / entry.name)
    (folder / "k.py").write_text(KERNEL)
    return folder / "env/bin/tritonbench-attn"


def test_the_tutorial_works_from_a_wheel(sources, tmp_path):
    program = new_environment(tmp_path, sources["wheel"])
    (tmp_path / "tutorial").mkdir()
    manual.follow(ROOT / "docs/tutorial.md", tmp_path / "tutorial", program.parent)


def use(program, folder):
    """Uses the files that a package could leave out. Returns what `list` printed."""
    flags = "--suite smoke --only aten,linear_eager --rep 1 --plot report.html"
    assert succeed(program, *flags.split(), cwd=folder).startswith("PASS")
    gate = "check --kernel k.py:attention --level quick"
    assert succeed(program, *gate.split(), cwd=folder).startswith("PASS")
    return succeed(program, "list", cwd=folder)


@pytest.mark.parametrize("kind", ["sdist", "git"])
def test_run_check_list_and_a_suite_work(sources, kind, tmp_path):
    program = new_environment(tmp_path, sources[kind])
    assert "triton_flash" in use(program, tmp_path)


def test_everything_else_works_without_triton(sources, tmp_path):
    program = new_environment(tmp_path, sources["wheel"], without=["triton"])
    assert "pip install triton" in " ".join(use(program, tmp_path).split())
