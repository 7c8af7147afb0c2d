"""Sorts timed rows into plots: each holds the cases that differ only in length."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tritonbench_attn.phrases import some
from tritonbench_attn.problem import BaseCase
from tritonbench_attn.report.metrics import METRICS, Metric, headline
from tritonbench_attn.report.text import milliseconds, number, one_line, shape_words
from tritonbench_attn.results.ranking import latency_interval
from tritonbench_attn.results.repeats import group_by
from tritonbench_attn.results.row import Row

_UNRANKED = 1e12  # times its latency, which puts a bar below all that pass
_SPLITS: tuple[Callable[[Row], object], ...] = (
    lambda row: row.case.batch,
    lambda row: "square" if row.case.seq_len == row.case.seq_len_kv else row.case.seq_len,
    lambda row: row.case_id,
)


@dataclass(frozen=True)
class Panel:
    op: str
    mode: str
    title: str
    x_title: str
    y_title: str
    points: list[dict[str, Any]]

    @property
    def lengths(self) -> list[int]:
        return sorted({point["length"] for point in self.points})


def panels(rows: Sequence[Row]) -> list[Panel]:
    """Sorts rows, whose repeats must be combined, into panels. A row that failed is never drawn."""
    groups = group_by((row for row in rows if row.has_valid_time), _all_but_lengths)
    return [panel for group in groups.values() for panel in _divide(group, _SPLITS)]


def _all_but_lengths(row: Row) -> tuple[str, ...]:
    fields = row.case.to_dict()
    fields.pop("label", None)
    kept = {
        name: None if name in row.case.length_fields else value for name, value in fields.items()
    }
    return (row.op, row.mode, row.headline, repr(kept))


def _divide(rows: list[Row], splits: Sequence[Callable[[Row], object]]) -> Iterator[Panel]:
    """Yields one panel if a length tells the cases apart. Otherwise it splits the rows first."""
    cases = {row.case_id: row.case for row in rows}.values()
    for x_title, length in (("key length", key_length), ("query length", _query_length)):
        if len(set(map(length, cases))) == len(cases):
            is_square = all(case.seq_len == key_length(case) for case in cases)
            yield _panel(rows, "sequence length" if is_square else x_title, length)
            return
    for part in group_by(rows, splits[0]).values():
        yield from _divide(part, splits[1:])


def key_length(case: BaseCase) -> int:
    return max(1, *(keys for _, keys in case.lengths))


def _query_length(case: BaseCase) -> int:
    return case.seq_len


def _panel(rows: list[Row], x_title: str, length: Callable[[BaseCase], int]) -> Panel:
    metric = headline(rows[0])
    if any(not metric.value(row) for row in rows):
        metric = METRICS["latency"]
    y_title = "latency, ms (lower is better)" if metric.name == "latency" else metric.unit
    points = [_point(row, metric) | {"length": length(row.case)} for row in rows]
    return Panel(rows[0].op, rows[0].mode, _title(rows, x_title), x_title, y_title, points)


def _title(rows: list[Row], x_title: str) -> str:
    """Returns the parts of the case id that every case shares."""
    first, *others = (case_id.split("-") for case_id in dict.fromkeys(r.case_id for r in rows))
    parts = [part for part in first if all(part in other for other in others)]
    queries, keys = {r.case.seq_len for r in rows}, {key_length(r.case) for r in rows}
    if others and x_title == "key length" and len(queries) == 1:
        parts.append(f"q{min(queries)}")
    if others and x_title == "query length" and len(keys) == 1:
        parts.append(f"kv{min(keys)}")
    labels = {row.case.label for row in rows}
    label = f" ({some(filter(None, labels))})" if len(labels) == 1 and None not in labels else ""
    return one_line(" ".join(parts) + label)


def _point(row: Row, metric: Metric) -> dict[str, Any]:
    value, latency = metric.value(row), row.latency_ms
    assert isinstance(value, int | float) and latency is not None

    def at(ms: float | None) -> float | None:
        """Returns what the plot would show for a row that took this long."""
        if not ms:
            return None
        return ms if metric.name == "latency" else value * latency / ms

    ends = sorted(filter(None, map(at, latency_interval(row) or ())))
    low, high = ends if len(ends) == 2 else (None, None)
    return {
        "backend": one_line(row.backend),
        "case": one_line(row.case_id),
        "op": one_line(row.op),
        "mode": one_line(row.mode),
        "shape": shape_words(row),
        # The top bar reads as the winner, so it is the fastest that passes.
        "rank": latency if row.verdict == "pass" else _UNRANKED * latency,
        "value": value,
        "ms": latency,
        "low": low,
        "high": high,
        "roofline": at(row.roofline_ms),
        "result": f"{number(value)} {metric.unit}",
        "interval": f"{number(low)} to {number(high)}" if low and high else "unknown",
        "latency": f"{milliseconds(latency)} ms" + (" (noisy)" if row.noisy else ""),
        "accuracy": row.verdict or "not checked",
    }
