"""Whatever stands in any field of any line, a file is refused by its line, or can be reported."""

import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.results.records import GPU, row
from tritonbench_attn.errors import UsageError
from tritonbench_attn.report.formats import FORMATS, ReportRequest
from tritonbench_attn.report.overview import Overview
from tritonbench_attn.results import records
from tritonbench_attn.results.reader import read_runs
from tritonbench_attn.revisions.compare import compare

CLOCKS = {"sm_mhz": 1, "max_sm_mhz": 2, "memory_mhz": 3, "throttled_by": ["power"]}
ENVIRONMENT = GPU | {
    "device": "cuda:0", "device_type": "cuda", "virtual": "sm_90", "driver": "1", "python": "3",
    "exclusive": False, "platform": "Linux", "cpu_threads": 2, "versions": {"torch": "2"},
    "git_commit": "abc", "git_dirty": False, "git_subject": "a", "roots": ["/a"],
    "defaults": {"file": "/a/pyproject.toml", "flags": ["--strict"]}, "clocks": CLOCKS,
    "peaks": {"source": "measured", "tflops": {"bf16": 1.5}, "gbps": 1.5},
}  # fmt: skip
CASE = row().case.to_dict() | {"label": "a", "kv_lens": [8] * row().case.batch, "page_size": 16}
TENSOR = {
    "verdict": "fail", "budget_used": 1.5, "eager_budget_used": 0.5, "relative_error": 0.5,
    "worst": {"head": 1, "found": 1.5},
}  # fmt: skip
ACCURACY = {
    "verdict": "fail", "summary": "a", "checked": "all heads", "is_whole": True,
    "tensors": {"out": TENSOR}, "explanation": "a",
    "error_map": {"tensor": "out", "position_name": "row", "length": 2, "step": 1, "heads": 1,
                  "heads_over_budget": 1, "lines": [{"sequence": 0, "head": 0, "marks": ".#"}]},
    "smallest": {"case": row().case.to_dict(), "repro": "a"},
}  # fmt: skip
ROW = row().to_dict() | {
    "case": CASE, "stop": "raised", "reason": "a", "probe": "heads", "device": "cuda:0",
    "flops": 1.5, "bytes": 1.5, "latency_ci_ms": [0.5, 1.5], "samples_ms": [1.5], "noisy": False,
    "baseline": "aten", "speedup": 1.5, "speedup_ci": [0.5, 2.5], "accuracy": ACCURACY,
    "timer": "events", "cache": "cold", "host_ms": 1.5, "wall_ms": 1.5, "compile_ms": 1.5,
    "peak_memory_bytes": 1, "host_memory_bytes": 1, "repeatable": True, "trace": "a",
    "roofline_ms": 0.5, "kernels": ["a"], "details": {}, "clocks": CLOCKS, "warnings": ["a"],
    "repro": "a", "answer_digest": "a", "autotuned": ["k:B=1"], "left_out": {"k:B=2": "a"},
    "same_configs": ["k:B=3"],
    "unchecked": "a", "trial": 1, "levels": {"a": "b"}, "declined": "backward",
    "undefined_loads": ["k.py:1"], "exception": "a", "raised_at": "k.py:1", "waived": "a",
    "steered_to": "k.py:1", "raced_at": "k.py:1",
}  # fmt: skip
HEADER = {
    "kind": "run", "schema": 1, "started": "2026-01-01T00:00:00Z", "has_end_line": True,
    "command": ["run"], "environment": ENVIRONMENT, "method": {}, "sweep": "a", "shard": [1, 2],
    "planned_rows": 2, "definitions": {"sdpa": "k.py:1"},
    "against": {"revision": "a", "commit": "a", "threshold": 5.5, "olds": {"aten": "aten@a"}},
}  # fmt: skip
COVERAGE = {
    "kind": "coverage", "backend": "sdpa", "required": True, "checked": 1, "declined": 0,
    "out_of_memory": 0, "backward_checked": 1, "backward_missed": 0, "not_run": ["a"],
    "unclaimed": ["a"], "shortfall": "a", "pairs": [1, 2], "triples": [1, 2], "slip": "a",
    "never_ran": [{"file": "k.py", "first": 1, "last": 2}],
    "skipped_probes": ["a"],
    "causes": [{"description": "a", "failures": 1, "repro": "a", "dump": "a"}],
    "level": "quick", "is_strict": True, "has_every_probe": True,
    "against": {"revision": "a", "new": 1, "known": 1, "fixed": 1, "fixed_probes": ["a"],
                "no_longer_checked": 1, "is_unchanged": False},
    "waivers": [{"scope": "a", "reason": "a", "trials": 1, "failures": 1}],
}  # fmt: skip
LINES = [
    HEADER,
    {"kind": "code", "code": {"sdpa": {"the file": "a"}}},
    ROW,
    row("aten", baseline="aten", speedup=1.0).to_dict(),
    COVERAGE,
    {"kind": "resume", "started": "2026-01-02T00:00:00Z", "sweep": "a", "planned_rows": 2},
    {"kind": "end", "finished": "2026-01-03T00:00:00Z", "edited": ["a"], "is_unchanged": False,
     "notes": ["a"], "complaints": [{"exit_code": 1, "text": "a", "advice": "a"}]},
]  # fmt: skip


def places(value, path):
    """Yields the path to every value inside this one, and that value."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*path, key), value[key]
            yield from places(value[key], (*path, key))


PLACES = {path: value for n, line in enumerate(LINES) for path, value in places(line, (n,))}
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=3,
)


def read_with(folder, path, value):
    lines = json.loads(json.dumps(LINES))
    holder = lines
    for key in path[:-1]:
        holder = holder[key]
    holder[path[-1]] = value
    (folder / "r.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return read_runs(folder / "r.jsonl")


def test_the_lines_here_have_every_field_that_is_declared(tmp_path):
    assert None not in ROW.values()
    for stored, record in [
        (HEADER, records.Header),
        (ENVIRONMENT, records.Environment),
        (COVERAGE, records.Coverage),
        (ACCURACY, records.Accuracy),
        (TENSOR, records.TensorAccuracy),
    ]:
        assert stored.keys() - {"kind"} == record.__annotations__.keys()
    assert len(read_with(tmp_path, (0, "schema"), 1)[0].rows) == 2


@pytest.mark.slow
def test_a_value_of_another_type_is_refused_by_its_line(tmp_path):
    accepted = []
    for path, right in PLACES.items():
        for wrong in (True, 3.5, "3", [[3]], {"a": {"b": [3]}}):
            is_same_type = type(wrong) is type(right) or {type(wrong), type(right)} == {int, float}
            if right is None or is_same_type:
                continue
            try:
                read_with(tmp_path, path, wrong)
                accepted.append((path, wrong))
            except UsageError as error:
                assert f"r.jsonl, line {path[0] + 1}: " in str(error)
    assert accepted == []


@pytest.mark.slow
@settings(
    max_examples=400, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(path=st.sampled_from(list(PLACES)), value=JSON)
def test_any_value_is_refused_or_can_be_reported(tmp_path, path, value):
    try:
        runs = read_with(tmp_path, path, value)
    except UsageError as error:
        assert "r.jsonl, line" in str(error)
        return
    for name in FORMATS.keys() - {"png", "svg"}:
        assert FORMATS[name](ReportRequest(Overview(runs))).encode(errors="replace")
    assert not compare(runs, runs).regressions
