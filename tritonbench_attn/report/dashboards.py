"""Exports for dashboards: Bencher, github-action-benchmark and PyTorch's HUD."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tritonbench_attn.errors import UsageError
from tritonbench_attn.report.text import hardware, number, one_line
from tritonbench_attn.results.ranking import latency_interval
from tritonbench_attn.results.records import Environment
from tritonbench_attn.results.repeats import combine, probe_of
from tritonbench_attn.results.row import Row
from tritonbench_attn.results.runs import Revision, device_of, versions_of

_NS_PER_MS = 1e6  # Bencher's built-in `latency` measure is in nanoseconds


@dataclass(frozen=True)
class Entry:
    """A row with its repeats combined, under the name by which a dashboard knows it."""

    name: str  # dashboards keep history by this name, so its form must not change
    row: Row
    environment: Environment
    is_finished: bool  # its run


def entries(revisions: Sequence[Revision]) -> list[Entry]:
    has_many_devices = len({device_of(revision.environment) for revision in revisions}) > 1
    found = []
    for revision in revisions:
        is_named = has_many_devices or revision.environment.get("virtual")
        device = device_of(revision.environment) if is_named else None
        for row in combine(revision.rows):
            parts = (device, row.op, row.mode, row.case_id, row.backend, probe_of(row))
            name = one_line("/".join(filter(None, parts)))
            found.append(Entry(name, row, revision.environment, revision.is_finished))
    return found


def timed_entries(revisions: Sequence[Revision]) -> list[tuple[Entry, float]]:
    """Pairs each entry with its latency in ms. It leaves failures out: 0 would be a record."""
    timed = [
        (entry, entry.row.latency_ms)
        for entry in entries(revisions)
        if entry.row.has_valid_time and entry.row.latency_ms is not None
    ]
    if not timed:
        raise UsageError("there is nothing to export: no row has both a time and a right answer")
    return timed


def render_bencher(revisions: Sequence[Revision]) -> str:
    """Writes Bencher Metric Format, for `bencher run --adapter json`."""
    benchmarks = {}
    for entry, latency_ms in timed_entries(revisions):
        times = {"value": latency_ms}
        if interval := latency_interval(entry.row):
            times["lower_value"], times["upper_value"] = interval
        benchmarks[entry.name] = {"latency": {key: ms * _NS_PER_MS for key, ms in times.items()}}
    return json.dumps(benchmarks, indent=1) + "\n"


def render_github_benchmark(revisions: Sequence[Revision]) -> str:
    """Writes the input of github-action-benchmark's `customSmallerIsBetter`."""
    return (
        json.dumps([_github_record(*timed) for timed in timed_entries(revisions)], indent=1) + "\n"
    )


def _github_record(entry: Entry, latency_ms: float) -> dict[str, object]:
    record: dict[str, object] = {"name": entry.name, "value": latency_ms, "unit": "ms"}
    if interval := latency_interval(entry.row):
        record["range"] = f"± {number(max(abs(end - latency_ms) for end in interval), 2)}"
    verdict = entry.row.verdict or "not checked"
    mark = "" if entry.is_finished else "\nrun: incomplete"
    return record | {"extra": f"{hardware(entry.environment)}\naccuracy: {verdict}{mark}"}


def render_hud(revisions: Sequence[Revision], benchmark_name: str) -> str:
    """Writes records for PyTorch's benchmark database, oss_ci_benchmark_v3."""
    records = []
    for entry, latency_ms in timed_entries(revisions):
        row = entry.row
        # The database has no units, averages the values, and some of its queries keep 2 decimals.
        metrics = {
            "latency_us": latency_ms * 1e3,
            "tflops": row.tflops,
            "gbps": row.gbps,
            "speedup": row.speedup,
        }
        records += [
            _hud_record(entry, benchmark_name, *item) for item in metrics.items() if item[1]
        ]
    return json.dumps(records, indent=1) + "\n"


def _hud_record(
    entry: Entry, benchmark_name: str, metric: str, value: float | None
) -> dict[str, Any]:
    row, environment = entry.row, entry.environment
    machine = {"device": environment.get("device_type"), "arch": hardware(environment)}
    about = versions_of(environment) | machine | {"operator_name": row.op}
    measurement = {"input_shape": row.case_id, "accuracy": row.verdict, "timer": row.timer}
    if not entry.is_finished:
        measurement["run"] = "incomplete"
    return {
        "benchmark": {
            "name": benchmark_name,
            "mode": row.mode,
            "dtype": row.case.dtype,
            "extra_info": _strings(about),
        },
        "model": {
            # The HUD's default query tells series apart by this name, and ignores `input_shape`.
            "name": f"{row.op}/{row.case_id}",
            "type": "micro-benchmark",
            "backend": row.backend,
            "origins": ["tritonbench-attn"],
        },
        "metric": {
            "name": metric,
            "benchmark_values": [value],
            "extra_info": _strings(measurement | {"baseline": row.baseline}),
        },
    }


def _strings(values: dict[str, Any]) -> dict[str, str]:
    return {name: str(value) for name, value in values.items() if value is not None}
