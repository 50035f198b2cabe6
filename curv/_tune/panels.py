"""The tuning figure as plain data. `figure.py` draws it with matplotlib, and the HTML page with Plotly."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from curv._stats.estimate import Estimate, rounded
from curv._tune.records import Branch, Cost

Style = Literal["line", "dot", "cross", "star"]


@dataclass(frozen=True)
class PanelSeries:
    """Points with a tooltip each. Series of one `name` share an entry in the legend."""

    name: str
    x: Sequence[float]
    y: Sequence[float]
    tooltips: Sequence[str]
    style: Style = "line"
    colour: int | None = None  # an index into the palette; None for grey


@dataclass(frozen=True)
class Guide:
    """A line across the panel at the value `at` of `axis`, with a shaded `interval` if there is one."""

    name: str
    axis: Literal["x", "y"]
    at: float
    interval: tuple[float, float] | None = None


@dataclass(frozen=True)
class TuningPanel:
    """One chart. Its x axis is logarithmic. `reading` says how to read it."""

    title: str
    x_label: str
    y_label: str
    series: Sequence[PanelSeries]
    guides: Sequence[Guide] = ()
    x_ticks: Sequence[int] | None = None
    y_scale: Literal["linear", "log"] = "log"
    y_range: tuple[float, float] | None = None
    reading: str = ""


def losses_panel(branches: Sequence[Branch], rate: float) -> TuningPanel:
    """The final loss against the rate, for each length of the `branches` that did not diverge, and the best `rate`."""
    curves: dict[str, list[Branch]] = {}
    for branch in sorted(branches, key=lambda branch: (branch.steps[-1], branch.learning_rate)):
        if not branch.diverged:
            curves.setdefault(f"{branch.steps[-1]:,} steps{', decayed' * branch.decayed}", []).append(branch)
    series = []
    for index, (name, curve) in enumerate(curves.items()):
        rates, losses = [branch.learning_rate for branch in curve], [branch.losses[-1] for branch in curve]
        tooltips = [f"{loss:.4g} at rate {rate:.2g}" for rate, loss in zip(rates, losses, strict=True)]
        series.append(PanelSeries(name, rates, losses, tooltips, colour=index))
    guides = [] if math.isnan(rate) else [Guide("best for the whole run", "x", rate)]
    reading = "Each point is a short run at your batch size. "
    if guides:
        reading += "The dashed line is the rate for your whole run. Where the curve is flat, the rate matters little."
    else:
        reading += "They do not show the best rate."
    if diverged := [branch.learning_rate for branch in branches if branch.diverged]:
        reading += f" The lowest rate that diverged is {min(diverged):.2g}."
    return TuningPanel("Branches", "learning rate", "final loss", series, guides, y_scale="linear", reading=reading)


def rates_panel(branches: Sequence[Branch], costs: Sequence[Cost], size: int, rate: float) -> TuningPanel:
    """The rates that were tried at each batch size, the best ones, and the advised `size` and `rate`."""

    def points(name: str, pairs: list[tuple[int, float]], style: Style, colour: int | None = None) -> list[PanelSeries]:
        sizes, rates = [x for x, _ in pairs], [y for _, y in pairs]
        tooltips = [f"{y:.3g} at batch size {x:,}" for x, y in pairs]
        return [PanelSeries(name, sizes, rates, tooltips, style, colour)] if pairs else []

    series = [
        *points("tried", [(b.batch_size, b.learning_rate) for b in branches if not b.diverged], "dot"),
        *points("diverged", [(b.batch_size, b.learning_rate) for b in branches if b.diverged], "cross"),
        *points("best", [(cost.batch_size, cost.learning_rate) for cost in costs], "line", 0),
        *points("advised", [] if math.isnan(rate) else [(size, rate)], "star", 1),
    ]
    reading = "The line is the best rate for the whole run. If you change the batch size, move the rate along it."
    return TuningPanel("Best rate", "batch size", "learning rate", series, x_ticks=_sizes(branches), reading=reading)


def costs_panel(costs: Sequence[Cost], critical: Estimate, horizon: int) -> TuningPanel:
    """The seconds, steps and examples that each batch size needs, each divided by its smallest value."""
    sizes, series = [cost.batch_size for cost in costs], []
    for index, name in enumerate(("seconds", "steps", "examples") if costs else ()):
        totals = [getattr(cost, name) for cost in costs]
        least = min((total for total in totals if total > 0), default=math.inf)
        tooltips = [f"{rounded(total)} at batch size {size:,}" for size, total in zip(sizes, totals, strict=True)]
        series.append(PanelSeries(name, sizes, [total / least for total in totals], tooltips, colour=index))
    is_known = critical.resolved and 0 < critical.value < math.inf
    guides = [Guide("critical size", "x", critical.value, (critical.low, critical.high))] if is_known else []
    title = f"Cost of {horizon:,} steps' progress"
    reading = "The quickest size is advised, unless it saves little time or its branches were too short."
    if guides:
        reading += " Beyond the critical size, steps hardly fall."
    return TuningPanel(title, "batch size", "cost, as a multiple of the least", series, guides, sizes, reading=reading)


def _sizes(branches: Sequence[Branch]) -> list[int]:
    return sorted({branch.batch_size for branch in branches})
