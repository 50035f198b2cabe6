"""Whether the loss blew up, and the step and the layer at which that began."""

from typing import NamedTuple

import numpy as np

from curv._findings.finding import Finding
from curv._findings.layers import layer_table
from curv._findings.moves import STANDS_OUT, Move
from curv._logs.history import History, Series
from curv._stats.estimate import rounded

EARLY_STEPS = 20
_EARLY_RISE, _RISE, _LASTING_RISE = 3, 10, 100  # times the first loss
_BAND_RECORDS = 20
_LEAD_STEPS = 5  # by which a cause may come before the loss shows it
_ANOMALY = "`torch.autograd.detect_anomaly()` names the operation."


class Surge(NamedTuple):
    last_usual: int  # the last step whose loss lay in its band
    surfaced: int
    description: str


def blow_up(history: History, moves: list[Move]) -> Finding | None:
    if "train/loss" not in history:
        return None
    loss = history["train/loss"]
    surges = _surges(loss)
    for surge in surges:
        if near := [move for move in moves if surge.last_usual - _LEAD_STEPS <= move.step <= surge.surfaced]:
            return _from_move(surge, near[0])
    if np.isfinite(loss.values[-1]):  # a high loss that no update explains is a hard batch, unless it lasts
        lasts = loss.values[-_LEAD_STEPS:].min() / _LASTING_RISE > loss.values[:EARLY_STEPS].max()
        return _from_growth(surges[-1]) if surges and lasts else None
    if surges and np.isfinite(loss.values[loss.steps > surges[-1].surfaced]).sum() >= _LEAD_STEPS:
        return _from_growth(surges[-1])
    return _from_nowhere(history, loss)


def _surges(loss: Series) -> list[Surge]:
    """Each time that the loss rose far above its first value, or was lost for good."""
    steps, values = loss
    finite = np.isfinite(values)
    lost = ~np.logical_or.accumulate(finite[::-1])[::-1]
    positive = finite[0] and (values[finite] >= 0).all()  # the others have no natural scale
    limits = (
        min(values[0], 1e300) * np.where(steps - steps[0] < EARLY_STEPS, _EARLY_RISE, _RISE) if positive else np.inf
    )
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


def _from_move(surge: Surge, move: Move) -> Finding:
    step = min(move.step, surge.last_usual)
    evidence = f"{surge.description} `{move.layer}` moved first: {describe(move)}."
    if move.size >= STANDS_OUT * move.others:
        advice = f"Lower the learning rate of `{move.layer}`: check its parameter group and its schedule."
    elif step < EARLY_STEPS:
        advice = "Other layers moved nearly as far. Add a warm-up, or lower the learning rate."
    else:
        advice = "Other layers moved nearly as far. Resume from before that step with a lower rate, or clip gradients."
    return Finding(f"The run blew up at step {step:,}, in `{move.layer}`", evidence, advice, step, move.layer)


def describe(move: Move) -> str:
    others = f", and most other layers by under {rounded(move.others)}" if np.isfinite(move.others) else ""
    return f"by {rounded(move.size)} times a usual weight's size{others}"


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
