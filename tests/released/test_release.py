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


@pytest.mark.parametrize("name", ["results-schema-1", "check-schema-1"])
def test_stored_files_give_the_values_that_their_release_gave(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copy(FIXTURES / f"{name}.jsonl", tmp_path)
    assert main(["report", f"{name}.jsonl", "--format", "csv"]) == 0
    then = list(csv.DictReader(io.StringIO((FIXTURES / f"{name}.csv").read_text())))
    now = csv.DictReader(io.StringIO(capsys.readouterr().out))
    assert [{column: line[column] for column in then[0]} for line in now] == then
