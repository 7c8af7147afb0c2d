"""What users stored with a release still opens. Each fixture was written by that release."""

import csv
import io
import json
import shutil

import pytest

from tests.helpers import ROOT
from tritonbench_attn import Case
from tritonbench_attn.cli.main import main

FIXTURES = ROOT / "tests" / "fixtures"


def test_cases_keep_their_ids_and_their_stored_form():
    cases = json.loads((FIXTURES / "case-ids.json").read_text())
    assert len(cases) > 100
    for case_id, stored in cases.items():
        case = Case.from_dict(stored)
        assert (case.id, json.loads(json.dumps(case.to_dict()))) == (case_id, stored)


def as_its_release_stored_it(column, text):
    """Our own keys were once in `details`, where a list or a mapping was one string."""
    if column in ("autotuned", "undefined_loads"):
        return "; ".join(json.loads(text))
    if column == "levels":
        return "; ".join(f"{name}: {level}" for name, level in json.loads(text).items())
    return json.loads(text.lower()) if column in ("trial", "interpreted") else text


@pytest.mark.parametrize(
    "name", ["results-schema-1", "check-schema-1", "results-with-details", "check-with-details"]
)
def test_stored_files_give_the_values_that_their_release_gave(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copy(FIXTURES / f"{name}.jsonl", tmp_path)
    assert main(["report", f"{name}.jsonl", "--format", "csv"]) == 0
    old_lines = csv.DictReader(io.StringIO((FIXTURES / f"{name}.csv").read_text()))
    new_lines = csv.DictReader(io.StringIO(capsys.readouterr().out))
    for old, new in zip(old_lines, new_lines, strict=True):
        details = json.loads(old.pop("details") or "{}")
        assert {column: new[column] for column in old} == old
        moved = {key: as_its_release_stored_it(key, new[key]) for key in details if key in new}
        assert json.loads(new["details"] or "{}") | moved == details
