"""What the terminal table and the Markdown report both say, before any markup."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from tritonbench_attn.config import DEFAULT_RIVAL
from tritonbench_attn.errors import unknown
from tritonbench_attn.gate.wording import undefined_loads
from tritonbench_attn.report.metrics import METRICS, headline
from tritonbench_attn.report.text import count, number, one_line, outcome, some
from tritonbench_attn.results.ranking import Podium, latency_interval, podium
from tritonbench_attn.results.repeats import combine, group_by, key_of
from tritonbench_attn.results.row import SEVERITY, Row

_TITLES = {
    "tflops": "TFLOP/s",
    "gbps": "GB/s",
    "roofline": "roofline %",
    "peak_memory": "peak MiB",
    "compile_time": "compile ms",
    "host_time": "host ms",
    "flops": "FLOPs",
}


@dataclass(frozen=True)
class CaseTable:
    """One case in one mode: a dict of cells, by column title, for each backend that was tried."""

    row: Row  # any of its rows, for the title
    lines: list[dict[str, str]]


class Summary:
    """Rows with their repeats combined, sorted into the parts of a report."""

    def __init__(self, rows: Sequence[Row], metrics: Sequence[str] = ()) -> None:
        for name in metrics:
            if name not in METRICS:
                raise unknown("metric", name, METRICS)
        self.metrics = metrics
        self.rows = combine(rows)
        self.repeats = max(Counter(map(key_of, rows)).values(), default=0)
        tried = (row for row in self.rows if row.probe is None and row.status != "skipped")
        self._cases = group_by(tried, lambda row: (row.op, row.case_id, row.mode)).values()
        self.is_timed = any(row.latency_ms is not None for row in self.rows)

    def case_tables(self) -> list[CaseTable]:
        return [CaseTable(rows[0], self._lines(rows)) for rows in self._cases]

    def check_counts(self) -> list[dict[str, str]]:
        """How many of each backend's checks had each outcome."""
        checks = group_by((r for r in self.rows if r.probe), lambda row: (row.backend, row.mode))
        tallies = {key: Counter(map(outcome, rows)) for key, rows in checks.items()}
        seen = [name for name in SEVERITY if any(name in t for t in tallies.values())]
        return [
            {"backend": one_line(backend), "mode": one_line(mode)}
            | {name: str(tally[name]) for name in seen}
            for (backend, mode), tally in tallies.items()
        ]

    def failures(self) -> list[Row]:
        return [row for row in self.rows if row.is_failure]

    def warnings(self) -> list[str]:
        found = [(row, text) for row in self.rows for text in _warnings(row)]
        groups = group_by(found, lambda pair: (pair[0].backend, pair[1]))
        return [
            f"{backend}: {text} [{some((row.case_id for row, _ in pairs), 2)}]"
            for (backend, text), pairs in groups.items()
        ]

    def notes(self) -> list[str]:
        notes = []
        if self.repeats > 1 and self.is_timed:
            notes.append(
                f"Each time is the median of up to {self.repeats} repeats; ± spans them all."
            )
        if any(_is_interpreted(row) for row in self.rows):
            notes.append("interpreted: ran in Triton's interpreter, so checked but not timed.")
        if any(top and top.is_within_noise for top in map(podium, self._cases)):
            notes.append("tie: the top two are within noise of each other.")
        if any(map(_least_time_is_unranked, self._cases)):
            notes.append("Only rows that pass are ranked, and not imprecise or unchecked ones.")
        if any(row.noisy and row.has_valid_time for row in self.rows):
            notes.append(
                "noisy: its median is uncertain, or was still moving. A longer --rep may help."
            )
        if any(row.forced for row in self.rows):
            notes.append("forced: a fwd_only backend, whose backward was tried as --only names it.")
        partial = [row for row in self.rows if _checked(row) not in (None, "all heads")]
        partial = [row for row in partial if row.verdict != "fail"]
        for checked, rows in group_by(partial, _checked).items():
            cases = some((row.case_id for row in rows), 2)
            notes.append(f"Accuracy was checked on {checked} [{cases}]")
        return notes

    def skips(self) -> list[str]:
        """One line for each reason, naming the backends that gave it."""
        totals = Counter(row.backend for row in self.rows)
        skipped = (row for row in self.rows if row.status == "skipped")
        lines = []
        for reason, rows in group_by(skipped, lambda row: row.reason).items():
            names = (
                name if n == totals[name] else f"{name} ({n} of {count(totals[name], 'row')})"
                for name, n in Counter(row.backend for row in rows).items()
            )
            lines.append(f"{', '.join(names)}: {reason or 'no reason recorded'}")
        return lines

    def _lines(self, rows: list[Row]) -> list[dict[str, str]]:
        top = podium(rows) if len(rows) > 1 else None
        baseline = some((row.baseline for row in rows if row.baseline), 1)
        default = ("latency", headline(rows[0]).name, "speedup", "accuracy")
        names = self.metrics or default
        if "accuracy" not in names and any(row.verdict not in (None, "pass") for row in rows):
            names = [*names, "accuracy"]
        rival = _rival(rows)
        lines = []
        for row in rows:
            line = {"backend": one_line(row.backend)}
            for name in names:
                line |= _cells(row, name, one_line(baseline))
                if name == "speedup" and rival:
                    line[f"vs {rival.backend}"] = _speedup_over(rival, row)
            lines.append(line | {"notes": one_line(", ".join(_marks(row, top)))})
        return lines


def _least_time_is_unranked(rows: list[Row]) -> bool:
    timed = [row for row in rows if row.has_valid_time]
    return len(timed) > 1 and min(timed, key=lambda row: row.latency_ms or 0).verdict != "pass"


def _rival(rows: list[Row]) -> Row | None:
    """The row of `sdpa`, if it is not the baseline and a third backend can be held against it."""
    others = [row for row in rows if row.has_valid_time and row.backend != row.baseline]
    if len(others) < 2:
        return None
    return next((row for row in others if row.backend == DEFAULT_RIVAL), None)


def _speedup_over(rival: Row, row: Row) -> str:
    if not (row.has_valid_time and row.latency_ms and rival.latency_ms):
        return ""
    return f"{number(rival.latency_ms / row.latency_ms)}x"


def _cells(row: Row, name: str, baseline: str) -> dict[str, str]:
    value = METRICS[name].value(row)
    if value is None or isinstance(value, str):
        text = one_line(value or "")
    else:
        text = number(value, 4 if name == "latency" else 3)
    if name == "latency":
        return {"latency ms": text, "±95%": _margin(row)}
    if name == "speedup":
        return {f"vs {baseline}" if baseline else "speedup": text and f"{text}x"}
    return {_TITLES.get(name, name): text}


def _margin(row: Row) -> str:
    interval = latency_interval(row)
    if interval is None or row.latency_ms is None:
        return ""
    margin = max(abs(end / row.latency_ms - 1) for end in interval)
    return f"{margin:.1%}" if margin < 1 else f"{margin:.0%}"


def _marks(row: Row, top: Podium | None) -> list[str]:
    place = None
    if top and top.is_within_noise and (row is top.winner or row is top.runner_up):
        place = "fastest (tie)" if row is top.winner else "tie"
    elif top and row is top.winner:
        place = "fastest"
    chosen = row.backend == "sdpa" and (row.details or {}).get("kernel")
    marks = (
        row.status != "ok" and row.status,
        place,
        _is_interpreted(row) and "interpreted",
        row.forced and "forced",
        row.noisy and row.has_valid_time and "noisy",
        chosen and f"ran {chosen}",
        row.warnings and "warning",
    )
    return [mark for mark in marks if isinstance(mark, str) and mark]


def _warnings(row: Row) -> list[str]:
    found = list(row.warnings or ())
    if row.verdict == "imprecise":
        found.append(f"imprecise: {(row.accuracy or {}).get('summary') or 'no detail recorded'}")
    if lines := row.listed("undefined_loads"):
        found.append(undefined_loads(lines))
    if row.status == "oom":
        found.append(f"oom: {row.reason or 'out of memory'}")
    return found


def _is_interpreted(row: Row) -> bool:
    return bool((row.details or {}).get("interpreted"))


def _checked(row: Row) -> str | None:
    checked = (row.accuracy or {}).get("checked")
    return None if checked is None else str(checked)
