"""Finds a loss that jumps back up at the same places in every epoch, and takes some steps to come down."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from curv._logs.history import History

_BEFORE, _SUDDEN = 4, 5  # a jump is 5 times the largest of the 4 changes before it
_SHORTEST_PERIOD, _MOST_JUMPS = 8, 500
_REPEATED = 0.6  # of the jumps


class Jumps(NamedTuple):
    first: int  # the step of the first large one, and the loss on either side of it
    before: float
    after: float
    period: int


def repeated_jumps(history: History) -> Jumps | None:
    steps, losses = history["train/loss"]
    if len(losses) < 3 * _SHORTEST_PERIOD or not (np.abs(losses) < 1e100).all():
        return None
    places = np.arange(_BEFORE + 1, len(losses) - 2)
    usual = sliding_window_view(np.abs(np.diff(losses)), _BEFORE).max(1)[places - _BEFORE - 1]
    # The batch at a boundary may be mixed, so a jump may take two steps.
    onset, second, third = (losses[places + later] - losses[places - 1] for later in range(3))
    rises = np.maximum(onset, second)
    is_sudden = (onset > usual) & (rises > _SUDDEN * usual)
    is_jump = is_sudden & (np.minimum(second, 2 * third) > rises / 3)
    if 2 * is_jump.sum() < is_sudden.sum():  # mostly single hard batches, of which some came in a row by chance
        return None
    places, rises = places[is_jump][:_MOST_JUMPS], rises[is_jump][:_MOST_JUMPS]
    is_large = rises > abs(np.median(losses[:3])) / 2
    if is_large.sum() < 2 or _rate_rises(history, steps[places]):
        return None
    jumps, first = steps[places], places[is_large][0]
    end = jumps[-1] if len(places) == _MOST_JUMPS else steps[-1] - 2
    for period in np.unique(np.concatenate([jumps[1:] - jumps[0], jumps[2:] - jumps[1]])):
        due = jumps[jumps + period <= end] + period
        repeats = np.isin(due, np.concatenate([jumps - 1, jumps, jumps + 1])).sum()
        # One repeat is enough where the run itself began a period earlier.
        is_enough = repeats >= max(2, len(jumps) / 3) or (len(jumps) == 2 and jumps[0] - steps[0] == period)
        if period >= _SHORTEST_PERIOD and is_enough and repeats >= _REPEATED * len(due):
            return Jumps(int(steps[first]), losses[first - 1], losses[first : first + 2].max(), int(period))
    return None


def _rate_rises(history: History, jumps: np.ndarray) -> bool:
    """As at a warm restart."""
    if "train/learning_rate" not in history:
        return False
    after, before = (np.interp(jumps + shift, *history["train/learning_rate"]) for shift in (0, -_SHORTEST_PERIOD // 2))
    return bool(np.mean(after > 1.5 * before) >= 0.5)
