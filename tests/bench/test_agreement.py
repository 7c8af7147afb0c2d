"""`run` and `check` give one answer, over modes, features and faults."""

import dataclasses
import json
from collections import defaultdict
from pathlib import Path

import pytest

from tests.families.softmax.random_cases import random_case
from tritonbench_attn.bench.run import run
from tritonbench_attn.config import CheckConfig, RunConfig
from tritonbench_attn.gate.check import check
from tritonbench_attn.problem import Mode
from tritonbench_attn.workloads.workload import Workload

pytestmark = pytest.mark.slow


def answer(row):
    """An exception gives a row of `run` no verdict, and is a failure to the gate."""
    return "fail" if row.status == "error" else row.verdict or row.status


@pytest.mark.integration
def test_they_agree_on_every_backend_case_and_mode(tmp_path):
    cases = [
        dataclasses.replace(
            random_case(seed), deterministic=seed % 2 == 0, dropout=0.2 * (seed > 2)
        )
        for seed in range(5)
    ]
    workload = Workload(cases=tuple(json.dumps(c.to_dict()) for c in cases), modes=tuple(Mode))
    plugin = str(Path(__file__).with_name("agreeing.py"))
    shared = {"workload": workload, "plugins": (plugin,), "device": "cpu"}

    # Its first trial of a case is the one on run's values.
    gated = check(CheckConfig(**shared, probes=("cases",), trial=1, shrink=False))
    checked = {(r.backend, r.case_id, r.mode): answer(r) for each in gated for r in each.rows}
    backends = tuple(dict.fromkeys(backend for backend, *_ in checked))
    rows = run(RunConfig(**shared, only=backends, warmup=0, rep=0, save=tmp_path / "r.jsonl")).rows
    assert {(row.backend, row.case_id, row.mode): answer(row) for row in rows} == checked
    assert len(checked) == len(backends) * len(cases) * len(Mode)

    seen = defaultdict(set)
    for (backend, *_), word in checked.items():
        seen[backend].add(word)
    assert seen.pop("sound") <= {"pass", "imprecise"}
    assert "skipped" in seen.pop("declines_sinks")
    assert seen["remembers_its_answer"] == {"fail"}
    assert all("fail" in words for words in seen.values()), seen
