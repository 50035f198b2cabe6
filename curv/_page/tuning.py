"""The charts of a result of `tune`."""

import math

import numpy as np

from curv._page.charts import ALARM, Json, axis, colour, curve
from curv._tune.result import Tuning

GREY = "#8a94a2"


def tuning_charts(tuning: Tuning) -> list[Json]:
    """The cost of each batch size, its rates, and the branches that both come from."""
    sizes = sorted({branch.batch_size for branch in tuning.branches})
    size_axis = axis("batch size", "log") | {"tickvals": sizes}
    figures = [
        (_costs(tuning), size_axis, axis("cost, as a multiple of the least", "log"), _critical(tuning)),
        (_rates(tuning), size_axis, axis("learning rate", "log"), []),
        (_branches(tuning, sizes), axis("steps", "log"), _loss_axis(tuning), _level(tuning)),
    ]
    shared = {"height": 360, "hovermode": "closest", "showlegend": True}
    return [
        {"data": data, "layout": shared | {"xaxis": x, "yaxis": y, "shapes": shapes}}
        for data, x, y, shapes in figures
        if data
    ]


def _costs(tuning: Tuning) -> list[Json]:
    sizes = np.array([cost.batch_size for cost in tuning.sizes])
    traces = []
    for index, name in enumerate(("seconds", "steps", "examples") if tuning.sizes else ()):
        totals = np.array([getattr(cost, name) for cost in tuning.sizes], dtype=np.float64)
        least = totals[totals > 0].min(initial=math.inf)
        hover = {"customdata": totals, "hovertemplate": "%{customdata:,.3~r} at batch size %{x:,}"}
        traces.append(curve(sizes, totals / least, name, colour(index)) | hover)
    return traces


def _critical(tuning: Tuning) -> list[Json]:
    if not (tuning.critical.resolved and 0 < tuning.critical.value < math.inf):
        return []
    at = tuning.critical.value
    line = {
        "type": "line",
        "x0": at,
        "x1": at,
        "y0": 0,
        "y1": 1,
        "yref": "paper",
        "line": {"color": GREY, "dash": "dash"},
    }
    return [line | {"name": "critical size", "showlegend": True}]


def _rates(tuning: Tuning) -> list[Json]:
    def dots(name: str, points: list[tuple[int, float]], marker: Json, mode: str = "markers") -> list[Json]:
        sizes, rates = [size for size, _ in points], [rate for _, rate in points]
        trace = {"x": sizes, "y": rates, "name": name, "mode": mode, "marker": marker}
        return [trace | {"hovertemplate": "%{y:.3~g} at batch size %{x:,}"}] if points else []

    tried, diverged = (
        [(branch.batch_size, branch.learning_rate) for branch in tuning.branches if branch.diverged == lost]
        for lost in (False, True)
    )
    best = [(cost.batch_size, cost.learning_rate) for cost in tuning.sizes]
    advised = [] if math.isnan(tuning.learning_rate) else [(tuning.batch_size, tuning.learning_rate)]
    return [
        *dots("tried", tried, {"color": GREY}),
        *dots("diverged", diverged, {"color": ALARM, "symbol": "x"}),
        *dots("best", best, {"color": colour(0)}, "lines+markers"),
        *dots("advised", advised, {"color": colour(1), "symbol": "star", "size": 16}),
    ]


def _branches(tuning: Tuning, sizes: list[int]) -> list[Json]:
    traces = []
    for index, size in enumerate(sizes):
        branches = [branch for branch in tuning.branches if branch.batch_size == size and not branch.diverged]
        for number, branch in enumerate(branches):
            line = curve(np.array(branch.steps[1:]), np.array(branch.losses[1:]), f"batch {size:,}", colour(index))
            hover = f"%{{y:.4~g}} after %{{x:,}} steps at rate {branch.learning_rate:.2g}"
            traces.append(line | {"hovertemplate": hover, "legendgroup": str(size), "showlegend": number == 0})
    return traces


def _loss_axis(tuning: Tuning) -> Json:
    """From the start's loss to a little under the level, where the race is decided."""
    fall = tuning.branches[0].losses[0] - tuning.level if tuning.branches else math.nan
    window = {"range": [tuning.level - 0.3 * fall, tuning.level + 1.1 * fall]} if fall > 0 else {}
    return axis("loss at averaged weights") | window


def _level(tuning: Tuning) -> list[Json]:
    at = tuning.level
    line = {
        "type": "line",
        "y0": at,
        "y1": at,
        "x0": 0,
        "x1": 1,
        "xref": "paper",
        "line": {"color": GREY, "dash": "dot"},
    }
    return [line | {"name": "the level to reach", "showlegend": True}] if math.isfinite(at) else []
