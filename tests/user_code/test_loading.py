"""Loading a user's files."""

import sys

import pytest

from tritonbench_attn.errors import UsageError
from tritonbench_attn.user_code.loading import function_source, load_module


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes files into the current folder, and forgets the modules that they became."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write_files(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)

    yield write_files
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.mark.parametrize("location", ["mine.py", "mine"])
@pytest.mark.parametrize(
    ("own", "helper", "cause", "place"),
    [
        ("import absent_one", "", "ModuleNotFoundError", "mine.py:2: import absent_one"),
        ("def f(:", "", "SyntaxError", "mine.py:2: def f(:"),
        ("raise SystemExit(1)", "", "SystemExit", "mine.py:2: raise SystemExit(1)"),
        ("json.loads('{')", "", "JSONDecodeError", "mine.py:2: json.loads('{')"),
        ("import yaml; yaml.safe_load('{')", "", "ParserError", "mine.py:2: import yaml;"),
        ("eval('1 +')", "", "SyntaxError", "mine.py:2: eval('1 +')"),
        ("import its_helper", "\n\nx = 1 / 0", "ZeroDivisionError", "its_helper.py:3: x = 1 / 0"),
        ("import its_helper", "x = 1\n  y = 2", "IndentationError", "its_helper.py:2: y = 2"),
    ],
)
def test_an_import_error_names_the_users_line(write, location, own, helper, cause, place):
    write({"mine.py": f"import json\n{own}\n", "its_helper.py": helper})
    with pytest.raises(UsageError) as raised:
        load_module(location)
    message = str(raised.value)
    assert cause in message and f", at {place}" in message and "\n" not in message


def test_an_import_error_within_a_package_names_its_line(write):
    write({"pkg/__init__.py": "", "pkg/k.py": "from . import b", "pkg/b.py": "import absent_one"})
    with pytest.raises(UsageError, match=r"at pkg/b\.py:1: import absent_one"):
        load_module("pkg/k.py")


def test_a_missing_file_has_no_line(write):
    with pytest.raises(UsageError, match=r"no such file$"):
        load_module("absent.py")


@pytest.mark.parametrize(
    ("file", "statement", "helper"),
    [
        ("mods.py", "from sizes import WIDTH", "sizes.py"),
        ("mods.py", "import middle", "sizes.py"),
        ("mods.py", "from pkg import sizes", "pkg/sizes.py"),
        ("pkg/mods.py", "from .sizes import WIDTH", "pkg/sizes.py"),
    ],
)
def test_editing_what_a_mask_imports_changes_its_case(write, file, statement, helper):
    write({file: f"{statement}\ndef keep(b, h, row, key): ...", helper: "WIDTH = 1"})
    write({"middle.py": "import sizes, middle", "pkg/__init__.py": "", "unrelated.py": ""})
    before = function_source(f"{file}:keep")
    write({"unrelated.py": "WIDTH = 2"})
    assert function_source(f"{file}:keep") == before
    write({helper: "WIDTH = 2"})
    assert function_source(f"{file}:keep") != before
