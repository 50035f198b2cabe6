"""The figure of `Tuning.plot`."""

import math
from typing import TYPE_CHECKING

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

if TYPE_CHECKING:
    from curv._tune.result import Tuning


def tuning_figure(result: "Tuning") -> Figure:
    figure, (race, rates, costs) = plt.subplots(1, 3, figsize=(12, 3.8), layout="constrained")
    sizes = sorted({branch.batch_size for branch in result.branches})
    _race(race, result, sizes)
    _rates(rates, result)
    _costs(costs, result)
    for axes in (rates, costs):
        axes.set(xscale="log", yscale="log", xlabel="batch size")
        axes.set_xticks(sizes, [f"{size:,}" for size in sizes])
        axes.xaxis.set_minor_formatter(NullFormatter())
    for axes in figure.axes:
        if axes.get_legend_handles_labels()[0]:
            axes.legend(frameon=False, fontsize=8)
    figure.suptitle(result._verdict()[0], wrap=True, parse_math=False)
    return figure


def _race(axes: Axes, result: "Tuning", sizes: list[int]) -> None:
    for index, size in enumerate(sizes):
        branches = [branch for branch in result.branches if branch.batch_size == size and not branch.diverged]
        for number, branch in enumerate(branches):
            label = None if number else f"batch size {size:,}"
            axes.plot(branch.steps[1:], branch.losses[1:], ".-", color=f"C{index}", lw=1, ms=3, label=label)
    if result.branches and (fall := result.branches[0].losses[0] - result.level) > 0:
        axes.axhline(result.level, color="grey", linestyle=":", label="the level")
        axes.set_ylim(result.level - 0.3 * fall, result.level + 1.1 * fall)
    axes.set(xscale="log", xlabel="steps", ylabel="loss at averaged weights", title="Branches")


def _rates(axes: Axes, result: "Tuning") -> None:
    for diverged, style, label in ((False, ".", "tried"), (True, "x", "diverged")):
        if tried := [(b.batch_size, b.learning_rate) for b in result.branches if b.diverged == diverged]:
            axes.plot(*zip(*tried, strict=True), style, color="grey", label=label)
    if result.sizes:
        axes.plot([c.batch_size for c in result.sizes], [c.learning_rate for c in result.sizes], "o-", label="best")
        axes.plot(result.batch_size, result.learning_rate, "*", color="C3", markersize=15, label="advised")
    axes.set(ylabel="learning rate", title="Best rate")


def _costs(axes: Axes, result: "Tuning") -> None:
    sizes = [cost.batch_size for cost in result.sizes]
    for name in ("steps", "examples", "seconds") if sizes else ():
        totals = [getattr(cost, name) for cost in result.sizes]
        axes.plot(sizes, [total / min(totals) for total in totals], "o-", label=name)
    if math.isfinite(result.critical.value) and result.critical.resolved:
        axes.axvline(result.critical.value, color="grey", linestyle="--", label="critical size")
        axes.axvspan(result.critical.low, result.critical.high, color="grey", alpha=0.12)
    axes.set(ylabel="multiple of the least", title=f"Cost of {result.horizon:,} steps' progress")
