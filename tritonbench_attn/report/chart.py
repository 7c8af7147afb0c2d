"""A picture of throughput, labelled with the hardware that it was measured on."""

from collections.abc import Sequence
from typing import Any

from tritonbench_attn.errors import UsageError, import_extra, warn
from tritonbench_attn.report.panels import panels
from tritonbench_attn.report.text import device_line, notices
from tritonbench_attn.results.records import Environment
from tritonbench_attn.results.repeats import combine
from tritonbench_attn.results.row import Row

MAX_PANELS = 24


def require_charts() -> None:
    """Raises UsageError, with the install command, unless charts can be drawn."""
    for module in ("altair", "vl_convert"):
        import_extra(module, "report")


def render_picture(
    sources: Sequence[tuple[Sequence[Row], Environment]],
    file_type: str,
    notes: Sequence[str] = (),
) -> str | bytes:
    """Draws a block of panels for each source, which is some rows with their environment."""
    require_charts()
    import vl_convert

    spec = _specification(sources, notes)
    if file_type == "svg":
        return vl_convert.vegalite_to_svg(spec, allowed_base_urls=[])
    return vl_convert.vegalite_to_png(spec, scale=2, allowed_base_urls=[])


def _specification(
    sources: Sequence[tuple[Sequence[Row], Environment]], notes: Sequence[str]
) -> dict[str, Any]:
    import altair as alt

    from tritonbench_attn.report import plots

    drawable = [(found, env) for rows, env in sources if (found := panels(combine(rows)))]
    if not drawable:
        raise UsageError("there is nothing to draw: no row has a time and a right answer")
    styles = plots.Styles([p["backend"] for found, _ in drawable for f in found for p in f.points])
    datasets: dict[str, Any] = {}
    blocks = []
    for found, environment in drawable:
        if len(found) > MAX_PANELS:
            warn(f"drew {MAX_PANELS} of {len(found)} plots; the html format has them all")
        charts = []
        for panel in found[:MAX_PANELS]:
            name = f"points{len(datasets)}"
            datasets[name] = panel.points
            title = alt.Title(f"{panel.op} {panel.mode}", subtitle=panel.title, limit=400)
            chart = plots.throughput(panel, name, styles)
            charts.append(chart.properties(width=360, title=title))
        notice, device = notices(environment, timed=True), device_line(environment)
        if any(point["accuracy"] != "pass" for panel in found for point in panel.points):
            notice.append("Faint marks are imprecise or unchecked.")
        heading = alt.Title(
            device, subtitle=[*notice, *notes], anchor="start", fontSize=14, offset=14
        )
        columns = 2 if len(charts) <= 4 else 3
        blocks.append(alt.concat(*charts, columns=columns, title=heading))
    whole = alt.vconcat(*blocks, padding=14).configure_axis(gridColor="#e8eaed")
    return dict(whole.configure_view(stroke=None).to_dict()) | {"datasets": datasets}
