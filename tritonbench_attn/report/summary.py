"""What the terminal table and the Markdown report both say, before any markup."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tritonbench_attn.config import DEFAULT_RIVAL
from tritonbench_attn.errors import require_known
from tritonbench_attn.gate.wording import undefined_loads
from tritonbench_attn.phrases import count, some
from tritonbench_attn.reasons import Stop
from tritonbench_attn.report.metrics import METRICS, headline
from tritonbench_attn.report.table import BACKEND, MODE, NOTES, Column, Line, Table
from tritonbench_attn.report.text import milliseconds, number, one_line, state_of
from tritonbench_attn.results.ranking import Podium, latency_interval, podium, ranked
from tritonbench_attn.results.repeats import combine, group_by, key_of
from tritonbench_attn.results.row import Row, severity

# These are too long for a column of the terminal, which gives each a line of its own.
LONG_COLUMNS = (Column("kernels", is_text=True), Column("config", is_text=True))
# Any other metric's column is titled with its name.
_COLUMNS = {
    "tflops": Column("TFLOP/s"),
    "gbps": Column("GB/s"),
    "tokens_per_s": Column("tokens/s"),
    "roofline": Column("roofline %"),
    "peak_memory": Column("peak MiB"),
    "compile_time": Column("compile ms"),
    "host_time": Column("host ms"),
    "flops": Column("FLOPs"),
    "accuracy": Column("accuracy", is_text=True),
    **{column.title: column for column in LONG_COLUMNS},
}


@dataclass(frozen=True)
class CaseTable:
    """One case in one mode, with a line for each backend that was tried."""

    row: Row  # any of its rows, for the title
    table: Table


@dataclass(frozen=True)
class Ranking:
    """One case's backends that pass, fastest first."""

    row: Row  # any of its rows, for the title
    lines: list[Line]
    # For each of them: what it leads each slower one by, and last what is said if it is alone.
    leads: list[list[str]]


class Summary:
    """Rows with their repeats combined, sorted into the parts of a report."""

    def __init__(self, rows: Sequence[Row], metrics: Sequence[str] = ()) -> None:
        require_known("metric", metrics, METRICS)
        self.metrics = metrics
        self.rows = combine(rows)
        self.repeats = max(Counter(map(key_of, rows)).values(), default=0)
        tried = (row for row in self.rows if row.probe is None and row.status != "skipped")
        self._cases = group_by(tried, lambda row: (row.op, row.case_id, row.mode)).values()
        self.is_timed = any(row.latency_ms is not None for row in self.rows)

    def case_tables(self) -> list[CaseTable]:
        return [CaseTable(rows[0], self._table(rows)) for rows in self._cases]

    def check_counts(self) -> Table:
        """Counts how many of each backend's checks had each outcome."""
        checks = [row for row in self.rows if row.probe]
        seen = sorted(set(map(state_of, checks)), key=severity)
        lines = []
        for (backend, mode), rows in group_by(checks, lambda row: (row.backend, row.mode)).items():
            tally = Counter(map(state_of, rows))
            counts = {Column(name): str(tally[name]) for name in seen}
            lines.append(Line({BACKEND: backend, MODE: mode, **counts}))
        return Table(lines)

    def rankings(self) -> list[Ranking]:
        """Ranks the backends that pass each timed case."""
        timed = ([row for row in rows if row.has_valid_time] for rows in self._cases)
        return [_ranking(rows) for rows in timed if rows]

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
        if any(row.interpreted for row in self.rows):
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
        for checked, rows in group_by(self.rows, _partial_extent).items():
            if checked:
                cases = some((row.case_id for row in rows), 2)
                notes.append(f"Accuracy was checked on {checked} [{cases}]")
        return notes

    def skips(self) -> list[str]:
        """Returns a line for each reason, naming the backends that gave it."""
        totals = Counter(row.backend for row in self.rows)
        # A gate's coverage lists what the kernel does not claim, once for all its trials.
        listed = (row for row in self.rows if not (row.probe and row.stop is Stop.UNCLAIMED))
        skipped = (row for row in listed if row.status == "skipped")
        lines = []
        for reason, rows in group_by(skipped, lambda row: row.reason).items():
            names = (
                name if n == totals[name] else f"{name} ({n} of {count(totals[name], 'row')})"
                for name, n in Counter(row.backend for row in rows).items()
            )
            lines.append(f"{', '.join(names)}: {reason or 'no reason recorded'}")
        return lines

    def _table(self, rows: list[Row]) -> Table:
        top = podium(rows) if len(rows) > 1 else None
        baseline = some((row.baseline for row in rows if row.baseline), 1)
        rates = dict.fromkeys((headline(rows[0]).name, *rows[0].case.further_metrics))
        names = self.metrics or ("latency", *rates, "speedup", "accuracy")
        if "accuracy" not in names and any(row.verdict not in (None, "pass") for row in rows):
            names = [*names, "accuracy"]
        rival = _rival(rows)
        lines = []
        for row in rows:
            cells = {BACKEND: row.backend}
            for name in names:
                cells |= _cells(row, name, baseline)
                if name == "speedup" and rival:
                    cells[Column(f"vs {rival.backend}")] = _speedup_over(rival, row)
            cells[NOTES] = ", ".join(_marks(row, top))
            lines.append(Line(cells, row))
        return Table(lines)


def _least_time_is_unranked(rows: list[Row]) -> bool:
    timed = [row for row in rows if row.has_valid_time]
    return len(timed) > 1 and min(timed, key=lambda row: row.latency_ms or 0).verdict != "pass"


def _rival(rows: list[Row]) -> Row | None:
    """Returns the row of `sdpa`, if it is not the baseline and a third backend ran too."""
    others = [row for row in rows if row.has_valid_time and row.backend != row.baseline]
    if len(others) < 2:
        return None
    return next((row for row in others if row.backend == DEFAULT_RIVAL), None)


def _speedup_over(rival: Row, row: Row) -> str:
    if not (row.has_valid_time and row.latency_ms and rival.latency_ms):
        return ""
    return f"{number(rival.latency_ms / row.latency_ms)}x"


def _cells(row: Row, name: str, baseline: str = "") -> dict[Column, str]:
    """Formats one metric of a row. Every table of rows gets its figures from here."""
    value = METRICS[name].value(row)
    if value is None or isinstance(value, str):
        text = value or ""
    elif name == "latency":
        text = milliseconds(value)
    elif name == "speedup":
        text = f"{number(value)}x"
    else:
        text = number(value)
    if name == "latency":
        return {Column("latency ms"): text, Column("±95%"): _margin(row)}
    if name == "speedup" and baseline:
        return {Column(f"vs {baseline}"): text}
    return {_COLUMNS.get(name, Column(name)): text}


def _ranking(rows: list[Row]) -> Ranking:
    order = ranked(rows)
    lines, leads = [], []
    for place, row in enumerate(order):
        figures = _cells(row, "latency") | _cells(row, headline(row).name)
        lines.append(Line({BACKEND: row.backend, **figures}, row))
        leads.append([_lead(Podium(row, other)) for other in (*order[place + 1 :], None)])
    return Ranking(rows[0], lines, leads)


def _lead(top: Podium) -> str:
    if top.runner_up is None or top.lead is None:
        lead = "no other is timed and passes"
    elif top.is_within_noise:
        lead = f"within noise of {top.runner_up.backend}"
    else:
        lead = f"{number(top.lead)}x over {top.runner_up.backend}"
    return one_line(f"{lead} (noisy)" if top.winner.noisy else lead)


def _margin(row: Row) -> str:
    interval = latency_interval(row)
    if interval is None or row.latency_ms is None:
        return ""
    margin = max(abs(end / row.latency_ms - 1) for end in interval)
    return f"{margin:.1%}" if margin < 1 else f"{margin:.0%}"


def _marks(row: Row, top: Podium | None) -> Iterator[str]:
    """Yields the words of a row's `notes` cell."""
    if row.status != "ok":
        yield row.status
    if top and row is top.winner:
        yield "fastest (tie)" if top.is_within_noise else "fastest"
    elif top and row is top.runner_up and top.is_within_noise:
        yield "tie"
    if row.interpreted:
        yield "interpreted"
    if row.forced:
        yield "forced"
    if row.noisy and row.has_valid_time:
        yield "noisy"
    if row.backend == "sdpa" and (chosen := (row.details or {}).get("kernel")):
        yield f"ran {chosen}"
    if row.warnings:
        yield "warning"


def _warnings(row: Row) -> list[str]:
    found = list(row.warnings or ())
    if row.verdict == "imprecise" and not row.probe:  # a gate's are counted, with an example
        found.append(f"imprecise: {row.summary or 'no detail recorded'}")
    if lines := row.undefined_loads:
        found.append(undefined_loads(lines))
    if row.status == "oom":
        found.append(f"oom: {row.reason or 'out of memory'}")
    return found


def _partial_extent(row: Row) -> str | None:
    """Says what was compared, if a row got through with less than all of it compared."""
    if not row.accuracy or row.accuracy.get("is_whole") or row.verdict == "fail":
        return None
    return row.accuracy.get("checked")
