"""The quantities that a table can show for a row."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from tritonbench_attn.results.row import Row


@dataclass(frozen=True)
class Metric:
    name: str
    unit: str
    description: str
    value: Callable[[Row], float | str | None]  # None where the row has no such figure


def _latency(row: Row) -> float | None:
    return row.latency_ms if row.has_valid_time else None


def _speedup(row: Row) -> float | None:
    return row.speedup if row.has_valid_time else None


def _peak_memory(row: Row) -> float | None:
    return None if row.peak_memory_bytes is None else row.peak_memory_bytes / 2**20


def _wall_time(row: Row) -> float | None:
    if not row.has_valid_time:
        return None
    return row.latency_ms if row.timer == "wall" else row.wall_ms


def _host_memory(row: Row) -> float | None:
    return None if row.host_memory_bytes is None else row.host_memory_bytes / 2**20


def _repeatable(row: Row) -> str | None:
    if row.repeatable is None:
        return None
    return "yes" if row.repeatable else "no"


def _kernels(row: Row) -> str | None:
    return ", ".join(row.kernels or ()) or None


def _config(row: Row) -> str | None:
    settings = dict(row.details or {})
    if row.autotuned:
        settings["autotuned"] = "; ".join(row.autotuned)
    return _flatten(settings) or None


def _flatten(settings: Mapping[str, object]) -> str:
    return ", ".join(
        f"{name}=({_flatten(value)})" if isinstance(value, Mapping) else f"{name}={value}"
        for name, value in settings.items()
    )


METRICS = {
    metric.name: metric
    for metric in (
        Metric("latency", "ms", "median time of one call, with its 95% interval", _latency),
        Metric("tflops", "TFLOP/s", "the case's FLOPs over latency", lambda r: r.tflops),
        Metric("gbps", "GB/s", "bytes that must be touched over latency", lambda r: r.gbps),
        Metric("tokens_per_s", "1/s", "queries answered over latency", lambda r: r.tokens_per_s),
        Metric("roofline", "%", "share of what the device's peaks allow", lambda r: r.roofline_pct),
        Metric("speedup", "x", "the baseline's time over this backend's", _speedup),
        Metric("accuracy", "", "pass, imprecise or fail, against float64", lambda r: r.verdict),
        Metric("peak_memory", "MiB", "most device memory that one call took", _peak_memory),
        Metric("compile_time", "ms", "compiling and autotuning, once", lambda r: r.compile_ms),
        Metric("host_time", "ms", "time the host spends launching a call", lambda r: r.host_ms),
        Metric("wall_time", "ms", "a call and the wait for it, on the host's clock", _wall_time),
        Metric("host_memory", "MiB", "the worker's resident size", _host_memory),
        Metric("repeatable", "", "whether identical runs agree bit for bit", _repeatable),
        Metric("trace", "", "the file that --profile wrote", lambda r: r.trace),
        Metric("flops", "FLOP", "counted from the case and its mask", lambda r: r.flops),
        Metric("kernels", "", "names of the device kernels that ran", _kernels),
        Metric("config", "", "what the backend chose: kernel, tile sizes", _config),
    )
}


def headline(row: Row) -> Metric:
    """Returns the throughput that suits the row: bandwidth for decoding, or else arithmetic."""
    return METRICS["gbps" if row.headline == "gbps" else "tflops"]
