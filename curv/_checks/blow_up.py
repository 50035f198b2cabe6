"""The loss becomes NaN or infinite, or rises and stays up. The finding names the step and the layer where that began.

What the run had learnt is lost, and the steps after it are wasted.

    scheduler = ExponentialLR(optimizer, gamma=1.1)   # bad
    scheduler = ExponentialLR(optimizer, gamma=0.9)   # good
"""

from typing import NamedTuple

import numpy as np

from curv._checks.finding import Answer, Finding, NotChecked
from curv._checks.layers import layer_table
from curv._checks.level_shift import level_shift
from curv._checks.moves import STANDS_OUT, Move, describe, large_moves
from curv._logs.history import History, Series
from curv._logs.tags import ALTERNATES, GROUP_RATE
from curv._stats.estimate import rounded

EARLY_STEPS = 20
_EARLY_RISE, _RISE, _LASTING_RISE = 3, 10, 100  # times the size of the first loss
_RATE_JUMP, _RATE_LEAD_STEPS = 3, 20
_BAND_RECORDS = 20
_LEAD_STEPS = 5  # by which a cause may come before the loss shows it
_ANOMALY = "`torch.autograd.detect_anomaly()` names the operation."


class Surge(NamedTuple):
    last_usual: int  # the last step whose loss lay in its band
    surfaced: int
    description: str


def check(history: History) -> Answer:
    if "train/loss" not in history:
        return NotChecked("the log has no loss")
    loss, moves = history["train/loss"], large_moves(history)
    surges = _surges(loss)
    for surge in surges:
        if found := _from_move(history, surge, moves):
            return found
    if np.isfinite(loss.values[-1]):  # a high loss that no update explains is a hard batch, unless it lasts
        early, late = loss.values[:EARLY_STEPS], loss.values[-_LEAD_STEPS:]
        if surges and late.min() / _LASTING_RISE > np.abs(early).max():
            return _from_rate(history, surges[-1]) or _from_growth(surges[-1])
        return _from_shift(history, loss, moves)
    if surges and (found := _from_rate(history, surges[-1])):
        return found
    if surges and np.isfinite(loss.values[loss.steps > surges[-1].surfaced]).sum() >= _LEAD_STEPS:
        return _from_growth(surges[-1])
    return _from_nowhere(history, loss)


def _surges(loss: Series) -> list[Surge]:
    """Each time that the loss rose far above its first value, or became NaN or infinite to the end."""
    steps, values = loss
    finite = np.isfinite(values)
    lost = ~np.logical_or.accumulate(finite[::-1])[::-1]
    # A loss that can be negative is measured from below its lowest value so far.
    known = np.where(finite, values, 0).clip(-1e300, 1e300)
    floor = 2 * np.minimum.accumulate(known.clip(max=0))
    if floor[-1] < 0:  # its first value may be near zero by chance
        floor = np.minimum(floor, -np.median(np.abs(known[:EARLY_STEPS])))
    factors = np.where(steps - steps[0] < EARLY_STEPS, _EARLY_RISE, _RISE)
    limits = floor + (known[0] - floor) * factors if finite[0] else np.inf
    high = lost | (finite & (values > limits))
    starts = np.flatnonzero(high[1:] & ~high[:-1])[:100] + 1
    return [Surge(int(steps[_last_usual(values, at)]), int(steps[at]), _description(loss, at, lost)) for at in starts]


def _last_usual(values: np.ndarray, surfaced: int) -> int:
    for index in range(surfaced - 1, 0, -1):
        earlier = values[max(index - _BAND_RECORDS, 0) : index]
        earlier = earlier[np.isfinite(earlier)]
        if len(earlier) and values[index] <= (level := np.median(earlier)) + abs(level) / 2:
            return index
    return 0


def _description(loss: Series, at: int, lost: np.ndarray) -> str:
    steps, values = loss
    usual = values[_last_usual(values, at)]
    if lost[-1]:
        return f"The loss went from {rounded(usual)} to {values[lost][0]} by step {steps[lost][0]:,}."
    peak = at + int(np.argmax(np.nan_to_num(values[at:], nan=0, posinf=0)))
    rise = f"The loss rose from {rounded(usual)} to {rounded(values[peak])} by step {steps[peak]:,}"
    return f"{rise}, and ended at {rounded(values[-1])}."


def _from_move(history: History, surge: Surge, moves: list[Move]) -> Finding | None:
    move = next((move for move in moves if surge.last_usual - _LEAD_STEPS <= move.step <= surge.surfaced), None)
    if move is None:
        return None
    step, stands_out = min(move.step, surge.last_usual), move.size >= STANDS_OUT * move.others
    evidence = f"{surge.description} `{move.layer}` moved first: {describe(move)}."
    if (jump := _from_rate(history, surge)) and not (stands_out and GROUP_RATE.format(1) in history):
        return jump
    if stands_out:
        advice = f"Lower the learning rate of `{move.layer}`: check its parameter group and its schedule."
    elif step < EARLY_STEPS:
        advice = "Other layers moved nearly as far. Add a warm-up, or lower the learning rate."
    else:
        advice = "Other layers moved nearly as far. Resume from before that step with a lower rate, or clip gradients."
    return Finding(f"The run blew up at step {step:,}, in `{move.layer}`", evidence, advice, step, move.layer)


def _from_rate(history: History, surge: Surge) -> Finding | None:
    """A learning rate that jumped to a new high just before the loss did. A warm-up and a restart set none."""
    tags = {f" of group {number}": GROUP_RATE.format(number) for number in range(len(history))}
    tags = tags if GROUP_RATE.format(1) in history else {"": "train/learning_rate"}
    jumps = []
    for group, (steps, rates) in ((group, history[tag]) for group, tag in tags.items() if tag in history):
        highest = np.maximum.accumulate(rates)[:-1]
        is_near = (steps[1:] >= max(surge.last_usual - _RATE_LEAD_STEPS, EARLY_STEPS)) & (steps[1:] <= surge.surfaced)
        for at in np.flatnonzero(is_near & (rates[1:] / _RATE_JUMP >= highest) & (rates[1:] > 0))[:1] + 1:
            jumps.append((int(steps[at]), group, rates[at - 1], rates[at]))
    if not jumps:
        return None
    step, group, before, after = min(jumps, key=lambda jump: jump[0])
    return Finding(
        f"The run blew up at step {step:,}",
        f"{surge.description} At step {step:,} the rate{group} jumped from {rounded(before)} to {rounded(after)}.",
        "Check the schedule at that step, and resume from before it with a lower rate.",
        step,
    )


def _from_shift(history: History, loss: Series, moves: list[Move]) -> Answer:
    if (shift := level_shift(loss)) is None:
        return None
    rise = f"The loss rose from {rounded(shift.before)} to {rounded(shift.after)} after step {shift.last_usual:,}"
    surge = Surge(shift.last_usual, shift.risen, f"{rise}, and stayed there.")
    if found := _from_rate(history, surge) or _from_move(history, surge, moves):
        return found
    if history.details.get(ALTERNATES):  # as in a GAN, where one player's gain is the other's loss
        return NotChecked("the loss rose and stayed up, but that can be healthy where two optimizers take turns")
    return Finding(
        f"The run blew up at step {surge.last_usual:,}",
        f"{surge.description} No one layer was seen to move first.",
        "If the data and the loss did not change there, resume from before it with a lower rate, or clip gradients.",
        surge.last_usual,
    )


def _from_growth(surge: Surge) -> Finding:
    return Finding(
        f"The run blew up at step {surge.last_usual:,}",
        f"{surge.description} It grew over many steps, and no one layer was seen to move first.",
        "Resume from before that step with a lower rate, or clip gradients. If it never fell, check the loss's sign.",
        surge.last_usual,
    )


def _from_nowhere(history: History, loss: Series) -> Finding:
    """NaN with no large update before it comes from an operation or from the data."""
    finite = np.flatnonzero(np.isfinite(loss.values))
    step = int(loss.steps[finite[-1] + 1 if len(finite) else 0])
    shares = layer_table(history, "grad_share").between(step - 1, step - 1)
    spoilt = [shares.layers[index] for index in np.flatnonzero(~np.isfinite(shares.values).all(0))]
    if not len(shares.steps) and len(finite) and loss.steps[finite[-1]] == step - 1:
        # A finite loss raises no alarm, so the gradient went unrecorded. The weights that it spoilt show it too.
        scales = layer_table(history, "weight_scale").between(step, step)
        spoilt = [scales.layers[index] for index in np.flatnonzero(np.isnan(scales.values).any(0))]
        if spoilt and spoilt == scales.layers:
            return Finding(
                f"The run blew up at step {step - 1:,}",
                "The loss was still finite, but its update left NaN in every layer, as clipping a NaN gradient does.",
                f"Look for a root, a norm or a division at zero. {_ANOMALY}",
                step - 1,
            )
    if spoilt:
        layer = spoilt[-1]  # the backward pass carries it to the layers before
        return Finding(
            f"The run blew up at step {step - 1:,}, in `{layer}`",
            f"The loss was still finite, but not the gradient of `{layer}`, the last layer that it spoilt.",
            f"Look just after that layer for a root, a norm or a division at zero. {_ANOMALY}",
            step - 1,
            layer,
        )
    return Finding(
        f"The run blew up at step {step:,}",
        f"The loss is {loss.values[-1]} from there on, and no large update was recorded before it.",
        f"Check that step's batch, and any log, root, division or half-precision sum. {_ANOMALY}",
        step,
    )
