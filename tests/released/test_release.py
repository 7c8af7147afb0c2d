"""What was released keeps working. The fixtures were recorded from the commit in their name."""

import csv
import io
import json
import shutil

import pytest

from tests.helpers import ROOT
from tests.released.surface import surface
from tritonbench_attn import Case
from tritonbench_attn.cli.main import main

FIXTURES = ROOT / "tests" / "fixtures"
RELEASES = [json.loads(path.read_text()) for path in sorted(FIXTURES.glob("surface-*.json"))]


def flat(tree, path=()):
    if not isinstance(tree, dict):
        return {path: tree}
    return {k: v for name, part in tree.items() for k, v in flat(part, (*path, name)).items()}


@pytest.mark.parametrize("release", RELEASES)
def test_every_flag_and_parameter_is_still_there(release):
    then, now = flat(release["surface"]), flat(json.loads(json.dumps(surface())))
    # A flag that was only ever refused may come to work.
    refused = {path[:-1] for path, value in then.items() if value == "_Refuse"}
    then = {path: value for path, value in then.items() if path[:-1] not in refused}
    assert len(then) > 500
    assert {path: now.get(path, "gone") for path in then} == then


@pytest.mark.parametrize("release", RELEASES)
def test_cases_keep_their_ids_and_their_stored_form(release):
    for case_id, stored in release["cases"].items():
        case = Case.from_dict(stored)
        assert (case.id, json.loads(json.dumps(case.to_dict()))) == (case_id, stored)


@pytest.mark.parametrize("name", ["results-schema-1", "check-schema-1"])
def test_stored_files_give_the_same_columns_in_the_same_places(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copy(FIXTURES / f"{name}.jsonl", tmp_path)
    assert main(["report", f"{name}.jsonl", "--format", "csv"]) == 0
    then = list(csv.reader(io.StringIO((FIXTURES / f"{name}.csv").read_text())))
    now = csv.reader(io.StringIO(capsys.readouterr().out))
    assert [line[: len(then[0])] for line in now] == then
