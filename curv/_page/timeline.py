"""The page's charts of loss, learning rate, sharpness and noise scale against the step."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from curv._logs.history import Series
from curv._page.charts import ALARM, Json, axis, colour, curve, downsample_series, scale_for
from curv._page.inputs import PageRun, latest

POINTS = 2000
GAP = 18  # pixels above each panel, where the findings are numbered


class Line(NamedTuple):
    tag: str
    label: str
    dash: str = "solid"


class Panel(NamedTuple):
    """One subplot, with its own y axis.

    The axis is logarithmic if the values span more than a factor of `log_from`. It cuts off values far above those
    of the run's start, and with `may_collapse` also those far below.
    """

    title: str
    height: int
    lines: tuple[Line, ...]
    may_collapse: bool = False
    log_from: float = 10
    in_view: str = ""  # a tag whose high values are never cut off


TRAINING = (
    Panel(
        "loss",
        190,
        (
            Line("train/loss", "loss"),
            Line("train_loss", "train_loss"),
            Line("loss", "loss"),
            Line("val_loss", "val_loss", "dot"),
        ),
    ),
    Panel(
        "learning rate",
        170,
        (
            Line("train/learning_rate", "rate"),
            Line("hessian/max_learning_rate", "ceiling", "dot"),
            Line("total/step_div_inf", "ceiling for plain SGD", "dashdot"),
        ),
        may_collapse=True,
        in_view="train/learning_rate",
    ),
    Panel("gradient norm", 120, (Line("train/grad_norm", "gradient norm"),)),
    Panel("sharpness", 120, (Line("hessian/sharpness", "sharpness"), Line("total/H_l2", "H_l2", "dash"))),
)
NOISE = (
    Panel(
        "examples",
        240,
        (
            Line("total/noise_scale", "noise scale"),
            Line("subset/noise_scale", "noise scale of the optimizer's parameters"),
            Line("noise_scale", "noise scale from the ranks"),
            Line("train/batch_size", "batch size", "dash"),
        ),
        log_from=1,
    ),
)


def timeline(runs: Sequence[PageRun], panels: Sequence[Panel]) -> Json | None:
    """A figure of the panels that any run has values for, stacked on one step axis; None if there are none."""
    shown = [panel for panel in panels if _series(runs, panel)]
    if not shown:
        return None
    height = sum(panel.height for panel in shown)
    layout: Json = {"height": height + 90, "hoversubplots": "axis", "showlegend": True}
    traces: list[Json] = []
    top = height
    for number, panel in enumerate(shown, 1):
        suffix = str(number) if number > 1 else ""
        domain = [(top - panel.height) / height, (top - GAP) / height]
        layout[f"yaxis{suffix}"] = _value_axis(panel, runs) | {"domain": domain}
        layout["xaxis"] = axis("step") | {"anchor": f"y{suffix}"}
        traces += [trace | {"yaxis": f"y{suffix}"} for trace in _traces(runs, panel)]
        top -= panel.height
    layout["grid"] = {"rows": len(shown), "columns": 1, "pattern": "coupled"}  # needed for hovering across subplots
    layout["shapes"] = [mark for index, run in enumerate(runs) for mark in _marks(run, index, len(runs) == 1)]
    return {"data": traces, "layout": layout}


def not_finite_from(run: PageRun) -> int | None:
    """The step from which the loss stayed NaN or infinite, if it did."""
    for line in TRAINING[0].lines:
        if line.tag in run.history:
            steps, values = run.history[line.tag]
            healthy = np.flatnonzero(np.isfinite(values)).max(initial=-1) + 1
            return int(steps[healthy]) if healthy < len(steps) else None
    return None


def _series(runs: Sequence[PageRun], panel: Panel) -> list[Series]:
    return [run.history[line.tag] for run in runs for line in panel.lines if line.tag in run.history]


def _last_intervals(runs: Sequence[PageRun], panel: Panel) -> list[Series]:
    """The ends of the latest intervals, for the axis range. Earlier intervals can be too wide to show."""
    tags = [f"{line.tag}_{end}" for line in panel.lines for end in ("low", "high")]
    ends = [latest(run.history[tag]) for run in runs for tag in tags if tag in run.history]
    return [Series(np.array([step]), np.array([value])) for step, value in ends if value > 0]


def _traces(runs: Sequence[PageRun], panel: Panel) -> list[Json]:
    """The panel's traces. They are coloured by run, or by tag if there is only one run."""
    traces: list[Json] = []
    for index, run in enumerate(runs):
        lines = [line for line in panel.lines if line.tag in run.history]
        for position, line in enumerate(lines):
            if len(runs) == 1:
                line_colour, name, legend = (
                    colour(position),
                    line.label,
                    {"showlegend": len(lines) > 1 or line.label != panel.title},
                )
            else:
                line_colour, name = colour(index), f"{run.name}: {line.label}"
                legend = {"showlegend": False}
            steps, values = downsample_series(run.history[line.tag], POINTS, run.marked_steps)
            traces += _band(run, line.tag, line_colour)
            traces.append(curve(steps, values, name, line_colour, line.dash) | legend)
    return traces


def _band(run: PageRun, tag: str, line_colour: str) -> list[Json]:
    """The interval of an estimate as a shaded area, where it is bounded."""
    if f"{tag}_low" not in run.history or f"{tag}_high" not in run.history:
        return []
    low, high = run.history[f"{tag}_low"], run.history[f"{tag}_high"]
    steps, in_low, in_high = np.intersect1d(low.steps, high.steps, return_indices=True)
    ends = np.stack([low.values[in_low], high.values[in_high]])
    every = max(len(steps) * 4 // POINTS, 1)
    steps, ends = steps[::every], ends[:, ::every]
    bounded = np.isfinite(ends).all(0) & (ends[0] > 0)
    x: list[int | None] = []
    y: list[float | None] = []
    for stretch in np.split(np.arange(len(steps)), np.flatnonzero(np.diff(bounded)) + 1):
        if bounded[stretch].any():
            x += [*steps[stretch], *steps[stretch[::-1]], None]
            y += [*ends[0, stretch], *ends[1, stretch[::-1]], None]
    shade = {
        "fill": "toself",
        "fillcolor": line_colour,
        "opacity": 0.15,
        "mode": "lines",
        "line": {"color": line_colour, "width": 1},
    }
    return [{"x": x, "y": y, "hoverinfo": "skip", "showlegend": False} | shade]


def _value_axis(panel: Panel, runs: Sequence[PageRun]) -> Json:
    """The panel's y axis. Diverging values are cut off, so that they do not flatten the earlier ones."""
    series = _series(runs, panel) + _last_intervals(runs, panel)
    values = np.concatenate([values for _, values in series])
    scale = scale_for(values, panel.log_from)
    usable = [v[np.isfinite(v) & (v > 0)] for _, v in series]
    if scale == "linear":
        return axis(panel.title)
    everything = np.log10(np.concatenate(usable))
    early = np.log10(np.concatenate([v[: max(len(v) // 4, 1)] for v in usable]))
    high = early.max() + 2 if everything.max() > early.max() + 3 else everything.max()
    for chosen in (run.history[panel.in_view].values for run in runs if panel.in_view in run.history):
        high = max(high, np.log10(chosen.max(initial=1e-300, where=np.isfinite(chosen))))
    low = early.min() - 2 if panel.may_collapse and everything.min() < early.min() - 3 else everything.min()
    margin = 0.1 + 0.04 * (high - low)
    spacings = ((0.5, "D1"), (2, "D2"), (5, 1))  # by the decades in view; D1 is every digit, D2 is 1, 2, 5, 10
    ticks = next(({"dtick": spacing} for decades, spacing in spacings if high - low < decades), {})
    return axis(panel.title, scale) | ticks | {"range": [low - margin, high + margin]}


def _marks(run: PageRun, index: int, alone: bool) -> list[Json]:
    """A vertical line at each step that a finding names, with the findings' numbers."""
    numbers: dict[int, list[str]] = {}
    for number, finding in enumerate(run.findings, 1):
        if finding.step is not None:
            numbers.setdefault(finding.step, []).append(str(number))
    line_colour = ALARM if alone else colour(index)
    return [
        {"type": "line", "x0": step, "x1": step, "y0": 0, "y1": 1, "yref": "paper"}
        | {"line": {"color": line_colour, "width": 1, "dash": "dash"}}
        | {
            "label": {
                "text": f" finding {', '.join(listed)} ",
                "font": {"color": line_colour, "size": 12},
                "textposition": "end",
                "textangle": 0,
                "xanchor": "right" if step > run.last_step / 2 else "left",
                "yanchor": "top",
            }
        }
        for step, listed in numbers.items()
    ]
