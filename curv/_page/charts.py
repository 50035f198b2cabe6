"""Helpers that build Plotly traces and axes as plain dicts, and downsample long series."""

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
    """Escape `text`, since Plotly reads labels as HTML."""
    return html.escape(text, quote=False)


def downsample_series(series: Series, points: int, around: Sequence[int] = ()) -> Series:
    """Reduce the series to about `points` values, plus those near each step in `around`.

    Each bucket keeps its minimum, its maximum and one non-finite value, so spikes and gaps stay visible.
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


def curve(x: np.ndarray, y: np.ndarray, name: str, line_colour: str, dash: str = "solid") -> Json:
    """A line trace. A short series also gets markers, without which a single value would be invisible."""
    return {
        "x": x,
        "y": y,
        "name": plain_text(name),
        "mode": "lines+markers" if np.isfinite(y).sum() <= 40 else "lines",
        "line": {"color": line_colour, "dash": dash, "width": 1.5},
        "marker": {"size": 4},
        "hovertemplate": "%{y:.4~g}%{_xother}",  # also shows the step if it differs from the cursor's
    }


def axis(title: str, scale: str = "linear") -> Json:
    log_ticks = {"minorloglabels": "complete", "exponentformat": "e", "minexponent": 4} if scale == "log" else {}
    return {"title": {"text": plain_text(title)}, "type": scale} | log_ticks


def scale_for(values: np.ndarray, span: float) -> str:
    """`"log"` for values that span more than a factor of `span` and are not negative, or else `"linear"`."""
    finite = values[np.isfinite(values)]
    positive = finite[finite > 0]
    return "log" if len(positive) and finite.min() >= 0 and positive.max() / span > positive.min() else "linear"
