"""Finding where a loss rose, and then stayed up to the end."""

from typing import NamedTuple

import numpy as np

from curv._logs.history import Series

_WINDOW = 10  # steps, over which a median is taken
_FEWEST = 3  # windows before the rise, and for which the loss must have stayed up
_BEFORE, _RISING = 5, 6  # windows: that give the level before, and within which the loss must rise
_PARTS = 20  # of a run, for a slow rise
_WANDER = 30  # windows on either side of the rise, from which the level's normal drift is estimated
_NOISE = 5  # standard deviations of a window's median


class Shift(NamedTuple):
    last_usual: int  # the last step before the rise
    risen: int  # a step by which the loss had risen
    before: float
    after: float


def slow_rise(loss: Series) -> Shift | None:
    """A rise from the lowest level to the last one that undid half of the run's progress, or doubled the loss."""
    finite = np.isfinite(loss.values)
    steps, values = loss.steps[finite], loss.values[finite].clip(-1e150, 1e150)
    if len(values) < _PARTS * _WINDOW // 2:
        return None
    levels = np.array([np.median(part) for part in np.array_split(values, _PARTS)])
    lowest, noise = int(levels.argmin()), np.median(np.abs(np.diff(levels, 2)))
    before, after = float(levels[lowest]), float(levels[-2:].min())
    if not (after - before > _NOISE * noise and _is_large(after - before, before, np.median(values[:3]), noise)):
        return None
    return Shift(int(steps[(2 * lowest + 1) * len(steps) // (2 * _PARTS)]), int(steps[-1]), before, after)


def _is_large(rise: float, level: float, start: float, noise: float) -> bool:
    progress = start - level
    return bool((progress > _NOISE * noise and rise >= progress / 2) or (rise >= abs(level) and rise >= progress / 100))


def level_shift(loss: Series) -> Shift | None:
    """A sudden rise that undid half of the run's progress or doubled the loss, with no sign of recovery."""
    finite = np.isfinite(loss.values)
    steps, values = loss.steps[finite], loss.values[finite].clip(-1e150, 1e150)
    width = max(_WINDOW, len(values) // 1000)
    count = len(values) // width
    if count <= _FEWEST:
        return None
    skipped = len(values) - count * width
    levels = np.median(values[skipped:].reshape(count, width), axis=1)
    start, end = np.median(values[:3]), np.median(levels[-max(_FEWEST, count // 20) :])
    # The last window that lay nearer to the lowest level than to the final one.
    low = np.flatnonzero(levels < (levels.min() + end) / 2)
    if not len(low) or not _FEWEST <= (risen := int(low[-1]) + 1) <= count - _FEWEST:
        return None
    onset = max(risen - _RISING, 0) + int(np.argmin(levels[max(risen - _RISING, 0) : risen]))
    earlier, later = levels[max(onset + 1 - _BEFORE, 0) : onset + 1], levels[risen:]
    before, after = float(np.median(earlier[-3:])), float(np.median(later[len(later) // 2 :]))
    rise = after - before
    scatter = values[skipped + max(onset + 1 - _BEFORE, 0) * width : skipped + (onset + 1) * width]
    # From the windows too, since neighbouring losses may be correlated. Second differences ignore a trend.
    wander = np.median(np.abs(np.diff(levels[max(risen - _WANDER, 0) :][: 2 * _WANDER], 2)))
    noise = max(1.3 * np.median(np.abs(np.diff(scatter))) / np.sqrt(width), 0.8 * wander)
    is_large = _is_large(rise, before, start, noise)
    # Near zero, a loss doubles easily, and comes back by itself.
    is_large &= rise >= (start - before) / 10 or len(later) >= 2 * _FEWEST
    is_sudden = np.median(later[:_RISING]) - before >= 0.7 * rise
    half = later[len(later) // 2 :]
    is_recovering = np.median(half[: len(half) // 2 or 1]) - np.median(half[len(half) // 2 :]) > rise / 5
    if not (rise > _NOISE * noise and is_large and is_sudden and later.min() > before + rise / 3) or is_recovering:
        return None
    since_low = levels[low[0] : risen]
    if np.mean(since_low > before + 0.7 * rise) > 0.05:  # it has often come back from that height
        return None
    # Back from the first high window, to the last step whose loss was as before.
    window = slice(skipped + onset * width, skipped + (risen + 1) * width)
    usual = np.flatnonzero(values[window] <= before + rise / 4)
    last_usual = window.start + int(usual[-1] if len(usual) else 0)
    return Shift(int(steps[last_usual]), int(steps[window.stop - 1]), before, after)
