"""Verdicts by case and backend. A `check` run has a line for each probe, over all its cases."""

from collections.abc import Sequence
from dataclasses import dataclass

from tritonbench_attn.report.text import cause, outcome
from tritonbench_attn.results.repeats import group_by
from tritonbench_attn.results.row import Row, severity


@dataclass(frozen=True)
class Cell:
    outcome: str  # the worst among its rows
    label: str
    hint: str
    detail: int | None  # an index into AccuracyMatrix.details


@dataclass(frozen=True)
class MatrixLine:
    op: str  # empty for a probe, whose trials span operators and modes
    mode: str
    title: str
    cells: dict[str, Cell]


class AccuracyMatrix:
    def __init__(self, rows: Sequence[Row]) -> None:
        """Takes rows whose repeats are combined. A backend that never ran gets no column."""
        self.backends = list(dict.fromkeys(r.backend for r in rows if r.status != "skipped"))
        troubled = (r for r in rows if r.is_failure or outcome(r) in ("waived", "imprecise", "oom"))
        self.details = sorted(troubled, key=_rank, reverse=True)
        self._numbers = {id(row): number for number, row in enumerate(self.details)}
        lines = group_by(
            rows, lambda r: ("", "", f"probe {r.probe}") if r.probe else (r.op, r.mode, r.case_id)
        )
        self.lines = [MatrixLine(*key, self._cells(members)) for key, members in lines.items()]

    def _cells(self, rows: list[Row]) -> dict[str, Cell]:
        return {name: self._cell(own) for name, own in group_by(rows, lambda r: r.backend).items()}

    def _cell(self, rows: list[Row]) -> Cell:
        worst = max(rows, key=_rank)
        word = outcome(worst)
        label = "unchecked" if word == "ok" else word
        tried = [outcome(row) for row in rows if row.status != "skipped"]
        if len(tried) > 1:
            label += f" {tried.count(word)}/{len(tried)}"
        return Cell(word, label, cause(worst) or _budget_used(worst), self._numbers.get(id(worst)))


def _rank(row: Row) -> int:
    return severity(outcome(row))


def _budget_used(row: Row) -> str:
    used = {name: found.get("budget_used") for name, found in row.tensors.items()}
    shares = [f"{name} {share:.0%}" for name, share in used.items() if share is not None]
    return f"error budget used: {', '.join(shares)}" if shares else ""
