"""Lays a failure's error map out as rectangles, with heads down and positions across."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

from tritonbench_attn.gate.causes import Cause
from tritonbench_attn.gate.wording import MARK_MEANINGS, head_label, map_remarks, map_title
from tritonbench_attn.results.records import ErrorMap, Mark

_MOST_TICKS = 4
_LAST_TICK = 88  # percent; a label further right would not fit
_ENOUGH_HEADS, _ENOUGH_POSITIONS, _ENOUGH_WRONG = 4, 64, 16


class Stretch(NamedTuple):
    """Neighbouring cells with the same mark."""

    mark: Mark
    cells: int
    description: str


@dataclass(frozen=True)
class ErrorPicture:
    title: str
    lines: dict[str, list[Stretch]]  # by the label of each head
    ticks: dict[int, float]  # positions, each with its place along a line in percent
    legend: dict[Mark, str]
    remarks: list[str]


def error_picture(cause: Cause) -> ErrorPicture | None:
    """Draws a cause's smallest failure with room for a pattern. Its example may have one row."""
    mapped = [(row, row.error_map) for row in cause.rows if row.error_map]
    if not mapped:
        return None
    row, errors = max(mapped, key=lambda pair: (_room(pair[1]), -pair[0].case.size))
    return _laid_out(errors, f"{map_title(errors)}, on {row.case_id}")


def _room(errors: ErrorMap) -> tuple[int, int]:
    cells = min(errors["heads"], _ENOUGH_HEADS) * min(errors["length"], _ENOUGH_POSITIONS)
    wrong = sum(line["marks"].count(Mark.BEYOND) for line in errors["lines"])
    return cells, min(wrong, _ENOUGH_WRONG)


def _laid_out(errors: ErrorMap, title: str) -> ErrorPicture:
    lines = {head_label(line): _stretches(line["marks"], errors) for line in errors["lines"]}
    columns = max((len(line["marks"]) for line in errors["lines"]), default=1)
    # A power of two, as tiles are.
    between_ticks = 1 << (-(-columns // _MOST_TICKS) - 1).bit_length()
    places = {n * errors["step"]: 100 * n / columns for n in range(0, columns, between_ticks)}
    ticks = {position: place for position, place in places.items() if place < _LAST_TICK}
    used = {stretch.mark for stretches in lines.values() for stretch in stretches}
    meanings = MARK_MEANINGS | {Mark.NOT_COMPARED: "not compared"}
    legend = {mark: meaning for mark, meaning in meanings.items() if mark in used}
    remarks = list(map_remarks(errors, errors["lines"]))
    return ErrorPicture(title, lines, ticks, legend, remarks)


def _stretches(marks: str, errors: ErrorMap) -> list[Stretch]:
    stretches, first = [], 0
    for character, alike in itertools.groupby(marks):
        mark = Mark(character) if character in MARK_MEANINGS else Mark.NOT_COMPARED
        cells = len(list(alike))
        stop = min(first + cells * errors["step"], errors["length"])
        meaning = MARK_MEANINGS.get(mark, "not compared")
        stretches.append(Stretch(mark, cells, f"{first} to {stop - 1}: {meaning}"))
        first = stop
    return stretches
