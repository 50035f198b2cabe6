"""Finding where a loss rose far above its first value, or became NaN or infinite."""

from typing import NamedTuple

import numpy as np

from curv._logs.history import Series
from curv._stats.estimate import rounded

EARLY_STEPS = 20
_EARLY_RISE, _RISE = 3, 10  # times the size of the first loss
_RECENT_STEPS, _RECOVERY_STEPS = 20, 50


class Surge(NamedTuple):
    last_usual: int  # the last step whose loss was near the recent ones
    seen_at: int  # the first step whose loss was too high
    description: str


def last_recovery(loss: Series) -> int:
    """The last step that ends 50 steps in a row below the first loss, or -1. Earlier spikes were recovered from."""
    under = np.cumsum(loss.values < loss.values[0])
    ends = np.flatnonzero(under[_RECOVERY_STEPS:] - under[:-_RECOVERY_STEPS] == _RECOVERY_STEPS)
    return int(loss.steps[ends[-1] + _RECOVERY_STEPS]) if len(ends) else -1


def find_surges(loss: Series) -> list[Surge]:
    """Each time that the loss rose far above its first value, or became NaN or infinite to the end."""
    steps, values = loss
    finite = np.isfinite(values)
    stays_nan = ~np.logical_or.accumulate(finite[::-1])[::-1]
    # A loss that can be negative is measured from below its lowest value so far.
    known = np.where(finite, values, 0).clip(-1e300, 1e300)
    floor = 2 * np.minimum.accumulate(known.clip(max=0))
    if floor[-1] < 0:  # its first value may be near zero by chance
        floor = np.minimum(floor, -np.median(np.abs(known[:EARLY_STEPS])))
    factors = np.where(steps - steps[0] < EARLY_STEPS, _EARLY_RISE, _RISE)
    limits = floor + (known[0] - floor) * factors if finite[0] else np.inf
    high = stays_nan | (finite & (values > limits))
    starts = np.flatnonzero(high[1:] & ~high[:-1])[:100] + 1
    return [
        Surge(int(steps[_last_usual(values, at)]), int(steps[at]), _description(loss, at, stays_nan)) for at in starts
    ]


def _last_usual(values: np.ndarray, seen_at: int) -> int:
    for index in range(seen_at - 1, 0, -1):
        earlier = values[max(index - _RECENT_STEPS, 0) : index]
        earlier = earlier[np.isfinite(earlier)]
        if len(earlier) and values[index] <= (level := np.median(earlier)) + abs(level) / 2:
            return index
    return 0


def _description(loss: Series, at: int, stays_nan: np.ndarray) -> str:
    steps, values = loss
    usual = values[_last_usual(values, at)]
    if stays_nan[-1]:
        return f"The loss went from {rounded(usual)} to {values[stays_nan][0]} by step {steps[stays_nan][0]:,}."
    peak = at + int(np.argmax(np.nan_to_num(values[at:], nan=0, posinf=0)))
    rise = f"The loss rose from {rounded(usual)} to {rounded(values[peak])} by step {steps[peak]:,}"
    return f"{rise}, and ended at {rounded(values[-1])}."
