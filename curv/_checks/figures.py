"""A run's latest measurements, which the terminal, the page and verdict.json all give."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from curv._checks import blow_up
from curv._checks.finding import Finding
from curv._logs.history import History
from curv._stats.estimate import Estimate, rounded

# Each figure comes from the first of its tags that the log has.
TAGS = {
    "learning_rate": ("train/learning_rate",),
    "batch_size": ("train/batch_size",),
    "sharpness": ("hessian/sharpness", "total/H_l2"),
    "noise_scale": ("total/noise_scale", "subset/noise_scale", "noise_scale"),
    "noise_ratio": ("total/noise_ratio",),
    "cost": ("curv/overhead",),
}
_OF_THE_MODEL = "sharpness", "noise_scale", "noise_ratio"


class Figure(NamedTuple):
    """`value` is None if it is not finite or not resolved. `text` then says what is known, such as a lower bound."""

    tag: str
    step: int
    value: float | None
    text: str


def latest_figures(history: History, findings: Sequence[Finding]) -> dict[str, Figure]:
    """The last measurement of each figure in `TAGS`. Those of the model end at a blow-up."""
    figures, end = {}, blow_up_step(history, findings)
    for name, tags in TAGS.items():
        if tag := next((tag for tag in tags if tag in history), None):
            steps, values = history[tag]
            is_usable = ~np.isnan(values) & (steps <= (end if name in _OF_THE_MODEL else math.inf))
            if is_usable.any():
                figures[name] = _figure(history, tag, int(np.flatnonzero(is_usable)[-1]))
    return figures


def blow_up_step(history: History, findings: Sequence[Finding]) -> float:
    """The step after which curvature and noise are those of a ruined model. Infinite if the run did not blow up."""
    listed = next((each for each in findings if each.check == "blow-up"), None)
    found = listed or (findings and blow_up.check(history))  # the finding of its cause may have hidden it
    return found.step if isinstance(found, Finding) and found.step is not None else math.inf


def interval(history: History, tag: str) -> tuple[np.ndarray, np.ndarray]:
    """The low and the high end of the tag's 95% interval at each of its steps. NaN where the log has none."""
    steps = history[tag].steps
    ends = (history.get(f"{tag}_{end}") for end in ("low", "high"))
    low, high = (end.at(steps) if end else np.full(len(steps), np.nan) for end in ends)
    return low, high


def _figure(history: History, tag: str, index: int) -> Figure:
    step, value = int(history[tag].steps[index]), float(history[tag].values[index])
    if f"{tag}_high" not in history:
        text = f"{value:.1%}" if tag in TAGS["cost"] else rounded(value)
        return Figure(tag, step, value if math.isfinite(value) else None, text)
    low, high = (float(end[index]) for end in interval(history, tag))
    if math.isinf(high) or math.isinf(value):
        return Figure(tag, step, None, str(Estimate(value, low, high, False)) if low > 0 else "not resolved")
    return Figure(tag, step, value, str(Estimate(value, low, high, math.isfinite(high), "from one step")))
