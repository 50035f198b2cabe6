"""Shapes in a run's learning rates that show a misused schedule, whatever code has set them."""

from typing import NamedTuple

import numpy as np

# A rate is of no use if it is at most this fraction of its peak, for at least this share of the run.
_DEAD = (1e-6, 0.25), (1e-3, 0.7), (1e-2, 0.9), (1e-1, 0.95)
_SHORTEST, _CERTAIN_LENGTH, _SHORTEST_RANGE_TEST = 20, 100, 10  # steps
_COSINE_TOLERANCE = 0.03  # of the rate's range


class Stretch(NamedTuple):
    start: int  # an index of the rates
    length: int
    peak: float
    level: float  # the rate is at most this fraction of its peak
    is_certain: bool  # it would count in a run of any length


def dead_stretch(rates: np.ndarray, is_scheduled: bool) -> Stretch | None:
    """A long stretch in which the rate is far below its earlier peak.

    A single drop may be from a range test or a mistaken rate. It counts only if `is_scheduled`, or if it is to zero.
    """
    rates = np.where(np.arange(len(rates)) < _range_test_length(rates), 0, rates)
    peaks = np.maximum.accumulate(rates)
    for level, share in _DEAD:
        is_low = np.concatenate([[False], (peaks > 0) & (rates <= 1.001 * level * peaks), [False]])
        edges = np.flatnonzero(np.diff(is_low)).reshape(-1, 2)
        if not len(edges):
            continue
        start, end = map(int, edges[np.argmax(edges[:, 1] - edges[:, 0])])
        is_certain = level == _DEAD[0][0] and end - start >= max(_CERTAIN_LENGTH, start)
        drops = np.count_nonzero(np.diff(rates[np.argmax(rates[:start]) : start + 1]) < 0)
        is_long = is_certain or end - start >= max(_SHORTEST, share * len(rates))
        if is_long and (drops > 1 or is_scheduled or rates[start] == 0) and not _is_power_law(rates[:end]):
            return Stretch(start, end - start, peaks[start], level, is_certain)
    return None


def _range_test_length(rates: np.ndarray) -> int:
    """The steps of a first climb by a constant factor, from which the rate then drops. Zero if there is none."""
    top = int(np.argmax(np.diff(rates) < 0)) if len(rates) > 1 else 0
    if top < _SHORTEST_RANGE_TEST or rates[1] <= 0 or rates[top + 1] > rates[top] / 2:
        return 0
    growth = np.diff(np.log(rates[1 : top + 1]))
    return top + 1 if np.ptp(growth) < 0.1 * growth.mean() else 0


def _is_power_law(rates: np.ndarray) -> bool:
    """Whether the rate goes on falling like 1/t or 1/√t, under which training still gets anywhere."""
    quarter, half, last = rates[len(rates) // 4], rates[len(rates) // 2], rates[-1]
    return bool(quarter > half > last > 0.45 * half > 0.2 * quarter)


def rebound(rates: np.ndarray) -> tuple[int, int] | None:
    """If the rate falls along a cosine and climbs back along it: the indices of its minimum, and of the top after."""
    places = np.flatnonzero(np.diff(rates, prepend=np.nan) != 0)
    values = rates[places]
    falls = np.diff(values) < 0
    if not falls.any() or falls[(peak := int(np.argmax(falls))) :].all():
        return None
    low = peak + int(np.argmin(falls[peak:]))
    length, span = low - peak, values[peak] - values[low]
    end = min(low + length, len(values) - 1)
    if length < 3 or end - low < max(2, length / 5):
        return None
    cosine = values[low] + span * (1 + np.cos(np.pi * np.arange(end - peak + 1) / length)) / 2
    errors = np.abs(values[peak : end + 1] - cosine) / span
    return (int(places[low]), int(places[end])) if errors.max() <= _COSINE_TOLERANCE else None


def stair_length(rates: np.ndarray) -> int:
    """The usual number of steps between two changes of the rate; 0 if it never changes."""
    changes = np.flatnonzero(np.diff(rates)) + 1
    return int(np.median(np.diff(changes, prepend=0))) if len(changes) else 0
