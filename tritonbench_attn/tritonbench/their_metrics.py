"""tritonbench's metrics, in its units."""

from collections.abc import Callable
from typing import NamedTuple

from tritonbench_attn.report.metrics import METRICS
from tritonbench_attn.results.records import Environment
from tritonbench_attn.results.row import Row

Value = float | str | None


class TheirMetric(NamedTuple):
    ours: str  # the column that shows it in our own table
    value: Callable[[Row, Environment], Value]  # of a row and the environment


def _like(ours: str, factor: float = 1) -> TheirMetric:
    def value(row: Row, _: Environment) -> Value:
        found = METRICS[ours].value(row)
        return found if found is None or isinstance(found, str) else float(found * factor)

    return TheirMetric(ours, value)


def _as_number(flag: bool | None) -> float | None:
    return None if flag is None else float(flag)


def _gpu_gigabytes(row: Row, environment: Environment) -> Value:
    if environment.get("device_type") == "cpu" or row.peak_memory_bytes is None:
        return None
    return row.peak_memory_bytes / 1e9


def _peak_tflops(row: Row, environment: Environment) -> Value:
    peaks = environment.get("peaks")
    return peaks["tflops"].get(row.case.dtype) if peaks else None


THEIR_METRICS = {name: _like(name) for name in METRICS} | {
    "accuracy": TheirMetric(
        "accuracy", lambda row, _: _as_number(row.verdict != "fail" if row.verdict else None)
    ),
    "determinism": TheirMetric("repeatable", lambda row, _: _as_number(row.repeatable)),
    "walltime": _like("wall_time"),
    "tbps": _like("gbps", 1e-3),
    "hw_roofline": TheirMetric("roofline", _peak_tflops),
    "gpu_peak_mem": TheirMetric("peak_memory", _gpu_gigabytes),
    "cpu_peak_mem": _like("host_memory", 2**20 / 1e9),
    "kineto_trace": _like("trace"),
    "best_config": _like("config"),
}
