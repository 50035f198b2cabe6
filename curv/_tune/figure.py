"""Draws the tuning figure with matplotlib."""

from collections.abc import Sequence

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, LogLocator, NullFormatter

from curv._tune.panels import TuningPanel

_FORMATS = {"line": ".-", "dot": ".", "cross": "x", "star": "*"}


def tuning_figure(title: str, panels: Sequence[TuningPanel]) -> Figure:
    size = 3 + 3 * len(panels), 4
    figure, (row,) = plt.subplots(1, len(panels), figsize=size, layout="constrained", squeeze=False)
    for axes, panel in zip(row, panels, strict=True):
        _draw(axes, panel)
    figure.suptitle(title, wrap=True, parse_math=False)
    return figure


def _draw(axes: Axes, panel: TuningPanel) -> None:
    for series in panel.series:
        colour = "grey" if series.colour is None else f"C{series.colour}"
        size = 15 if series.style == "star" else 6
        axes.plot(series.x, series.y, _FORMATS[series.style], color=colour, lw=1, ms=size, label=series.name)
    for guide in panel.guides:
        line, span = (axes.axvline, axes.axvspan) if guide.axis == "x" else (axes.axhline, axes.axhspan)
        line(guide.at, color="grey", linestyle="--", label=guide.name)
        if guide.interval:
            span(*guide.interval, color="grey", alpha=0.12)
    axes.set(title=panel.title, xlabel=panel.x_label, ylabel=panel.y_label, xscale="log", yscale=panel.y_scale)
    if panel.y_range:
        axes.set_ylim(*panel.y_range)
    if panel.series:
        axes.xaxis.set_major_locator(FixedLocator(panel.x_ticks) if panel.x_ticks else LogLocator(subs=(1, 3)))
    axes.xaxis.set_major_formatter("{x:,g}")
    axes.xaxis.set_minor_formatter(NullFormatter())
    if legend := {name: handle for handle, name in zip(*axes.get_legend_handles_labels(), strict=True)}:
        axes.legend(legend.values(), legend.keys(), frameon=False, fontsize=8)
