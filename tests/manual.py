"""Follows a page of the manual as its reader would, in one empty folder.

- A block with `title="FILE"` is saved as that file, or for a `diff`, applied to it.
- An `sh` block is run. It must exit 0, or as its `exit=N` says.
- A `text` block that follows one holds lines of its output, in order, with `...` for the others.

A command that cannot run here is in a `console` block.
"""

import os
import re
import subprocess

from tests.helpers import user_environment

BLOCK = re.compile(r"^```(\w+)([^\n]*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
_AUTHOR = {
    f"GIT_{who}_{part}": "reader@example.com"
    for who in ("AUTHOR", "COMMITTER")
    for part in ("NAME", "EMAIL")
}


def follow(page, folder, *programs):
    """`programs` are the folders that hold tritonbench-attn and its Python."""
    path = os.pathsep.join([*map(str, programs), os.environ["PATH"]])
    variables = user_environment(PATH=path, **_AUTHOR)
    printed = None
    for language, options, body in BLOCK.findall(page.read_text()):
        if title := re.search('title="(.*?)"', options):
            _save(folder / title[1], body, is_diff=language == "diff")
        elif language == "text" and printed is not None:
            _require_lines(body, printed)
        printed = _run(body, options, folder, variables) if language == "sh" else None


def _save(file, body, *, is_diff):
    if is_diff:
        old, new = (
            "".join(line[1:] for line in body.splitlines(True) if line[0] != other)
            for other in "+-"
        )
        assert file.read_text().count(old) == 1, old
        body = file.read_text().replace(old, new)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(body)


def _run(script, options, folder, variables):
    command = ["bash", "-eo", "pipefail", "-c", script]
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    expected = int(options.partition("exit=")[2] or 0)
    assert done.returncode == expected, f"{script}\n{done.stdout}\n{done.stderr}"
    assert expected or "IMPRECISE" not in done.stdout  # an example must be one to follow
    return done.stdout


def _require_lines(shown, printed):
    left = (line.split() for line in printed.splitlines())  # a table's widths follow its times
    for line in shown.splitlines():
        assert line == "..." or line.split() in left, f"{line!r} is not in:\n{printed}"
