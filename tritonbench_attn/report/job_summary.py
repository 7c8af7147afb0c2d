"""The Markdown report of saved runs, for a job summary or a pull request."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from tritonbench_attn.gate.causes import Cause
from tritonbench_attn.report import causes, markdown, onset_text
from tritonbench_attn.report.comparison import comparison_blocks
from tritonbench_attn.report.compiled import NOTICE, by_launch, figures_table
from tritonbench_attn.report.markdown import bullets, code_block, escape, table
from tritonbench_attn.report.overview import Overview
from tritonbench_attn.report.since_revision import against_blocks
from tritonbench_attn.report.summary import Summary
from tritonbench_attn.report.text import banner, case_title, coverage_lines
from tritonbench_attn.results.row import Row
from tritonbench_attn.results.runs import Revision

if TYPE_CHECKING:
    from tritonbench_attn.compiler.figures import Figures


def render_markdown(
    overview: Overview,
    metrics: Sequence[str] = (),
    *,
    compiled: Sequence["Figures"] = (),
    most_bytes: int | None = None,
) -> str:
    blocks = _blocks(overview, metrics, compiled)
    return markdown.fit(blocks, most_bytes or markdown.MAX_SUMMARY_BYTES)


def _blocks(
    overview: Overview, metrics: Sequence[str], compiled: Sequence["Figures"]
) -> Iterator[str]:
    """Yields what is wrong before the timings, so that it survives a cut."""
    yield from markdown.opening(overview.outcome)
    for index, cause in enumerate(overview.causes):
        yield _cause(cause, is_full=index < causes.EXPLAINED_IN_FULL)
    yield from _since_baselines(overview)
    for against, _ in overview.compared:
        yield f"### Against {escape(against.label)}"
        yield from against_blocks(against)
    for title, kernels in by_launch(compiled).items():
        yield f"{escape(title)}\n\n{table(figures_table(kernels))}"
    if compiled:
        yield f"{NOTICE}."
    said: set[str] = set()
    for revision in reversed(overview.revisions):
        summary = Summary(_not_shown_above(revision), metrics)
        is_timed = any(row.latency_ms for row in revision.rows)
        lines = [line for line in banner(revision.environment, timed=is_timed) if line not in said]
        said.update(lines)
        yield from map(escape, lines)
        yield from _results(revision, summary)


def _not_shown_above(revision: Revision) -> list[Row]:
    """Leaves out the rows that a table of --against has."""
    rows = []
    for run in revision.runs:
        paired = set(run.header["against"]["olds"]) if "against" in run.header else set()
        paired |= run.old_selves
        rows += [row for row in run.rows if row.backend not in paired or row.status == "skipped"]
    return rows


def _cause(cause: Cause, *, is_full: bool) -> str:
    body = causes.laid_out(cause, is_full=is_full)
    parts = [f"### {escape(causes.title(cause))}", code_block(body)]
    if rerun := causes.rerun(cause):
        parts += ["Rerun it from the top of the checkout:", code_block(rerun)]
    return "\n\n".join(parts)


def _since_baselines(overview: Overview) -> Iterator[str]:
    yield bullets(onset_text.open_sentences(overview))
    for step in overview.since_baselines:
        yield f"### Against the baseline {escape(overview.title_of(step.before))}"
        yield from comparison_blocks(step.comparison, show_all=False)


def _results(revision: Revision, summary: Summary) -> Iterator[str]:
    checks = summary.check_counts()
    if checks.lines:
        yield f"### Checks\n\n{table(checks)}"
        yield bullets(coverage_lines(revision.coverage))
    for case in summary.case_tables():
        yield f"### {escape(case_title(case.row))}\n\n{table(case.table)}"
    sections = {
        "Warnings": summary.warnings(),
        "Skipped": summary.skips(),
        "Notes": summary.notes(),
    }
    yield from (f"### {title}\n\n{bullets(lines)}" for title, lines in sections.items() if lines)
