"""Draws the tuning figure with Plotly."""

import numpy as np

from curv._page.charts import ALARM, Json, axis, colour, curve
from curv._tune.panels import Guide, PanelSeries, TuningPanel
from curv._tune.result import Tuning, panels_of

GREY = "#8a94a2"
_MARKERS: dict[str, Json] = {
    "dot": {},
    "cross": {"symbol": "x", "color": ALARM},
    "star": {"symbol": "star", "size": 16},
}


def tuning_charts(tuning: Tuning) -> list[Json]:
    """The cost of each batch size, its rates, and the branches that both come from."""
    return [_chart(panel) for panel in reversed(panels_of(tuning)) if panel.series]


def _chart(panel: TuningPanel) -> Json:
    names = [series.name for series in panel.series]
    data = [_trace(series) | {"showlegend": names.index(series.name) == i} for i, series in enumerate(panel.series)]
    x_axis = axis(panel.x_label, "log") | ({"tickvals": list(panel.x_ticks)} if panel.x_ticks else {})
    y_axis = axis(panel.y_label, panel.y_scale) | ({"range": list(panel.y_range)} if panel.y_range else {})
    layout = {"height": 360, "hovermode": "closest", "showlegend": True, "xaxis": x_axis, "yaxis": y_axis}
    return {"data": data, "layout": layout | {"shapes": list(map(_shape, panel.guides))}}


def _trace(series: PanelSeries) -> Json:
    ink = GREY if series.colour is None else colour(series.colour)
    trace = curve(np.array(series.x), np.array(series.y), series.name, ink)
    if series.style != "line":
        trace |= {"mode": "markers", "marker": {"color": ink} | _MARKERS[series.style]}
    return trace | {"legendgroup": series.name, "text": list(series.tooltips), "hovertemplate": "%{text}"}


def _shape(guide: Guide) -> Json:
    along, across = ("x", "y") if guide.axis == "x" else ("y", "x")
    ends = {f"{along}0": guide.at, f"{along}1": guide.at, f"{across}0": 0, f"{across}1": 1, f"{across}ref": "paper"}
    return ends | {"type": "line", "line": {"color": GREY, "dash": "dash"}, "name": guide.name, "showlegend": True}
