"""A result of `tune` on the page: its sentences, its table, and its figure for Plotly."""

from curv._page.style import ALARM, PART_COLOURS, Json, plain_text
from curv._tune.panels import Guide, PanelSeries, TuningPanel
from curv._tune.result import Tuning, panels_of

GREY = "#8a94a2"
_MARKERS: dict[str, Json] = {
    "line": {"size": 5},
    "dot": {},
    "cross": {"symbol": "x", "color": ALARM},
    "star": {"symbol": "star", "size": 16},
}


def tuning_section(name: str, tuning: Tuning) -> Json:
    """The template's variables for one result."""
    return {
        "name": name,
        "headline": tuning._headline(),
        "rows": tuning._rows(),
        "footnotes": tuning._footnotes(),
        "charts": [
            {"title": panel.title, "reading": panel.reading, "figure": _figure(panel)}
            for panel in panels_of(tuning)
            if panel.series
        ],
    }


def _figure(panel: TuningPanel) -> Json:
    names = [series.name for series in panel.series]
    data = [_trace(series) | {"showlegend": names.index(series.name) == i} for i, series in enumerate(panel.series)]
    x_axis = _axis(panel.x_label, "log") | ({"tickmode": "array", "tickvals": panel.x_ticks} if panel.x_ticks else {})
    y_axis = _axis(panel.y_label, panel.y_scale) | ({"range": list(panel.y_range)} if panel.y_range else {})
    layout = {"height": 340, "hovermode": "closest", "showlegend": True, "xaxis": x_axis, "yaxis": y_axis}
    return {"data": data, "layout": layout | {"shapes": list(map(_shape, panel.guides))}}


def _axis(title: str, scale: str) -> Json:
    return {"title": {"text": plain_text(title)}, "type": scale}


def _trace(series: PanelSeries) -> Json:
    ink = GREY if series.colour is None else PART_COLOURS[series.colour % len(PART_COLOURS)]
    return {
        "x": list(series.x),
        "y": list(series.y),
        "name": plain_text(series.name),
        "mode": "lines+markers" if series.style == "line" else "markers",
        "line": {"color": ink, "width": 1.5},
        "marker": {"color": ink} | _MARKERS[series.style],
        "legendgroup": series.name,
        "text": list(series.tooltips),
        "hovertemplate": "%{text}",
    }


def _shape(guide: Guide) -> Json:
    along, across = ("x", "y") if guide.axis == "x" else ("y", "x")
    ends = {f"{along}0": guide.at, f"{along}1": guide.at, f"{across}0": 0, f"{across}1": 1, f"{across}ref": "paper"}
    return ends | {"type": "line", "line": {"color": GREY, "dash": "dash"}, "name": guide.name, "showlegend": True}
