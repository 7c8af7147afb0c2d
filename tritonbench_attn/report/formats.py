"""The formats of `report`. Each imports its libraries only when it is asked for."""

import csv
import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tritonbench_attn.errors import warn
from tritonbench_attn.phrases import printable
from tritonbench_attn.report.chart import render_picture, require_charts
from tritonbench_attn.report.dashboards import render_bencher, render_github_benchmark, render_hud
from tritonbench_attn.report.text import one_line, opening, wrap
from tritonbench_attn.results.frame import COLUMNS, records
from tritonbench_attn.results.reader import Run
from tritonbench_attn.results.runs import Revision

if TYPE_CHECKING:
    from tritonbench_attn.report.overview import Overview

_FORMULA_STARTS = ("=", "+", "-", "@")


@dataclass(frozen=True)
class ReportRequest:
    overview: "Overview"
    metrics: Sequence[str] = ()
    benchmark_name: str = "tritonbench-attn"

    def current(self) -> list[Revision]:
        """Returns the newest results, for the formats that have room for one value a row."""
        runs, revisions = self.overview.runs, self.overview.revisions
        kept = sum(len(revision.rows) for revision in revisions)
        if older := sum(len(run.rows) for run in runs) - kept:
            warn(
                f"left out {older} row(s) whose case a newer run measured with other code or timers"
            )
        return revisions


def _table(request: ReportRequest) -> str:
    from tritonbench_attn.report import onset_text
    from tritonbench_attn.report.since_revision import against_table
    from tritonbench_attn.report.terminal import render_table

    overview = request.overview
    parts = [opening(overview.outcome), *map(wrap, onset_text.open_sentences(overview))]
    for revision in request.current():
        rows, environment, coverage = revision.rows, revision.environment, revision.coverage
        parts.append(render_table(rows, environment, metrics=request.metrics, coverage=coverage))
    parts += [against_table(*each) for each in overview.compared]
    return "\n\n".join(parts) + "\n"


def _markdown(request: ReportRequest) -> str:
    from tritonbench_attn.report.job_summary import render_markdown

    return render_markdown(request.overview, request.metrics)


def _junit(request: ReportRequest) -> str:
    from tritonbench_attn.report.junit import render_junit

    return render_junit(request.overview)


def _annotations(request: ReportRequest) -> str:
    from tritonbench_attn.report.annotations import render_annotations

    return render_annotations(request.overview)


def _html(request: ReportRequest) -> str:
    require_charts()
    from tritonbench_attn.report.page.render import render_page

    return render_page(request.overview)


def _picture(request: ReportRequest, file_type: str) -> str | bytes:
    sources = [(revision.rows, revision.environment) for revision in request.current()]
    outcome = request.overview.outcome
    notes = [one_line(outcome.headline)] if outcome.complaints else []
    notes += [one_line(each.text) for each in outcome.others]
    return render_picture(sources, file_type, notes)


FORMATS: dict[str, Callable[[ReportRequest], str | bytes]] = {
    "table": _table,
    "markdown": _markdown,
    "csv": lambda request: render_csv(request.overview.runs),
    "junit": _junit,
    "annotations": _annotations,
    "hud": lambda request: render_hud(request.current(), request.benchmark_name),
    "github-benchmark": lambda request: render_github_benchmark(request.current()),
    "bencher": lambda request: render_bencher(request.current()),
    "html": _html,
    "png": lambda request: _picture(request, "png"),
    "svg": lambda request: _picture(request, "svg"),
}
_WITH_AN_OUTCOME = ("table", "markdown", "junit", "annotations", "html", "png", "svg")
# The formats that each of `report`'s options has an effect on.
OPTIONS = {
    "metrics": ("table", "markdown"),
    "benchmark_name": ("hud",),
    "baseline": _WITH_AN_OUTCOME,
    "threshold": _WITH_AN_OUTCOME,
    "relative_to": _WITH_AN_OUTCOME,
}
SUFFIXES = {
    ".txt": "table",
    ".md": "markdown",
    ".csv": "csv",
    ".xml": "junit",
    ".html": "html",
    ".png": "png",
    ".svg": "svg",
}


def render_csv(runs: Sequence[Run]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(COLUMNS)
    writer.writerows([_cell(record[name]) for name in COLUMNS] for record in records(runs))
    return text.getvalue()


def _cell(value: object) -> object:
    if value is None or isinstance(value, int | float):
        return value
    text = printable(value)
    # A leading quote makes a spreadsheet take the cell as text.
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text
