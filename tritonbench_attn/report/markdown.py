"""Markdown for a pull request or a job summary, in GitHub's dialect."""

import re
from collections.abc import Iterable, Iterator, Sequence

from tritonbench_attn.phrases import printable
from tritonbench_attn.report.summary import Summary
from tritonbench_attn.report.table import Table
from tritonbench_attn.report.text import (
    banner,
    case_title,
    cause,
    coverage_lines,
    explanation,
    one_line,
    outcome,
    row_title,
)
from tritonbench_attn.results.row import Row
from tritonbench_attn.results.runs import Revision

MAX_SUMMARY_BYTES = 1_000_000  # GitHub drops a job summary over 1 MiB

MAX_COMMENT_BYTES = 65_000  # GitHub refuses a comment over 65,536 characters
_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;", "@": "@&#8203;"}  # "@name" would notify
# An underscore inside a word is plain text already.
_SPECIAL = re.compile(r"[&<>@\\`*\[\]|~#$]|(?<![^\W_])_|_(?![^\W_])|^[-+=](?!\d)|(?<=\d)[.)](?= )")


def escape(text: object) -> str:
    """Puts `text` on one line, and escapes it so that it stays text wherever it is put."""
    return _SPECIAL.sub(lambda found: _ENTITIES.get(found[0], f"\\{found[0]}"), one_line(text))


def code_block(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{printable(text)}\n{fence}"


def table(drawn: Table) -> str:
    columns = drawn.columns
    titles = [escape(column.title) for column in columns]
    rules = [":--" if column.is_text else "--:" for column in columns]
    body = [[escape(line.cell(column)) for column in columns] for line in drawn.lines]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (titles, rules, *body))


def bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {escape(line)}" for line in lines)


def fit(blocks: Iterable[str], most_bytes: int) -> str:
    """Joins as many of `blocks` as fit. If that is not all of them, a last line says so."""
    notice = "**Cut short to fit GitHub's size limit.** The html format has everything."
    kept, room = [], most_bytes - len(notice) - 1
    for block in filter(None, blocks):
        room -= len(block.encode()) + 2
        if room < 0:
            kept.append(notice)
            break
        kept.append(block)
    return "\n\n".join(kept) + "\n"


def render_markdown(
    revisions: Sequence[Revision], gaps: Sequence[str] = (), metrics: Sequence[str] = ()
) -> str:
    blocks = ["## Attention benchmark", *(f"**Incomplete:** {escape(line)}" for line in gaps)]
    for revision in reversed(revisions):
        blocks.extend(_revision(revision, Summary(revision.rows, metrics)))
    return fit(blocks, MAX_SUMMARY_BYTES)


def _revision(revision: Revision, summary: Summary) -> Iterator[str]:
    """Yields a revision's blocks. Failures come before timings, so that they survive a cut."""
    yield from map(escape, banner(revision.environment, timed=summary.is_timed))
    checks = summary.check_counts()
    if checks.lines:
        yield f"### Checks\n\n{table(checks)}"
        yield bullets(coverage_lines(revision.coverage))
    if failures := summary.failures():
        yield f"### Failures ({len(failures)})"
        yield from map(_failure, failures)
    for case in summary.case_tables():
        yield f"### {escape(case_title(case.row))}\n\n{table(case.table)}"
    sections = {
        "Warnings": summary.warnings(),
        "Skipped": summary.skips(),
        "Notes": summary.notes(),
    }
    yield from (f"### {title}\n\n{bullets(lines)}" for title, lines in sections.items() if lines)


def _failure(row: Row) -> str:
    parts = [f"**{outcome(row)}**: {escape(row_title(row))}", escape(cause(row))]
    parts += [code_block(text) for text in (explanation(row), row.repro) if text]
    return "\n\n".join(filter(None, parts))
