"""From raw samples to the figures on a row. The parent does this, to keep the worker lean."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

from tritonbench_attn.bench.peaks import Peaks
from tritonbench_attn.results.intervals import across_processes, is_noisy, median_of, speedup_of
from tritonbench_attn.results.row import Row

_SLOW_CLOCK = 0.75


def with_figures(
    rows: Sequence[Row],
    baseline: str | None,
    peaks: Peaks | None,
    *,
    fall_back: bool = False,
    process_of: Callable[[str], object] = lambda backend: None,
) -> list[Row]:
    """Adds latencies and speedups to rows that were sampled in the same rounds.

    With `fall_back`, the first row stands in for a baseline that has no time.
    """
    rows = [_with_latency(row, peaks) for row in rows]
    timed = [row for row in rows if row.has_valid_time]
    base = next((row for row in timed if row.backend == baseline), None)
    if base is None and fall_back and len(timed) > 1:
        base = timed[0]
        note = f"{baseline} ran out of memory, so speedups are against this backend"
        noted = dataclasses.replace(base, warnings=[*(base.warnings or ()), note])
        rows = [noted if row is base else row for row in rows]
    if base is None or base.samples_ms is None:
        return rows
    home = process_of(base.backend)
    return [
        _with_speedup(row, base.backend, base.samples_ms, process_of(row.backend) is not home)
        for row in rows
    ]


def with_own_baselines(rows: Sequence[Row], baselines: Mapping[str, str]) -> list[Row]:
    """Adds speedups for backends that each have their own baseline, as with --against."""
    samples = {row.backend: row.samples_ms for row in rows if row.has_valid_time}
    compared = []
    for row in rows:
        is_baseline = row.backend in baselines.values()
        baseline = row.backend if is_baseline else baselines.get(row.backend, "")
        if baseline_ms := samples.get(baseline):
            compared.append(_with_speedup(row, baseline, baseline_ms, not is_baseline))
        else:
            compared.append(row)
    return compared


def _with_latency(row: Row, peaks: Peaks | None) -> Row:
    if not row.samples_ms:
        return row
    latency, interval = median_of(row.samples_ms)
    warnings, roofline = [*(row.warnings or ()), _throttling(row)], None
    if peaks and row.flops is not None and row.bytes is not None:
        roofline = peaks.least_ms(row.case.dtype, row.flops, row.bytes)
        from_memory = row.bytes if row.cache == "cold" else 0
        warnings.append(peaks.exceeded_by(row.case.dtype, row.flops, from_memory, latency))
    return dataclasses.replace(
        row,
        latency_ms=latency,
        latency_ci_ms=interval,
        noisy=is_noisy(row.samples_ms),
        roofline_ms=roofline,
        warnings=[warning for warning in warnings if warning] or None,
    )


def _with_speedup(row: Row, baseline: str, baseline_ms: list[float], is_elsewhere: bool) -> Row:
    """Adds a speedup. Its interval is wider if the baseline ran elsewhere, in another process."""
    if not row.has_valid_time or not row.samples_ms:
        return row
    estimate = speedup_of(row.samples_ms, baseline_ms)
    speedup, interval = across_processes(estimate) if is_elsewhere else estimate
    return dataclasses.replace(row, baseline=baseline, speedup=speedup, speedup_ci=interval)


def _throttling(row: Row) -> str | None:
    clocks = row.clocks
    if not clocks or not clocks["throttled_by"]:
        return None
    mhz, max_mhz = clocks["sm_mhz"], clocks["max_sm_mhz"]
    # A busy GPU sits at its power cap as a matter of course.
    is_slow = mhz and max_mhz and mhz < _SLOW_CLOCK * max_mhz
    if clocks["throttled_by"] == ["power cap"] and not is_slow:
        return None
    speed = f" to {mhz} MHz" if mhz else ""
    return f"the GPU was throttled{speed}: {', '.join(clocks['throttled_by'])}"
