"""The batches come in the order of their labels, because sorted data is not shuffled.

The model learns to give the current label to everything, and forgets the others. The training loss looks good between
its jumps, and the final model favours the last class.

The gradient of the last layer's bias shows which class fills a batch, or that all its targets lie to one side of the
predictions. A classifier with no such bias is judged by jumps of the loss that repeat. A regression must have reached
its second epoch.

    DataLoader(dataset, batch_size=32)                 # bad
    DataLoader(dataset, batch_size=32, shuffle=True)   # good
"""

import math
from itertools import groupby

import numpy as np

from curv._checks.finding import Answer, Finding, NotChecked
from curv._checks.loss_form import classes_of, why_unseen
from curv._checks.repeated_jumps import repeated_jumps
from curv._logs.history import History
from curv._logs.model_tags import HEAD, LOSS_FORM, TOP_CLASS, TOP_CLASS_EXCESS
from curv._stats.estimate import rounded

_OTHER_LOSS = NotChecked("it can only tell for a classifier, or a regression with one output")
_ADVICE = "Shuffle the training data anew in each epoch: shuffle=True, or a much larger shuffle buffer."
_MOST_EXAMPLES = 32  # that count as independent in one batch
_ERRORS = 2.4  # standard errors of each class's share, which makes 3.4 for the sum of two
_LEAST_EXCESS = 0.35
_FEWEST_RECORDS, _FEWEST_OF_ONE_CLASS = 20, 1000  # records and examples
_DRIFT_JUMP, _DRIFT_HIGHEST = 3, 50  # times the loss just before, and the first loss


def check(history: History) -> Answer:
    if (classes := classes_of(history)) is None or "train/loss" not in history:
        return why_unseen(history) or _OTHER_LOSS
    form = history.details[LOSS_FORM]
    if classes and form.get("is_weighted") and not form["is_plain_mean"]:
        return NotChecked("the loss weights each example, which hides its class")
    has_labels = TOP_CLASS in history and HEAD in history.details
    if not classes:
        return _from_drift(history) if has_labels else _OTHER_LOSS
    found = has_labels and (_from_shares(history, classes) or _from_one_class(history, classes))
    return found or _from_loss(history)


def _from_shares(history: History, classes: int) -> Finding | None:
    """In shuffled data the classes' shares of a batch add up to 1, even if each is taken from another batch."""
    (steps, tops), excesses = history[TOP_CLASS], history[TOP_CLASS_EXCESS].values
    # The loss may be a sum, or carry a factor.
    excesses = excesses / max(1.0, history["train/loss"].values[0] / math.log(max(classes, 2)) / 1.5, excesses.max())
    is_next = np.diff(steps) == 1
    if not is_next.any() or np.mean((np.diff(tops) == 0)[is_next]) < 1 / 3:  # as with class weights, or a high rate
        return None
    examples = min(history.details[HEAD]["examples"], _MOST_EXAMPLES)
    best: dict[int, tuple[float, float, int]] = {}  # for each class: a lower bound on its share, its excess, the step
    stretches = np.cumsum(np.concatenate([[True], ~is_next | (np.diff(tops) != 0)]))
    for _, group in groupby(range(len(steps)), key=stretches.__getitem__):
        rows = list(group)
        for start, first in enumerate(rows):
            lowest = np.minimum.accumulate(excesses[rows[start:]])
            bounds = lowest - _ERRORS / 2 / np.sqrt(examples * np.arange(1, len(lowest) + 1))
            at = int(np.argmax(np.where(lowest >= _LEAST_EXCESS, bounds, -np.inf)))
            if lowest[at] >= _LEAST_EXCESS and bounds[at] > best.get(top := int(tops[first]), (0,))[0]:
                best[top] = bounds[at], excesses[first], int(steps[first])
    if sum(bound for bound, _, _ in best.values()) <= 1:
        return None
    shown = sorted(best.items(), key=lambda item: item[1][2])[:3]
    parts = [
        f"Class {top} is {'all' if excess > 0.995 else f'at least {excess:.0%}'} of the batch at step {step:,}."
        for top, (_, excess, step) in shown
    ]
    return Finding(
        "The data is sorted by class",
        f"{' '.join(parts)} Shuffled batches would not differ so much.",
        _ADVICE,
        int(steps[np.argmax((tops != tops[0]) & (excesses >= _LEAST_EXCESS))]),
    )


def _from_one_class(history: History, classes: int) -> Finding | None:
    """A run that has not yet come to its second class."""
    (steps, tops), excesses = history[TOP_CLASS], history[TOP_CLASS_EXCESS].values
    losses = history["train/loss"].values
    examples = history.details[HEAD]["examples"] * len(losses)
    if len(steps) < _FEWEST_RECORDS or examples < _FEWEST_OF_ONE_CLASS or np.ptp(tops):
        return None
    if not (excesses[0] >= 0.6 * (1 - 1 / classes) and losses[len(losses) // 2 :].max() < 0.05 * losses[0]):
        return None
    return Finding(
        "The data is sorted, or has only one class",
        f"Every recorded batch holds only class {tops[0]:.0f} of {classes:,}, "
        f"and the loss has fallen from {rounded(losses[0])} to {rounded(losses[-1])}.",
        f"{_ADVICE} If it is shuffled, check the labels.",
        int(steps[0]),
    )


def _from_loss(history: History) -> Finding | None:
    if (jumps := repeated_jumps(history)) is None:
        return None
    return Finding(
        "The data seems to be sorted",
        f"The loss jumps from {rounded(jumps.before)} to {rounded(jumps.after)} at step {jumps.first:,} and then falls "
        f"again. Its jumps repeat about every {jumps.period:,} steps, with no rise of the rate.",
        _ADVICE,
        jumps.first,
    )


def _from_drift(history: History) -> Finding | None:
    """Predictions that lag behind drifting targets, until an epoch begins and they err as in the first step again.

    A value function's loss also jumps when its targets are renewed, but before that it errs to neither side.
    """
    (steps, sides), slopes = history[TOP_CLASS], history[TOP_CLASS_EXCESS].values
    losses, earlier = (np.interp(steps - back, *history["train/loss"]) for back in (0, 2))
    is_stable = np.maximum.accumulate(losses) / _DRIFT_HIGHEST < losses[0]
    is_jump = is_stable & (sides == sides[0]) & (losses > losses[0] / 2) & (losses / _DRIFT_JUMP > earlier)
    for row in np.flatnonzero(is_jump)[:5]:
        before = (steps >= steps[row] / 4) & (steps < steps[row]) & (losses > 0)
        if before.sum() < 5 or np.mean(sides[before] != sides[0]) < 0.8:
            continue
        # The slope of a squared error is twice the mean residual, so this is the share of the loss that it makes.
        if np.median(slopes[before] ** 2 / 4 / losses[before]) >= 0.3:
            step, (lag, error) = int(steps[row]), ("below", "above")[:: -1 if sides[0] else 1]
            return Finding(
                "The data is sorted by its targets",
                f"Whole batches are predicted {lag} their targets up to step "
                f"{step:,}. There they are {error} them, and the loss jumps from {rounded(earlier[row])} to "
                f"{rounded(losses[row])}.",
                _ADVICE,
                step,
            )
    return None
