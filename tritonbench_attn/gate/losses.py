"""Counts the workers that a kernel has cost, and decides when it is not worth another."""

from tritonbench_attn.gate.step_result import StepResult
from tritonbench_attn.reasons import Stop

# The first loss settles the verdict. Each further one costs a restart, or the whole --timeout.
_MOST_LOSSES, _MOST_IN_A_ROW = 50, 10
_MOST_SECONDS_HUNG = 1800


class Losses:
    def __init__(self, timeout: float) -> None:
        self.stops: list[Stop] = []
        self._timeout = timeout
        self._in_a_row = 0

    @property
    def are_too_many(self) -> bool:
        return (
            len(self.stops) >= _MOST_LOSSES
            or self._in_a_row >= _MOST_IN_A_ROW
            or self.stops.count(Stop.TIMED_OUT) * self._timeout >= _MOST_SECONDS_HUNG
        )

    def note(self, result: StepResult) -> None:
        rows = result.rows
        if any(row.verdict in ("pass", "imprecise") for row in rows):
            self._in_a_row = 0
        # After a waived failure or a skip the verdict is still open, so no trial may be left out.
        if result.loss is None or (rows and (rows[-1].waived or rows[-1].status == "skipped")):
            return
        self.stops.append(result.loss)
        self._in_a_row += 1
