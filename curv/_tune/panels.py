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
    """One chart. Its x axis is logarithmic."""

    title: str
    x_label: str
    y_label: str
    series: Sequence[PanelSeries]
    guides: Sequence[Guide] = ()
    x_ticks: Sequence[int] | None = None
    y_scale: Literal["linear", "log"] = "log"
    y_range: tuple[float, float] | None = None


def branches_panel(branches: Sequence[Branch], level: float) -> TuningPanel:
    """The loss curves that did not diverge, from the initial loss to a little under the target `level`."""
    series = []
    for index, size in enumerate(_sizes(branches)):
        for branch in branches:
            if branch.batch_size == size and not branch.diverged:
                steps, losses = branch.steps[1:], branch.losses[1:]
                tooltips = [
                    f"{loss:.4g} after {step:,} steps at rate {branch.learning_rate:.2g}"
                    for step, loss in zip(steps, losses, strict=True)
                ]
                series.append(PanelSeries(f"batch size {size:,}", steps, losses, tooltips, colour=index))
    fall = branches[0].losses[0] - level if branches else math.nan
    guides = [Guide("target loss", "y", level)] if math.isfinite(level) else []
    y_range = (level - 0.3 * fall, level + 1.1 * fall) if 0 < fall < math.inf else None
    return TuningPanel(
        "Branches", "steps", "loss at averaged weights", series, guides, y_scale="linear", y_range=y_range
    )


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
    return TuningPanel("Best rate", "batch size", "learning rate", series, x_ticks=_sizes(branches))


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
    return TuningPanel(title, "batch size", "cost, as a multiple of the least", series, guides, sizes)


def _sizes(branches: Sequence[Branch]) -> list[int]:
    return sorted({branch.batch_size for branch in branches})
