"""Collects the page's Vega-Lite specifications. page.js finds each by its number."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tritonbench_attn.report import plots
from tritonbench_attn.report.panels import Panel
from tritonbench_attn.report.text import one_line, percent_change
from tritonbench_attn.results.repeats import group_by
from tritonbench_attn.revisions.change import REGRESSIONS
from tritonbench_attn.revisions.estimates import mean_effect
from tritonbench_attn.revisions.history import History

Points = list[dict[str, Any]]
_DATASET = "points"


@dataclass(frozen=True)
class Chart:
    number: int
    title: str
    subtitle: str
    backends: list[str]


class Charts:
    def __init__(self, backends: Sequence[str]) -> None:
        self.styles = plots.Styles(backends)
        self.specifications: list[dict[str, Any]] = []

    def throughput(self, panel: Panel) -> Chart:
        """Adds lines against length, and the bars that stand in when one length is left."""
        kinds = {"bars": plots.bars(panel, _DATASET, self.styles)}
        if len(panel.lengths) > 1:
            kinds["lines"] = plots.lines(panel, _DATASET, self.styles)
        return self._add(
            f"{panel.op} {panel.mode}", panel.title, kinds, panel.points, plots.FIGURES
        )

    def trends(self, history: History) -> list[Chart]:
        charts = []
        for (op, mode), points in trend_points(history).items():
            kinds = {"lines": plots.history(points, _DATASET, self.styles)}
            charts.append(self._add(f"{op} {mode}", "", kinds, points, plots.TREND_FIGURES))
        return charts

    def _add(
        self, title: str, subtitle: str, kinds: dict[str, Any], points: Points, figures: list[str]
    ) -> Chart:
        # Altair takes longer to validate a chart than to build it; the tests draw every kind.
        drawings = {name: chart.to_dict(validate=False) for name, chart in kinds.items()}
        self.specifications.append(drawings | {"points": points, "figures": figures})
        backends = list(dict.fromkeys(point["backend"] for point in points))
        return Chart(len(self.specifications) - 1, title, subtitle, backends)


def trend_points(history: History) -> dict[tuple[str, str], Points]:
    """Returns the points of each op and mode's chart: a backend's time as a share of its first.

    Each step multiplies by the geometric mean over the cases that both of its ends have, so
    adding or dropping a case does not move the line.
    """
    shares: dict[tuple[str, str, str], float] = {}
    charts: dict[tuple[str, str], Points] = {}
    for number, point in enumerate(history.points):
        changes = history.steps[number - 1].comparison.changes if number else []
        by_line = group_by(changes, lambda c: (c.row.op, c.row.mode, c.row.backend))
        rows = (row for run in point.runs for row in run.rows if row.has_valid_time)
        timed = dict.fromkeys((row.op, row.mode, row.backend) for row in rows)
        for line in timed | dict.fromkeys(shares):
            own = by_line.get(line, [])
            regressions = sum(change.kind in REGRESSIONS for change in own)
            if line not in timed and not regressions:
                continue
            effects = [change.effect for change in own if change.effect]
            ratio = mean_effect(effects).ratio if effects else None
            shares[line] = shares.get(line, 1.0) * (ratio or 1.0)
            op, mode, backend = line
            charts.setdefault((op, mode), []).append(
                {
                    "backend": one_line(backend),
                    "step": number,
                    "run": one_line(point.label),
                    "started": one_line(point.started or "unknown"),
                    "share": shares[line],
                    "change": percent_change(ratio) if ratio else "not compared",
                    "since the first": percent_change(shares[line]),
                    "regressions": regressions,
                }
            )
    return charts
