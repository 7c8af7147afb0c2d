"""The HTML report: one file, with its scripts inside, that needs no network."""

import json
import shlex
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files
from typing import Any

import jinja2
import vl_convert

from tritonbench_attn import __version__
from tritonbench_attn.errors import ExitCode
from tritonbench_attn.phrases import printable, some
from tritonbench_attn.report import comparison, history, plots, text
from tritonbench_attn.report.change_table import changes_table
from tritonbench_attn.report.matrix import AccuracyMatrix
from tritonbench_attn.report.panels import panels
from tritonbench_attn.report.summary import Summary
from tritonbench_attn.report.table import BACKEND, CASE, MODE
from tritonbench_attn.results.reader import Run
from tritonbench_attn.results.repeats import group_by
from tritonbench_attn.results.row import Row
from tritonbench_attn.results.runs import Revision, current, gaps

# The class in page.css for each exit code of a comparison.
_COLOURS = {
    ExitCode.OK: "pass",
    ExitCode.VERDICT_FAILED: "fail",
    ExitCode.COULD_NOT_RUN: "undecided",
}


def render_page(
    runs: Sequence[Run], threshold_pct: float = 5.0, relative_to: str | None = None
) -> str:
    """Renders the newest results of each device, and their history if `runs` hold one."""
    rows = [row for run in runs for row in run.rows]
    timed_first = sorted(rows, key=lambda row: not row.has_valid_time)
    charts = _Charts([text.one_line(row.backend) for row in timed_first])
    # By the whole label, so that no time stands under another number of threads.
    devices = [
        _Device(newest, history.steps(own, threshold_pct, relative_to), charts)
        for own in group_by(runs, lambda run: text.hardware(run.environment)).values()
        if (newest := current(own))
    ]
    return _template().render(
        devices=devices,
        ops=sorted({row.op for row in rows}),
        modes=list(dict.fromkeys(row.mode for row in rows)),
        colours=charts.styles.colours,
        charts=charts.specifications,
        gaps=gaps(runs),
        threshold_pct=threshold_pct,
        relative_to=relative_to,
        version=__version__,
        style=_asset("page.css"),
        script=_asset("page.js"),
        vega=vl_convert.javascript_bundle().replace("</script", "<\\/script"),  # type: ignore[call-arg]
    )


class _Charts:
    """Collects the page's Vega-Lite specifications. The page finds each by its number."""

    def __init__(self, backends: Sequence[str]) -> None:
        self.styles = plots.Styles(backends)
        self.specifications: list[dict[str, Any]] = []

    def add(self, chart: Any, points: list[dict[str, Any]]) -> dict[str, Any]:
        # Altair takes longer to validate a chart than to build it; the tests draw every kind.
        self.specifications.append(chart.to_dict(validate=False) | {"datasets": {"points": points}})
        backends = list(dict.fromkeys(point["backend"] for point in points))
        return {"number": len(self.specifications) - 1, "backends": backends}


class _Device:
    """What the template shows for one device."""

    def __init__(
        self, revisions: list[Revision], steps: list[history.HistoryStep], charts: _Charts
    ):
        self.revisions, self.steps = revisions[::-1], steps[::-1]
        environment = revisions[-1].environment
        stored = [row for revision in revisions for row in revision.rows]
        self.summary = Summary(stored)
        self.rows = self.summary.rows
        self.name = text.hardware(environment)
        self.notices = text.notices(environment, timed=self.summary.is_timed)
        self.coverage = text.coverage_lines(each for r in revisions for each in r.coverage)
        self.outcomes = Counter(map(text.outcome, self.rows))
        self.matrix = AccuracyMatrix(self.rows)
        self.panels = [
            (panel, charts.add(plots.throughput(panel, "points", charts.styles), panel.points))
            for panel in panels(self.rows)
        ]
        self.trends = [
            (op, mode, charts.add(plots.history(points, "points", charts.styles), points))
            for (op, mode), points in history.trends(steps).items()
        ]

    def skips(self) -> list[list[Row]]:
        skipped = (row for row in self.rows if row.status == "skipped")
        return list(group_by(skipped, lambda row: (row.backend, row.reason)).values())


def _facts(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Flattens a nested record into names and values."""
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from _facts(value, "" if name == "versions" else f"{prefix}{name} ")
        elif value is not None:
            yield f"{prefix}{name}".replace("_", " "), _readable(value)


def _readable(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    return value if isinstance(value, str) else json.dumps(value)


def _commands(revision: Revision) -> list[str]:
    lines = (shlex.join(run.header.get("command", [])) for run in revision.runs)
    return list(filter(None, dict.fromkeys(lines)))


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.globals.update(
        text=text,
        some=some,
        facts=_facts,
        commands=_commands,
        changes_table=changes_table,
        BACKEND=BACKEND,
        CASE=CASE,
        MODE=MODE,
        headline=comparison.headline,
        colour_of=_COLOURS,
        history=history,
    )
    return environment.from_string(_asset("page.html"))


def _asset(name: str) -> str:
    return files("tritonbench_attn.report").joinpath(name).read_text(encoding="utf-8")
