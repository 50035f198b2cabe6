"""The loss becomes NaN or infinite, or rises and stays up. The finding names the step and the layer where that began.

What the run had learnt is lost, and the steps after it are wasted.

A rise counts if it is to 10 times the first loss, or 3 times in the first 20 steps, or if it is sudden, lasts, and
undoes half of the run's progress or doubles the loss. In a GAN and in reinforcement learning, a lasting rise counts
only with a large update or a jump of the rate before it.

    scheduler = ExponentialLR(optimizer, gamma=1.1)   # bad
    scheduler = ExponentialLR(optimizer, gamma=0.9)   # good
"""

import numpy as np

from curv._checks.finding import Answer, Finding, NotChecked
from curv._checks.layer_figures import layer_table
from curv._checks.level_shift import level_shift, slow_rise
from curv._checks.moves import STANDS_OUT, Move, describe, large_moves
from curv._checks.surges import EARLY_STEPS, Surge, find_surges, last_recovery
from curv._logs.history import History, Series
from curv._logs.model_tags import LOSS_FORM
from curv._logs.tags import ALTERNATES, GROUP_RATE
from curv._stats.estimate import rounded

_LASTING_RISE = 100  # times the size of the first loss
_RATE_JUMP, _RATE_LEAD_STEPS = 3, 20
_UNBOUNDED = 1e6  # times the size of the first losses, below zero
_SKIPPED_STEPS = 24  # in a row; a healthy GradScaler skips fewer on its way down from 2¹⁶
_LEAD_STEPS = 5  # by which a cause may come before the loss shows it
_ANOMALY = "`torch.autograd.detect_anomaly()` names the operation."


def check(history: History) -> Answer:
    found = _blow_up(history)
    if not isinstance(found, Finding):
        return found
    scales = layer_table(history, "weight_scale").values
    # Only a reloaded checkpoint brings weights back from NaN.
    is_lost = not np.isfinite(history["train/loss"].values[-1]) and len(scales) and np.isnan(scales[-1]).any()
    fragile = [name.lower() for name in history.details.get(LOSS_FORM, {}).get("fragile", [])]
    hint = f" This run uses {' and '.join(fragile)}: look there first, and clamp the argument or use a fused loss."
    hint = hint if fragile and found.advice.endswith(_ANOMALY) else ""
    return found._replace(advice=found.advice + hint, is_certain=bool(is_lost))


def _blow_up(history: History) -> Answer:
    if "train/loss" not in history:
        return NotChecked("the log has no loss")
    loss, moves = history["train/loss"], large_moves(history)
    surges = find_surges(loss)
    recovered = last_recovery(loss)
    for surge in [surge for surge in surges if surge.seen_at > recovered] or surges:
        if found := _from_move(history, surge, moves):
            return found
    if np.isfinite(loss.values[-1]):  # a high loss that no update explains is a hard batch, unless it lasts
        early, late = loss.values[:EARLY_STEPS], loss.values[-_LEAD_STEPS:]
        if surges and late.min() / _LASTING_RISE > np.abs(early).max():
            return _from_rate(history, surges[-1]) or _from_growth(surges[-1])
        return _from_end(history) or _from_shift(history, loss, moves) or _from_growing_rate(history, loss)
    if surges and (found := _from_rate(history, surges[-1])):
        return found
    if surges and np.isfinite(loss.values[loss.steps > surges[-1].seen_at]).sum() >= _LEAD_STEPS:
        return _from_growth(surges[-1])
    return _from_sudden_nan(history, loss)


def _from_move(history: History, surge: Surge, moves: list[Move]) -> Finding | None:
    """Blames the first layer that moved far shortly before the surge, if there is one."""
    move = next((move for move in moves if surge.last_usual - _LEAD_STEPS <= move.step <= surge.seen_at), None)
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
    """Blames a learning rate that jumped to 3 times its earlier maximum just before the loss rose."""
    tags = {f" of group {number}": GROUP_RATE.format(number) for number in range(len(history))}
    tags = tags if GROUP_RATE.format(1) in history else {"": "train/learning_rate"}
    jumps = []
    for group, (steps, rates) in ((group, history[tag]) for group, tag in tags.items() if tag in history):
        highest = np.maximum.accumulate(rates)[:-1]
        is_near = (steps[1:] >= max(surge.last_usual - _RATE_LEAD_STEPS, EARLY_STEPS)) & (steps[1:] <= surge.seen_at)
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
    form = history.details.get(LOSS_FORM, {})
    if form.get("picks_outputs") or (form.get("is_weighted") and shift.before < 0):
        return NotChecked("the loss rose and stayed up, but that can be healthy in reinforcement learning")
    return Finding(
        f"The loss jumped after step {surge.last_usual:,}, and stayed up",
        f"{surge.description} No one layer was seen to move first.",
        "If the data and the loss did not change there, resume from before it with a lower rate, or clip gradients.",
        surge.last_usual,
    )


def _from_growing_rate(history: History, loss: Series) -> Finding | None:
    """A slow rise is healthy in a GAN and in reinforcement learning, unless the rate rose with it."""
    if "train/learning_rate" not in history or (rise := slow_rise(loss)) is None:
        return None
    before, after = np.interp([rise.last_usual, rise.risen], *history["train/learning_rate"])
    if not after > 2 * before:
        return None
    return Finding(
        f"The loss rose after step {rise.last_usual:,}, and stayed up",
        f"It went from {rounded(rise.before)} to {rounded(rise.after)} while the rate grew from {rounded(before)} to "
        f"{rounded(after)}.",
        f"Check the schedule, and keep the rate under about {rounded(before)}.",
        rise.last_usual,
    )


def _from_end(history: History) -> Finding | None:
    """A run whose last loss is finite, but whose gradients or weights are not, or whose loss falls without bound."""
    steps, scales = history.get("train/loss_scale", (np.zeros(1), np.ones(1)))
    skipped = np.logical_and.accumulate(((scales[1:] < scales[:-1]) | (scales[1:] == 0))[::-1]).sum()
    if skipped >= _SKIPPED_STEPS:
        return Finding(
            f"The run blew up at step {(step := int(steps[-1 - skipped])):,}",
            f"No gradient is finite from there on, so the GradScaler has skipped each of the last {skipped:,} steps.",
            f"Look for a root, a norm or a division at zero. {_ANOMALY}",
            step,
        )
    (steps, losses), weights = history["train/loss"], layer_table(history, "weight_scale")
    if len(weights.steps) and weights.steps[-1] > steps[-1] and np.isnan(weights.values[-1]).any():
        return _from_sudden_nan(history, Series(np.append(steps, steps[-1] + 1), np.append(losses, np.nan)))
    early = np.abs(losses[:EARLY_STEPS][np.isfinite(losses[:EARLY_STEPS])]).max(initial=1)
    if losses[-_LEAD_STEPS:].max() / _UNBOUNDED < -early:
        return Finding(
            f"The run blew up at step {(step := int(steps[np.argmax(losses / _LASTING_RISE < -early)])):,}",
            f"The loss falls without bound, to {rounded(losses[-1])}.",
            "Check the loss's sign, and that log-probabilities go where they are expected.",
            step,
        )
    return None


def _from_growth(surge: Surge) -> Finding:
    return Finding(
        f"The run blew up at step {surge.last_usual:,}",
        f"{surge.description} It grew over many steps, and no one layer was seen to move first.",
        "Resume from before that step with a lower rate, or clip gradients. If it never fell, check the loss's sign.",
        surge.last_usual,
    )


def _from_sudden_nan(history: History, loss: Series) -> Finding:
    """NaN with no large update before it comes from an operation or from the data."""
    finite = np.flatnonzero(np.isfinite(loss.values))
    step = int(loss.steps[finite[-1] + 1 if len(finite) else 0])
    shares = layer_table(history, "grad_share").between(step - 1, step - 1)
    affected = [shares.layers[index] for index in np.flatnonzero(~np.isfinite(shares.values).all(0))]
    if not len(shares.steps) and len(finite) and loss.steps[finite[-1]] == step - 1:
        # The last step's loss was finite, so its gradients were not recorded. Look for NaN in the weights instead.
        scales = layer_table(history, "weight_scale").between(step, step)
        affected = [scales.layers[index] for index in np.flatnonzero(np.isnan(scales.values).any(0))]
        if affected and affected == scales.layers:
            return Finding(
                f"The run blew up at step {step - 1:,}",
                "The loss was still finite, but its update left NaN in every layer, as clipping a NaN gradient does.",
                f"Look for a root, a norm or a division at zero. {_ANOMALY}",
                step - 1,
            )
    if affected:
        layer = affected[-1]  # the backward pass carries it to the layers before
        return Finding(
            f"The run blew up at step {step - 1:,}, in `{layer}`",
            f"The loss was still finite, but the gradient of `{layer}` was not. No later layer's was affected.",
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
