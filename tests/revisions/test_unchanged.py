"""`--against` does not time a kernel that loads the same bytes, and times it in any doubt."""

import json
import os
import subprocess
import sys

import pytest

from tests.helpers import FAST, TINY, cli
from tests.revisions.repository import Repository, helper, kernel
from tritonbench_attn.process.protocol import Access, Touch
from tritonbench_attn.revisions.git import checked_out
from tritonbench_attn.revisions.unchanged import is_unchanged

# What a process touches while it runs this code, as a worker would note it.
WATCH = """
import json, sys
from tritonbench_attn.revisions.footprint import Footprint
footprint = Footprint()
with footprint.watching():
    open("k.py").close()
    exec(sys.argv[1], {"__name__": "mine"})
print(json.dumps([(touch.access.name, touch.path) for touch in footprint.take()]))
"""
FILES = {"k.py": "", "old.py": "", "README.md": "a", "tiles/a.json": "1", "fast.cu": "a"}
READ_TILES = "open('tiles/a.json').read()"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "edits", "expected"),
    [
        (READ_TILES, {}, True),
        (READ_TILES, {"README.md": "b", "docs/new.md": "", "other.json": "", "old.py": "1"}, True),
        ("import importlib.metadata as m; list(m.distributions())", {"new.md": ""}, True),
        (READ_TILES, {"tiles/a.json": "2"}, False),
        ("import os; os.path.exists('FAST')", {"FAST": ""}, False),
        ("import glob; glob.glob('tiles/*')", {"tiles/b.json": ""}, False),
        ("import os; os.path.isfile('README.md')", {"README.md": None}, False),
        ("import subprocess; subprocess.run(['true'])", {"README.md": "b"}, False),
        ("", {"fast.cu": "b"}, False),
        ("", {"weights.safetensors": ""}, False),
        ("", {"old.py": None}, False),
    ],
)
def test_only_what_cannot_matter_leaves_it_unchanged(tmp_path, code, edits, expected):
    repo = Repository(tmp_path)
    repo.commit(FILES)
    repo.commit(edits)
    variables = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    printed = subprocess.check_output(
        [sys.executable, "-c", WATCH, code], cwd=tmp_path, env=variables
    )
    touches = {Touch(Access[name], path) for name, path in json.loads(printed)}
    with checked_out(tmp_path.resolve(), "HEAD^") as revision:
        assert is_unchanged(touches, revision) == expected


def test_a_link_that_leads_elsewhere_is_a_change(tmp_path):
    repo = Repository(tmp_path)
    (tmp_path / "current").symlink_to("v1")
    repo.commit({"v1/k.py": "1", "v2/k.py": "2"})
    (tmp_path / "current").unlink()
    (tmp_path / "current").symlink_to("v2")
    with checked_out(tmp_path.resolve(), "HEAD") as revision:
        assert not is_unchanged({Touch(Access.READ, str(tmp_path / "v2/k.py"))}, revision)


LATE = kernel(lasts="json.load(open('tiles.json'))").replace("import time", "import json, time")
FLAGS = f"--kernel k.py:attention {TINY} {FAST} --against HEAD"


@pytest.mark.slow
@pytest.mark.integration
def test_an_edit_to_the_readme_is_checked_once_and_not_timed(tmp_path):
    repo = Repository(tmp_path)
    repo.commit({"k.py": kernel(), "helper.py": helper(), "README.md": "a"})
    repo.write({"README.md": "b"})
    done = cli(FLAGS, tmp_path, save=True)
    assert done.code == 0 and done.stdout.startswith("PASS: all that the kernel loads is the same")
    (row,) = done.rows
    assert (row["accuracy"]["verdict"], row["latency_ms"]) == ("pass", None)


@pytest.mark.slow
@pytest.mark.integration
def test_tile_sizes_that_are_read_at_the_first_call_are_a_change(tmp_path):
    repo = Repository(tmp_path)
    repo.commit({"k.py": LATE, "helper.py": helper(), "tiles.json": "0.002"})
    repo.write({"tiles.json": "0.006"})
    done = cli(FLAGS.replace(FAST, ""), tmp_path, save=True)
    assert done.code == 1 and done.stdout.startswith("FAIL: attention is slower than at HEAD")
