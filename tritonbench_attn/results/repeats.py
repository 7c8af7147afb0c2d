"""Gathers the rows that measure the same thing, and sums them up as one."""

import dataclasses
import statistics
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from tritonbench_attn.results.intervals import median_of
from tritonbench_attn.results.ranking import latency_interval
from tritonbench_attn.results.row import Row, severity

_T = TypeVar("_T")
_K = TypeVar("_K", bound=Hashable)


class Key(NamedTuple):
    """What repeats of a row have in common."""

    op: str
    case_id: str
    mode: str
    backend: str
    probe: str | None


def key_of(row: Row) -> Key:
    return Key(row.op, row.case_id, row.mode, row.backend, probe_of(row))


def probe_of(row: Row) -> str | None:
    """Names a row's probe and trial. Two trials on one case are not repeats of each other."""
    if row.probe and row.trial is not None:
        return f"{row.probe} trial {row.trial}"
    return row.probe


def group_by(items: Iterable[_T], key: Callable[[_T], _K]) -> dict[_K, list[_T]]:
    """Groups items by a key, keeping the order in which they were met."""
    groups: dict[_K, list[_T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def combine(rows: Iterable[Row]) -> list[Row]:
    """Merges the repeats of each row into one."""
    return [merge(repeats) for repeats in group_by(rows, key_of).values()]


def merge(repeats: Sequence[Row]) -> Row:
    """Keeps the worst status and verdict, the median time, and an interval that spans them all."""
    if len(repeats) == 1:
        return repeats[0]
    worst = max(repeats, key=lambda row: (severity(row.status), severity(row.verdict)))
    least_accurate = max(repeats, key=lambda row: severity(row.verdict))
    warnings = [warning for row in repeats for warning in row.warnings or ()]
    alike = sum((row.status, row.verdict) == (worst.status, worst.verdict) for row in repeats)
    if alike < len(repeats):
        state = worst.status if worst.status != "ok" else worst.verdict
        warnings.append(f"{state} in {alike} of {len(repeats)} repeats")

    is_sound = worst.status == "ok" and least_accurate.verdict != "fail"
    ran = [row for row in repeats if row.status == "ok"] if is_sound else []
    latency, latency_ci = _centre([(row.latency_ms, latency_interval(row)) for row in ran])
    same_baseline = len({row.baseline for row in ran}) == 1
    speedup, speedup_ci = _centre([(row.speedup, row.speedup_ci) for row in ran if same_baseline])
    return dataclasses.replace(
        worst,
        repeat=0,
        accuracy=least_accurate.accuracy,
        latency_ms=latency,
        latency_ci_ms=latency_ci,
        samples_ms=[sample for row in ran for sample in row.samples_ms or ()] or None,
        speedup=speedup,
        speedup_ci=speedup_ci,
        repeatable=min((r.repeatable for r in repeats if r.repeatable is not None), default=None),
        noisy=any(row.noisy for row in ran) or worst.noisy,
        warnings=list(dict.fromkeys(warnings)) or None,
    )


def _centre(
    estimates: Sequence[tuple[float | None, Sequence[float] | None]],
) -> tuple[float | None, list[float] | None]:
    """Returns the median of some estimates, and an interval that holds all of theirs."""
    values = [value for value, _ in estimates if value is not None]
    if not values:
        return None, None
    if not (ends := [end for _, interval in estimates for end in interval or ()]):
        return median_of(values)
    return statistics.median(values), [min(*values, *ends), max(*values, *ends)]
