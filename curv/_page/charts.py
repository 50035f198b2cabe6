"""Plotly figures as plain data, cut down to what a screen can show."""

import html
from collections.abc import Sequence
from typing import Any

import numpy as np

from curv._logs.history import Series

Json = dict[str, Any]

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#b8860b", "#56b4e9", "#6a3d9a", "#555555")
ALARM = "#c1121f"
# Around a finding, this many values are kept on each side, however long the run is.
CLOSE_UP = 12


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def plain_text(text: str) -> str:
    """`text` as Plotly needs it to show it literally, since it reads a label as HTML."""
    return html.escape(text, quote=False)


def thinned(series: Series, points: int, around: Sequence[int] = ()) -> Series:
    """About `points` of the series, and those next to each step in `around`.

    Each stretch keeps its lowest value, its highest and one that is not finite, so no spike and no gap is lost.
    """
    steps, values = series
    if len(steps) <= points:
        return series
    width = -(-2 * len(steps) // points)
    stretches = np.pad(values, (0, -len(values) % width), mode="edge").reshape(-1, width)
    finite = np.isfinite(stretches)
    lowest = np.where(finite, stretches, np.inf).argmin(1)
    highest = np.where(finite, stretches, -np.inf).argmax(1)
    first_gap = np.where(finite.all(1), lowest, finite.argmin(1))
    extremes = np.stack([lowest, highest, first_gap]) + np.arange(len(stretches)) * width
    nearby = np.searchsorted(steps, around)[:, None] + np.arange(-CLOSE_UP, CLOSE_UP + 1)
    kept = np.unique(np.concatenate([[0, len(steps)], extremes.ravel(), nearby.ravel()]).clip(0, len(steps) - 1))
    return Series(steps[kept], values[kept])


def curve(x: np.ndarray, y: np.ndarray, name: str, ink: str, dash: str = "solid") -> Json:
    """A line. Where there are few values it has dots too, without which a lone one would not show."""
    return {
        "x": x,
        "y": y,
        "name": plain_text(name),
        "mode": "lines+markers" if np.isfinite(y).sum() <= 40 else "lines",
        "line": {"color": ink, "dash": dash, "width": 1.5},
        "marker": {"size": 4},
        "hovertemplate": "%{y:.4~g}%{_xother}",  # with its own step, if that is not the one pointed at
    }


def axis(title: str, scale: str = "linear") -> Json:
    log_ticks = {"minorloglabels": "complete", "exponentformat": "e", "minexponent": 4} if scale == "log" else {}
    return {"title": {"text": plain_text(title)}, "type": scale} | log_ticks


def scale_for(values: np.ndarray, span: float) -> str:
    """`"log"` for values that span more than a factor of `span` and are not negative, or else `"linear"`."""
    finite = values[np.isfinite(values)]
    positive = finite[finite > 0]
    return "log" if len(positive) and finite.min() >= 0 and positive.max() / span > positive.min() else "linear"
