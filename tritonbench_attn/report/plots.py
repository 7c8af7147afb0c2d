"""The Altair charts. Each reads its points from a dataset by name, so a page can filter them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import altair as alt

from tritonbench_attn.report.panels import Panel
from tritonbench_attn.report.text import number

# Distinct on white and on near-black. Red is kept for regressions.
PALETTE = (
    "#3b7dd8", "#f08a24", "#2ca25f", "#9a6bd1", "#17b0bd", "#b5762f", "#e06bb5", "#a3a521",
    "#7c8794", "#6a5ae0", "#8fbcf0", "#f5bd6b", "#86cf94", "#c9a8ea",
)  # fmt: skip
_SHAPES = ("circle", "square", "diamond", "triangle-up", "cross")
_ROOFLINE = "#8a8f98"
_REGRESSION = "#e5484d"
# The fields of a point that a reader is shown.
FIGURES = ["backend", "case", "result", "interval", "latency", "accuracy"]
TREND_FIGURES = ["backend", "run", "started", "change", "since the first", "regressions"]
_TOOLTIP = [f"{field}:N" for field in FIGURES]
_FAINT_UNLESS_PASS = alt.condition("datum.accuracy == 'pass'", alt.value(1), alt.value(0.35))
_BAR_HEIGHT = 28
_MOST_TICKS = 10
_MOST_HEADROOM = 4
_LEAST_RANGE = (0.95, 1.05)  # of a history's axis, so that noise is not blown up into a trend


class Styles:
    """One colour and shape for each backend, the same in every chart of a report."""

    def __init__(self, backends: Sequence[str]) -> None:
        names = list(dict.fromkeys(backends))
        self.colours = {name: PALETTE[i % len(PALETTE)] for i, name in enumerate(names)}
        self.shapes = {name: _SHAPES[i % len(_SHAPES)] for i, name in enumerate(names)}

    def colour(self, legend: Any = None) -> Any:
        return alt.Color("backend:N", scale=_scale(self.colours), legend=legend, title=None)

    def shape(self, legend: Any = None) -> Any:
        return alt.Shape("backend:N", scale=_scale(self.shapes), legend=legend, title=None)


def _scale(values: Mapping[str, str]) -> Any:
    return alt.Scale(domain=list(values), range=list(values.values()))


def throughput(panel: Panel, dataset: str, styles: Styles) -> Any:
    """Draws lines against length with their legend, or bars if there is only one length."""
    if len(panel.lengths) == 1:
        return bars(panel, dataset, styles)
    return lines(panel, dataset, styles, alt.Legend(labelLimit=240))


def lines(panel: Panel, dataset: str, styles: Styles, legend: Any = None) -> Any:
    base = alt.Chart(alt.NamedData(dataset))
    ticks = panel.lengths[:: math.ceil(len(panel.lengths) / _MOST_TICKS)]
    x = alt.X(
        "length:Q",
        title=panel.x_title,
        scale=alt.Scale(type="log", base=2, nice=False, padding=12),
        axis=alt.Axis(values=ticks, format="d", labelOverlap=True),
    )
    y, colour = alt.Y("value:Q", title=panel.y_title), styles.colour(legend)
    layers = [
        base.mark_line(strokeWidth=2).encode(x, y, colour),
        base.mark_rule(strokeWidth=1.5).encode(x, colour, y="low:Q", y2="high:Q"),
        base.mark_point(filled=True, size=70).encode(
            x, y, colour, styles.shape(legend), opacity=_FAINT_UNLESS_PASS, tooltip=_TOOLTIP
        ),
    ]
    if 0 < _highest(panel, "roofline") <= _MOST_HEADROOM * _highest(panel, "value"):
        roof = base.transform_aggregate(roof="max(roofline)", groupby=["length"])
        last = roof.transform_joinaggregate(last="max(length)").transform_filter(
            "datum.length == datum.last"
        )
        label = last.mark_text(text="roofline", align="right", dy=10, color=_ROOFLINE)
        line = roof.mark_line(strokeDash=[5, 4], color=_ROOFLINE)
        layers += [line.encode(x, y="roof:Q"), label.encode(x, y="roof:Q")]
    return alt.layer(*layers, *_distant_roofline(base, panel)).properties(height=240)


def bars(panel: Panel, dataset: str, styles: Styles) -> Any:
    base = alt.Chart(alt.NamedData(dataset))
    order = alt.EncodingSortField("rank", op="min")
    y = alt.Y("backend:N", title=None, sort=order, axis=alt.Axis(labelLimit=150))
    x = alt.X("value:Q", title=panel.y_title, axis=alt.Axis(tickCount=5))
    layers = [
        base.mark_bar().encode(x, y, styles.colour(), opacity=_FAINT_UNLESS_PASS, tooltip=_TOOLTIP),
        base.mark_rule(strokeWidth=2).encode(y, x="low:Q", x2="high:Q"),
    ]
    if 0 < _highest(panel, "roofline") <= _MOST_HEADROOM * _highest(panel, "value"):
        roof = base.transform_aggregate(roof="max(roofline)")
        label = roof.mark_text(text="roofline", align="right", dx=-4, y=8, color=_ROOFLINE)
        line = roof.mark_rule(strokeDash=[5, 4], color=_ROOFLINE)
        layers += [line.encode(x="roof:Q"), label.encode(x="roof:Q")]
    height = _BAR_HEIGHT * len({point["backend"] for point in panel.points})
    return alt.layer(*layers, *_distant_roofline(base, panel)).properties(height=height)


def _highest(panel: Panel, field: str) -> float:
    return max(float(point[field] or 0) for point in panel.points)


def _distant_roofline(base: Any, panel: Panel) -> list[Any]:
    """Returns a note in place of a roofline so high that it would flatten everything else."""
    roof = _highest(panel, "roofline")
    if roof <= _MOST_HEADROOM * _highest(panel, "value"):
        return []
    note = f"roofline: up to {number(roof)}, off the scale"
    once = base.transform_aggregate(points="count()")
    return [once.mark_text(text=note, align="right", x="width", y=-8, color=_ROOFLINE)]


def history(points: Sequence[Mapping[str, Any]], dataset: str, styles: Styles) -> Any:
    """Draws each backend's time by revision, with a ring where something regressed."""
    base = alt.Chart(alt.NamedData(dataset))
    labels = dict.fromkeys(point["run"] for point in points)
    indexes = [*_LEAST_RANGE, *(point["share"] for point in points)]
    x = alt.X(
        "run:O",
        title=None,
        scale=alt.Scale(domain=list(labels)),
        axis=alt.Axis(labelAngle=-40, labelOverlap=True),
    )
    y = alt.Y(
        "share:Q",
        title="time against its first run",
        scale=alt.Scale(domain=[min(indexes), max(indexes)], zero=False, padding=14),
        axis=alt.Axis(format="~%", tickCount=5),
    )
    tooltip = [f"{field}:N" for field in TREND_FIGURES]
    rings = base.transform_filter("datum.regressions > 0").mark_point(
        size=300, strokeWidth=2.5, opacity=1, color=_REGRESSION
    )
    return alt.layer(
        base.mark_line(strokeWidth=2).encode(x, y, styles.colour(), order="step:Q"),
        rings.encode(x, y, description=alt.value("regression")),
        base.mark_point(filled=True, size=70, opacity=1).encode(
            x, y, styles.colour(), styles.shape(), tooltip=tooltip
        ),
    ).properties(height=240)
