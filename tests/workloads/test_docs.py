"""The examples of docs/guides/workloads.md work as printed."""

import re
import runpy

import pytest

from tests.helpers import ROOT
from tests.workloads.common import problems
from tritonbench_attn.workloads.operator import OPERATORS

PAGE = (ROOT / "docs/guides/workloads.md").read_text()
BLOCKS = re.findall(r"```\w[^\n]*\n(.*?)```", PAGE, re.DOTALL)


@pytest.mark.parametrize(
    ("mark", "file", "flags", "count"),
    [
        ("def dilated", "mods.py", "--op flex_attention --causal --mask-mod mods.py:dilated", 1),
        ("def video_attention", "plugin.py", "--op video_attention", 1),
        ("label,batch", "shapes.csv", "--shapes shapes.csv", 3),
        ("description:", "suite.yaml", "--suite suite.yaml", 5),
        ("with capture(", "record.py", "--inputs calls.safetensors", 2),
    ],
)
def test_an_example_file(tmp_path, monkeypatch, mark, file, flags, count):
    monkeypatch.chdir(tmp_path)
    (block,) = [block for block in BLOCKS if mark in block]
    (tmp_path / file).write_text(block)
    try:
        if file.endswith(".py"):
            runpy.run_path(file)
        assert len(problems(flags)) == count
    finally:
        OPERATORS.pop("video_attention", None)
