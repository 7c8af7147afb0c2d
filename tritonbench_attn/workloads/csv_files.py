"""Reads CSV as people and spreadsheets save it."""

import csv
import io
import re
from collections.abc import Iterator

from tritonbench_attn.errors import UsageError, at, warn
from tritonbench_attn.parsing import values
from tritonbench_attn.workloads.case_options import OPTIONS, known_key, normalized
from tritonbench_attn.workloads.entries import Entry, EntryReader
from tritonbench_attn.workloads.expand import check_case_count

_DELIMITERS = ",;\t|"
_HEADER_SEARCH = 50  # lines that are not blank
_SUMMARIES = ("total", "totals", "grand total", "sum", "average", "mean")
_DECIMAL_COMMA = re.compile(r"\s*-?\d+,\d+([eE][+-]?\d+)?\s*")
_THOUSANDS = re.compile(r"\s*[1-9]\d{0,2},\d{3}\s*")


def read_table(text: str, reader: EntryReader) -> list[Entry]:
    lines = text.split("\n")
    start, delimiter = _find_header(lines, {*OPTIONS, *reader.other_keys})
    check_case_count(sum(not _is_blank(line) for line in lines[start + 1 :]))
    rows = _rows("\n".join(lines[start:]), delimiter, start)
    names = _names(*next(rows), reader.other_keys)
    return [
        _entry(line, cells, names, reader, delimiter)
        for line, cells in rows
        if not _is_comment(line, lines[line - 1], cells, names)
        and list(map(normalized, cells)) != names  # joined files repeat their header
    ]


def _is_blank(line: str) -> bool:
    return not line.strip().strip(f'{_DELIMITERS} "') or line.lstrip().startswith("#")


def _find_header(lines: list[str], known: set[str]) -> tuple[int, str]:
    """Returns the header's index and its delimiter. Titles may come before it, but no data."""
    filled = [index for index, line in enumerate(lines) if not _is_blank(line)][:_HEADER_SEARCH]
    if not filled:
        raise UsageError("it is empty")
    best = (0, filled[0], ",")
    for index in filled:
        for delimiter in _DELIMITERS:
            cells = [cell.strip(' "') for cell in lines[index].split(delimiter)]
            score = sum(normalized(cell) in known for cell in cells)
            if score > best[0]:
                best = (score, index, delimiter)
    score, start, delimiter = best
    if not score:
        raise UsageError(
            f"line {start + 1}, column 1: expected a header such as batch,n_heads,seq_len,d_head, "
            f"not {values.quoted(lines[start])}"
        )
    for index in filled[: filled.index(start)]:
        if sum(cell.strip(' "').isdigit() for cell in lines[index].split(delimiter)) > 1:
            raise UsageError(f"line {index + 1}: data above the header, which is line {start + 1}")
    return start, delimiter


def _rows(text: str, delimiter: str, lines_before: int) -> Iterator[tuple[int, list[str]]]:
    rows = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = lines_before + 1
    try:
        for cells in rows:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = lines_before + rows.line_num + 1
    except csv.Error as error:
        raise UsageError(f"line {line}: {error}; check its quotes") from error


def _is_comment(line: int, text: str, cells: list[str], names: list[str]) -> bool:
    """Whether a row is a comment. A spreadsheet's #N/A is not, nor a label like "#3: decode"."""
    if not cells[0].lstrip().startswith("#") or re.match(r"\s*#[\dA-Z/]+[!?]?(\s|$)", cells[0]):
        return False
    if names[0] != "label" or not any(cell.strip(" -").isdigit() for cell in cells[1:]):
        return True
    if re.match(r'\s*("|#\d+\b)', text):
        return False
    with at(f"line {line}"):
        warn(f"left out as a comment. If {values.quoted(cells[0])} is a label, put it in quotes")
    return True


def _names(line: int, cells: list[str], other_keys: tuple[str, ...]) -> list[str]:
    names: list[str] = []
    for column, cell in enumerate(cells, 1):
        with at(f"line {line}, column {column}"):
            name = known_key(cell, "column", other_keys) if cell.strip() else ""
            if name and name in names:
                raise UsageError(f"{name} is also column {names.index(name) + 1}")
        names.append(name)
    return names


def _entry(
    line: int, cells: list[str], names: list[str], reader: EntryReader, delimiter: str
) -> Entry:
    entry = Entry(f"line {line}")
    if cells[0].strip(" :").lower() in _SUMMARIES:
        raise UsageError(f"line {line}, column 1: this row is a {cells[0].strip()!r}: remove it")
    for column, name in enumerate(names[len(cells) :], len(cells) + 1):
        if name:
            raise UsageError(f"line {line}, column {column} ({name}): the row ends before it")
    for column, cell in enumerate(cells, 1):
        name = names[column - 1] if column <= len(names) else ""
        if not name and cell.strip():
            raise UsageError(
                f"line {line}, column {column}: {values.quoted(cell)} is under no heading "
                "(a cell that holds a comma needs quotes)"
            )
        with at(f"line {line}, column {column} ({name})"):
            if name and (value := reader.parse(name, _with_decimal_point(name, cell, delimiter))):
                entry.given[name] = value
    if "batch" in names and not entry.given.keys() & {"batch", "q_lens", "kv_lens"}:
        raise UsageError(f"line {line}, column {names.index('batch') + 1} (batch): it is blank")
    return entry


def _with_decimal_point(name: str, cell: str, delimiter: str) -> str:
    if not (name in OPTIONS and OPTIONS[name].is_swept and _DECIMAL_COMMA.fullmatch(cell)):
        return cell
    if _THOUSANDS.fullmatch(cell):
        as_whole, as_decimal = cell.strip().replace(",", ""), cell.strip().replace(",", ".")
        raise UsageError(f"{values.quoted(cell)} is ambiguous: write {as_whole} or {as_decimal}")
    whole, fraction = cell.strip().lstrip("-").split(",")
    # Where a comma marks decimals, semicolons part the cells. Even there, 30,50 looks like a list.
    is_usual = delimiter != "," and min(len(whole), len(fraction)) < 2
    if not (is_usual or whole == "0" or fraction.startswith("0") or "e" in fraction.lower()):
        raise UsageError(
            f"{values.quoted(cell)} is ambiguous: write {cell.strip().replace(',', '.')} for one "
            "number, or give each value a row of its own"
        )
    return cell.replace(",", ".")
