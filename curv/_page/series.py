"""Prepares a logged series for drawing: which points to keep, and which of them a line may join."""

from collections.abc import Sequence

import numpy as np

from curv._logs.history import Series

CLOSE_UP = 12  # values that are kept on each side of a finding, however long the run is
_EVEN, _MOSTLY = 1.5, 0.75  # a series is evenly spaced if this share of its gaps is within this factor of their median
FEWEST_TO_SMOOTH = 100
_MEDIANS, _NOISY = 300, 0.02


def kept_indices(series: Series, points: int, around: Sequence[int] = ()) -> np.ndarray:
    """The indices of about `points` values, and of those near each step in `around`.

    Each stretch keeps its minimum, its maximum and one non-finite value, so spikes and gaps stay visible.
    """
    steps, values = series
    if len(steps) <= points:
        return np.arange(len(steps))
    width = -(-2 * len(steps) // points)
    stretches = np.pad(values, (0, -len(values) % width), mode="edge").reshape(-1, width)
    finite = np.isfinite(stretches)
    lowest = np.where(finite, stretches, np.inf).argmin(1)
    highest = np.where(finite, stretches, -np.inf).argmax(1)
    first_gap = np.where(finite.all(1), lowest, finite.argmin(1))
    extremes = np.stack([lowest, highest, first_gap]) + np.arange(len(stretches)) * width
    nearby = np.searchsorted(steps, around)[:, None] + np.arange(-CLOSE_UP, CLOSE_UP + 1)
    return np.unique(np.concatenate([[0, len(steps)], extremes.ravel(), nearby.ravel()]).clip(0, len(steps) - 1))


def breaks(steps: np.ndarray, kept: np.ndarray, marked: Sequence[int]) -> np.ndarray:
    """The places in `kept` after which the line stops.

    Two measurements are joined if they are one step apart. In an evenly spaced series, so are two at its usual
    distance, unless a `marked` step lies between them: the line would show an effect before its cause.
    """
    gaps = np.diff(steps)
    is_joined = np.zeros(len(gaps), dtype=bool)
    if len(gaps) > 1:
        usual = np.median(gaps)
        is_usual = (usual / _EVEN <= gaps) & (gaps <= usual * _EVEN)
        is_joined = is_usual & (is_usual.mean() >= _MOSTLY)
    for step in marked:
        is_joined &= ~((steps[:-1] < step) & (step <= steps[1:]))
    stretch = np.concatenate([[0], np.cumsum(~is_joined & (gaps > 1))])
    return np.flatnonzero(np.diff(stretch[kept]))


def is_noisy(values: np.ndarray) -> bool:
    """Whether there are many values, and neighbours differ by enough to hide their trend."""
    if len(finite := values[np.isfinite(values)].clip(-1e300, 1e300)) < FEWEST_TO_SMOOTH:
        return False
    low, high = np.quantile(finite, [0.05, 0.95])
    return bool(np.median(abs(np.diff(finite))) > _NOISY * (high - low))


def running_median(series: Series, marked: Sequence[int] = ()) -> tuple[np.ndarray, np.ndarray]:
    """Indices into a series, and the median of the last values up to each.

    The window only looks back, so the median never rises before the values do. It starts anew after each `marked`
    step, so that it does not lag behind a blow-up.
    """
    values = series.values
    widest = max(len(values) // 50, 15)
    restarts = np.searchsorted(series.steps, [-np.inf, *sorted(marked)], side="right")
    spread = np.linspace(0, len(values) - 1, _MEDIANS).round().astype(np.int64)
    ends = np.unique(np.concatenate([spread, restarts - 1, restarts]).clip(0, len(values) - 1))
    starts = np.maximum(ends - np.minimum(ends // 8, widest), restarts[np.searchsorted(restarts, ends, "right") - 1])
    windows = (values[start : end + 1] for start, end in zip(starts, ends, strict=True))
    return ends, np.array([np.quantile(window, 0.5, method="lower") for window in windows])


def four_digits(values: np.ndarray) -> np.ndarray:
    """The values rounded so that they are short in JSON. Infinity becomes single precision's largest number."""
    largest = np.finfo(np.float32).max
    values = np.asarray(values, dtype=np.float64).clip(-largest, largest)
    unit = 10.0 ** (np.floor(np.log10(np.fmax(abs(values), 1e-40))) - 3)
    return np.ascontiguousarray((np.round(values / unit) * unit).clip(-largest, largest), dtype=np.float32)
