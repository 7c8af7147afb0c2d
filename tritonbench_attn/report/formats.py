"""The formats of `report`. Each imports its libraries only when it is asked for."""

import csv
import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tritonbench_attn.errors import warn
from tritonbench_attn.phrases import printable
from tritonbench_attn.report.chart import render_picture, require_charts
from tritonbench_attn.report.dashboards import render_bencher, render_github_benchmark, render_hud
from tritonbench_attn.report.junit import render_junit
from tritonbench_attn.report.markdown import render_markdown
from tritonbench_attn.report.text import one_line, wrap
from tritonbench_attn.results.frame import COLUMNS, records
from tritonbench_attn.results.reader import Run
from tritonbench_attn.results.runs import Revision, current, gaps

_FORMULA_STARTS = ("=", "+", "-", "@")


@dataclass(frozen=True)
class ReportRequest:
    runs: Sequence[Run]
    metrics: Sequence[str] = ()
    benchmark_name: str = "tritonbench-attn"
    threshold_pct: float = 5.0
    relative_to: str | None = None

    def current(self) -> list[Revision]:
        """Returns the newest results, for the formats that have room for one value a row."""
        revisions = current(self.runs)
        kept = sum(len(revision.rows) for revision in revisions)
        if older := sum(len(run.rows) for run in self.runs) - kept:
            warn(
                f"left out {older} row(s) whose case a newer run measured with other code or timers"
            )
        return revisions


def _table(request: ReportRequest) -> str:
    from tritonbench_attn.report.terminal import render_table

    tables = (
        render_table(r.rows, r.environment, metrics=request.metrics, coverage=r.coverage)
        for r in request.current()
    )
    notices = "".join(f"{wrap(line)}\n" for line in _incomplete(request))
    return notices + "\n\n\n".join(tables) + "\n"


def _html(request: ReportRequest) -> str:
    require_charts()
    from tritonbench_attn.report.page import render_page

    return render_page(request.runs, request.threshold_pct, request.relative_to)


def _picture(request: ReportRequest, file_type: str) -> str | bytes:
    sources = [(revision.rows, revision.environment) for revision in request.current()]
    return render_picture(sources, file_type, _incomplete(request))


def _incomplete(request: ReportRequest) -> list[str]:
    return [one_line(f"Incomplete: {sentence}.") for sentence in gaps(request.runs)]


def _markdown(request: ReportRequest) -> str:
    return render_markdown(request.current(), gaps(request.runs), request.metrics)


FORMATS: dict[str, Callable[[ReportRequest], str | bytes]] = {
    "table": _table,
    "markdown": _markdown,
    "csv": lambda request: render_csv(request.runs),
    "junit": lambda request: render_junit(request.current(), gaps(request.runs)),
    "hud": lambda request: render_hud(request.current(), request.benchmark_name),
    "github-benchmark": lambda request: render_github_benchmark(request.current()),
    "bencher": lambda request: render_bencher(request.current()),
    "html": _html,
    "png": lambda request: _picture(request, "png"),
    "svg": lambda request: _picture(request, "svg"),
}
# The formats that each of `report`'s options has an effect on.
OPTIONS = {
    "metrics": ("table", "markdown"),
    "benchmark_name": ("hud",),
    "threshold": ("html",),
    "relative_to": ("html",),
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
