"""Which backend is fastest on a case."""

from collections.abc import Iterable
from dataclasses import dataclass

from tritonbench_attn.results.intervals import inverse, is_slower, median_of
from tritonbench_attn.results.row import Row


@dataclass(frozen=True)
class Podium:
    winner: Row
    runner_up: Row | None

    @property
    def lead(self) -> float | None:
        """How many times faster the winner is."""
        if not (self.runner_up and self.runner_up.latency_ms and self.winner.latency_ms):
            return None
        return self.runner_up.latency_ms / self.winner.latency_ms

    @property
    def is_within_noise(self) -> bool:
        if self.runner_up is None:
            return False
        # A speedup is paired by round, so it is the sharper test where it applies.
        if self.winner.baseline == self.runner_up.backend and self.winner.speedup_ci:
            return not is_slower(self.winner.speedup_ci)
        if self.runner_up.baseline == self.winner.backend and self.runner_up.speedup_ci:
            return not is_slower(inverse(self.runner_up.speedup_ci))
        # Only these intervals hold the bias of a process, if either ran in one of its own.
        ours, theirs = self.winner.speedup_ci, self.runner_up.speedup_ci
        has_one_baseline = self.winner.baseline == self.runner_up.baseline
        if ours and theirs and has_one_baseline and min(ours) <= max(theirs):
            return True
        first, second = latency_interval(self.winner), latency_interval(self.runner_up)
        if not (first and second):  # too few samples prove no lead
            return self.lead == 1 or bool(self.winner.samples_ms or self.runner_up.samples_ms)
        return not is_slower([slow / fast for slow in second for fast in first if fast] or [1])


def podium(rows: Iterable[Row]) -> Podium | None:
    """Returns the top two of one case's rows, whose repeats must already be combined."""
    order = ranked(rows)
    return Podium(order[0], order[1] if len(order) > 1 else None) if order else None


def ranked(rows: Iterable[Row]) -> list[Row]:
    """Sorts the rows that pass. An imprecise or unchecked one may owe its speed to its error."""
    passing = [row for row in rows if row.has_valid_time and row.verdict == "pass"]
    return sorted(passing, key=lambda row: row.latency_ms or 0)


def latency_interval(row: Row) -> tuple[float, float] | None:
    """Returns the stored 95% interval, or else computes it from the samples."""
    if not row.has_valid_time:
        return None
    if row.latency_ci_ms:
        return min(row.latency_ci_ms), max(row.latency_ci_ms)
    interval = median_of(row.samples_ms).interval if row.samples_ms else None
    return (interval[0], interval[1]) if interval else None
