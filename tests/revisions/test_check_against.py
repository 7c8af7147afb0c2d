"""`check --against`: only a new failure fails."""

import json
from pathlib import Path

import pytest

from tests.gate import edited
from tests.revisions.repository import Repository

pytestmark = [pytest.mark.slow, pytest.mark.integration]


def against(folder, before, now, flags="--probe head_dims --dtype bf16"):
    Repository(folder).commit({"k.py": before})
    (folder / "k.py").write_text(now)
    done = edited.check(folder, f"{flags} --against HEAD --format json")
    found = json.loads(done.stdout)
    since = found["kernels"][0]["against"]
    return done.code, [name for name in ("new", "known", "fixed") if since[name]], found


@pytest.mark.parametrize(
    ("before", "now", "code", "kinds"),
    [
        (["wide", "raise"], ["wide"], 0, ["known", "fixed"]),
        (["wide"], ["wide", "raise"], 1, ["new", "known"]),
        (["dq"], ["dq", "wide"], 1, ["new"]),  # the same trials, but now the output is wrong too
        (["crash"], ["crash"], 0, ["known"]),
    ],
)
def test_failures_are_sorted(tmp_path, before, now, code, kinds):
    *result, found = against(tmp_path, edited.source(*before), edited.source(*now))
    assert result == [code, kinds]
    assert bool(found["causes"]) == ("new" in kinds)
    assert bool(found["known_causes"]) == ("known" in kinds)


def test_a_new_claim_changes_the_generated_trials_and_a_known_fault_stays_known(tmp_path):
    now = edited.source("wide")
    before = now.replace("q, k, v, *, scale=None):", "q, k, v):\n    scale = None")
    flags = "--probe combinations --level quick"
    _, _, found = against(tmp_path, before, now, flags)
    assert found["kernels"][0]["against"]["known"]
    # The old kernel took no scale, so it vouches for no failure that has one.
    rows = [json.loads(line) for line in Path(found["results"]).read_text().splitlines()]
    failures = [row for row in rows if (row.get("accuracy") or {}).get("verdict") == "fail"]
    assert all(bool(row["waived"]) == (row["case"].get("scale") is None) for row in failures)


def test_the_report_names_what_is_known(tmp_path):
    Repository(tmp_path).commit({"k.py": edited.source("wide")})
    done = edited.check(tmp_path, "--probe head_dims --dtype bf16 --against HEAD")
    assert done.code == 0 and "failures against HEAD: 0 new" in done.stdout
    assert "KNOWN at HEAD" in done.stdout
