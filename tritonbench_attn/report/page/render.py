"""Fills the page's template. Its figures are the cells of the tables that the terminal prints."""

import json
import shlex
from collections.abc import Iterator, Mapping
from importlib.resources import files
from typing import Any

import jinja2
import vl_convert

from tritonbench_attn import __version__
from tritonbench_attn.phrases import printable
from tritonbench_attn.report import causes, onset_text, since_revision, text
from tritonbench_attn.report.change_table import ROWS_SHOWN, changes_table
from tritonbench_attn.report.comparison import tally_lines
from tritonbench_attn.report.gate_text import probes_table
from tritonbench_attn.report.outcomes import outcome_of_comparison
from tritonbench_attn.report.overview import Overview
from tritonbench_attn.report.page.charts import Charts
from tritonbench_attn.report.page.error_picture import error_picture
from tritonbench_attn.report.panels import panels
from tritonbench_attn.report.summary import Summary
from tritonbench_attn.report.table import BACKEND, Table
from tritonbench_attn.results.repeats import group_by
from tritonbench_attn.results.runs import Revision
from tritonbench_attn.revisions.change import Change, Kind
from tritonbench_attn.revisions.compare import Comparison
from tritonbench_attn.revisions.onsets import onsets

_FINE = (Kind.SAME, Kind.REFERENCE)


def render_page(overview: Overview) -> str:
    rows = [row for run in (*overview.baseline, *overview.runs) for row in run.rows]
    timed = [row for row in rows if row.has_valid_time]
    charts = Charts([text.one_line(row.backend) for row in (*timed, *rows)])
    # By the whole label, so that no time stands under another number of threads.
    by_device = group_by(reversed(overview.revisions), lambda r: text.hardware(r.environment))
    devices = [_Device(name, revisions, charts) for name, revisions in by_device.items()]
    shown = [case for device in devices for case in device.cases]
    histories = [
        (history, onsets(history), charts.trends(history))
        for history in overview.histories
        if len(history.points) > 1
    ]
    bundle = vl_convert.javascript_bundle() if charts.specifications else ""  # type: ignore[call-arg]
    return _template().render(
        overview=overview,
        outcome=overview.outcome,
        devices=devices,
        histories=[
            (history, found, trends) for history, found, trends in histories if found or trends
        ],
        ops=sorted({case.row.op for case in shown}),
        modes=list(dict.fromkeys(case.row.mode for case in shown)),
        backends=list(dict.fromkeys(x.cell(BACKEND) for case in shown for x in case.table.lines)),
        colours=charts.styles.colours,
        charts=charts.specifications,
        version=__version__,
        style=_asset("page.css"),
        script=_asset("page.js"),
        vega=bundle.replace("</script", "<\\/script"),
    )


class _Device:
    """What the template shows of one device's newest results."""

    def __init__(self, name: str, revisions: list[Revision], charts: Charts) -> None:
        self.name, self.revisions = name, revisions  # newest first
        self.environment = revisions[0].environment
        stored = [row for revision in reversed(revisions) for row in revision.rows]
        self.summary = Summary([row for row in stored if not row.probe])
        self.cases = self.summary.case_tables()
        self.rankings = self.summary.rankings()
        self.charts = [charts.throughput(panel) for panel in panels(self.summary.rows)]
        self.notices = text.notices(self.environment, timed=self.summary.is_timed)
        self.coverage = text.coverage_lines(each for r in revisions for each in r.coverage)
        trials = [row for r in revisions for run in r.runs if run.is_gate for row in run.rows]
        by_kernel = group_by(trials, lambda row: row.backend).items()
        self.gates: dict[str, Table] = {name: probes_table(own) for name, own in by_kernel}
        self.skips = self.summary.skips() + Summary(trials).skips()


def _worth_reading(comparison: Comparison) -> list[Change]:
    return [change for change in comparison.changes if change.kind not in _FINE]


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
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.globals.update(
        text=text,
        causes=causes,
        onset_text=onset_text,
        since_revision=since_revision,
        changes_table=changes_table,
        commands=_commands,
        error_picture=error_picture,
        facts=_facts,
        outcome_of_comparison=outcome_of_comparison,
        tally_lines=tally_lines,
        worth_reading=_worth_reading,
        BACKEND=BACKEND,
        ROWS_SHOWN=ROWS_SHOWN,
    )
    return environment.get_template("page.html")


def _asset(name: str) -> str:
    return files("tritonbench_attn.report.page").joinpath(name).read_text(encoding="utf-8")
