"""Rows as flat records: the columns of the CSV export and of `load_results`."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tritonbench_attn.errors import UsageError, warn
from tritonbench_attn.family import all_families
from tritonbench_attn.results.ranking import latency_interval
from tritonbench_attn.results.reader import Run
from tritonbench_attn.results.row import Row
from tritonbench_attn.results.runs import device_of, gaps, load_runs, versions_of

if TYPE_CHECKING:
    import pandas as pd

_IDENTITY = (
    "op",
    "case_id",
    "backend",
    "mode",
    "probe",
    "trial",
    "repeat",
    "status",
    "stop",
    "reason",
    "forced",
)
_TIMES = (
    "latency_ms",
    "latency_low_ms",
    "latency_high_ms",
    "speedup",
    "speedup_low",
    "speedup_high",
)
_RATES = (
    "tflops",
    "gbps",
    "tokens_per_s",
    "roofline_pct",
    "flops",
    "bytes",
    "host_ms",
    "compile_ms",
)
_OTHERS = (
    "peak_memory_bytes",
    "baseline",
    "noisy",
    "timer",
    "cache",
    "repro",
    "interpreted",
    "resumed",
    "answer_digest",
    "unchecked",
    "declined",
    "steered_to",
    "raised_at",
    "raced_at",
    "waived",
)
_AS_JSON = ("autotuned", "left_out", "levels", "undefined_loads", "details")
_RUN = ("device", "torch", "triton", "driver", "git_commit", "started", "file", "run_finished")
_OF_CASES = dict.fromkeys(name for family in all_families() for name in family.columns)

COLUMNS = (
    *_IDENTITY, "verdict", "accuracy_summary", *_TIMES, *_RATES, *_OF_CASES,
    *_OTHERS, *_AS_JSON, *_RUN,
)  # fmt: skip


def load_results(*paths: str | os.PathLike[str]) -> "pd.DataFrame":
    """Returns a line for each row in these results files and folders, repeats included.

    What was not measured is missing, and so is every timing of a row that failed.
    docs/reference/results.md lists the columns. A file that cannot be read raises UsageError.
    """
    import pandas as pd

    if not paths:
        raise UsageError("load_results needs at least one file or folder")
    runs = load_runs(map(Path, paths))
    for sentence in gaps(runs):
        warn(f"incomplete: {sentence}")
    frame = pd.DataFrame(records(runs), columns=[*COLUMNS, "samples_ms"])
    return frame.astype(dict.fromkeys((*_TIMES, *_RATES, "peak_memory_bytes"), "float64"))


def records(runs: Sequence[Run]) -> Iterator[dict[str, Any]]:
    for run in runs:
        versions = versions_of(run.environment)
        shared = {name: versions.get(name) for name in ("torch", "triton", "driver")} | {
            "device": device_of(run.environment),
            "git_commit": run.environment.get("git_commit"),
            "started": run.header.get("started"),
            "file": str(run.path),
            "run_finished": run.is_finished,
        }
        for row in run.rows:
            yield flat_row(row) | shared


def flat_row(row: Row) -> dict[str, Any]:
    record = {name: getattr(row, name) for name in (*_IDENTITY, "verdict", *_RATES, *_OTHERS)}
    record |= _OF_CASES | row.case.to_columns()
    record["stop"] = row.stop.value if row.stop else None
    record["accuracy_summary"] = row.summary
    for name in _AS_JSON:
        value = getattr(row, name)
        record[name] = json.dumps(value) if value else None
    if not row.has_valid_time:
        return record | dict.fromkeys((*_TIMES, "host_ms", "samples_ms"))
    latency = (row.latency_ms, *(latency_interval(row) or (None, None)))
    speedup = (row.speedup, *(row.speedup_ci or (None, None)))
    times = dict(zip(_TIMES, (*latency, *speedup), strict=True))
    return record | times | {"samples_ms": row.samples_ms}
