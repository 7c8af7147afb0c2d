"""The one model of a table. The terminal, markdown.py and page.html each draw it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from tabulate import tabulate

from tritonbench_attn.report.text import one_line
from tritonbench_attn.results.row import Row


@dataclass(frozen=True)
class Column:
    title: str
    is_text: bool = False  # text is aligned to the left, and figures to the right


BACKEND = Column("backend", is_text=True)
CASE = Column("case", is_text=True)
MODE = Column("mode", is_text=True)
NOTES = Column("notes", is_text=True)


@dataclass(frozen=True)
class Line:
    """The cells of one line, already formatted and not yet escaped."""

    cells: Mapping[Column, str]
    row: Row | None = None  # which it is about, so that the page can filter it

    def cell(self, column: Column) -> str:
        return one_line(self.cells.get(column, ""))


@dataclass(frozen=True)
class Table:
    lines: Sequence[Line]

    @property
    def columns(self) -> list[Column]:
        """The columns that have something in them, in the order in which the lines name them."""
        named = dict.fromkeys(column for line in self.lines for column in line.cells)
        return [column for column in named if any(line.cell(column) for line in self.lines)]

    def in_pieces(self, size: int) -> list["Table"]:
        starts = range(0, len(self.lines), size)
        return [Table(self.lines[start : start + size]) for start in starts]


def as_text(table: Table, *, without: Collection[Column] = (), empty: str = "") -> list[str]:
    """Draws a table for the terminal: the titles, a rule, and then one text for each line."""
    columns = [column for column in table.columns if column not in without]
    if not columns:
        return []
    # As a row, the titles escape the padding that tabulate gives to headers.
    cells = [[one_line(column.title) for column in columns]]
    cells += [[line.cell(column) or empty for column in columns] for line in table.lines]
    aligns = ["left" if column.is_text else "right" for column in columns]
    text = tabulate(cells, tablefmt="simple", disable_numparse=True, colalign=aligns)
    rule, titles, *body, _ = (each.rstrip() for each in str(text).split("\n"))
    return [titles, rule, *body]
