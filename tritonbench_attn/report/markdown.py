"""Markdown for a pull request or a job summary, in GitHub's dialect."""

import re
from collections.abc import Iterable, Iterator

from tritonbench_attn.phrases import printable
from tritonbench_attn.report.table import Table
from tritonbench_attn.report.text import one_line
from tritonbench_attn.results.outcome import Outcome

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


def opening(outcome: Outcome) -> Iterator[str]:
    """Yields the blocks with which every report starts."""
    yield f"## {escape(outcome.headline)}"
    if outcome.next_step:
        yield f"**Next:** {_with_code_spans(outcome.next_step)}"
    yield bullets(f"Also: {each.text}" for each in outcome.others)


def _with_code_spans(text: str) -> str:
    """Escapes a sentence of ours, except for the commands that it quotes."""
    return re.sub(r"\\`([\w -]+)\\`", r"`\1`", escape(text))
