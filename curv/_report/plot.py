"""The figure of `Report.plot`."""

import math

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from curv._report.block import LabelledBlocks
from curv._report.spectra import STYLES, downsample_spectrum

MOST_PANELS = 16
MOST_NAMED = 12


def report_figure(title: str, blocks: LabelledBlocks) -> Figure:
    """The spectra of `blocks`, of which the last is the total."""
    figure = _panels(blocks) if len(blocks) <= MOST_PANELS else _overlay(blocks)
    figure.suptitle(title)
    return figure


def _panels(blocks: LabelledBlocks) -> Figure:
    """One panel for each block."""
    columns = math.ceil(math.sqrt(len(blocks)))
    rows = math.ceil(len(blocks) / columns)
    figure = plt.figure(figsize=(3.6 * columns, 2.6 * rows + 1), layout="constrained")
    first = None
    for index, (label, block) in enumerate(blocks):
        axes = figure.add_subplot(rows, columns, index + 1, sharex=first, sharey=first)
        first = first or axes
        for kind, (name, colour) in STYLES.items():
            axes.plot(*downsample_spectrum(block.spectra[kind]), ".-", color=colour, label=name, markersize=3)
        axes.set_title(f"{label}\n{block.method}", fontsize=9, parse_math=False)
    _log_log(figure.axes)
    figure.legend(handles=figure.axes[0].lines, loc="outside lower center", ncols=len(STYLES), frameon=False)
    return figure


def _overlay(blocks: LabelledBlocks) -> Figure:
    """One panel for each kind of spectrum, with all blocks in it, above charts of the top eigenvalues."""
    *parameters, (_, total) = blocks
    figure = plt.figure(figsize=(13, 8), layout="constrained")
    top, bottom = figure.subfigures(2, squeeze=False)[:, 0]
    depth = ScalarMappable(Normalize(1, len(parameters)), "viridis")
    colours = depth.to_rgba(np.arange(1, len(parameters) + 1))
    panels = top.subplots(1, len(STYLES), sharex=True, sharey=True)
    for axes, (kind, (name, _)) in zip(panels, STYLES.items(), strict=True):
        for colour, (_, block) in zip(colours, parameters, strict=True):
            axes.plot(*downsample_spectrum(block.spectra[kind]), color=colour, linewidth=0.6)
        axes.plot(*downsample_spectrum(total.spectra[kind]), color="black", label=f"total, {total.method}")
        axes.set_title(name)
    _log_log(list(panels))
    panels[0].legend(loc="lower left")
    top.colorbar(depth, ax=panels, label="position in the model")

    profile, sharpest = bottom.subplots(1, 2, width_ratios=[3, 2])
    for kind, statistic in (("hess", "H_l2"), ("sigma", "sigma_l2")):
        tops = [block[statistic] for _, block in parameters]
        profile.plot(range(1, len(tops) + 1), tops, ".", color=STYLES[kind][1], label=statistic)
    profile.set(xlabel="position in the model", title="Top eigenvalue of each parameter")
    if any(block["H_l2"] > 0 for _, block in parameters):
        profile.set_yscale("log", nonpositive="mask")
    profile.legend()
    ranked = sorted(((b["H_l2"], label) for label, b in parameters if b["H_l2"] >= 0))[-MOST_NAMED:]
    sharpest.barh(range(len(ranked)), [value for value, _ in ranked], color=STYLES["hess"][1])
    sharpest.set_yticks(range(len(ranked)), [label for _, label in ranked], fontsize=8, parse_math=False)
    sharpest.set(xlabel="H_l2", title="The sharpest parameters")
    return figure


def _log_log(panels: list[Axes]) -> None:
    """Label panels that share their axes, and make those logarithmic unless there is nothing to show."""
    if any(len(line.get_xydata()) for axes in panels for line in axes.lines):  # type: ignore[arg-type]
        panels[0].set(xscale="log", yscale="log")
    for axes in panels:
        axes.set(xlabel="rank", ylabel="eigenvalue")
        axes.minorticks_off()
        axes.grid(alpha=0.3)
