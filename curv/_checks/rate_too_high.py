"""The learning rate is so high that gradient noise undoes much of what training gains, or the first updates diverge.

The loss levels off far above what a lower rate reaches. It is found after 100 steps or more, if the best rate is under
0.4 of yours and noise adds both 7% of the loss and 30% of its fall. It is also found if the loss grows tenfold in the
first 20 steps, and either does not recover or follows an update that is larger than the weights in several layers. A
smaller error is no finding: the advice on the learning rate covers it.

    optimizer = torch.optim.AdamW(model.parameters(), lr=0.3)    # bad: a rate for SGD
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)   # good
"""

import numpy as np

from curv._checks.finding import Answer, Finding, NotChecked
from curv._checks.moves import STANDS_OUT, large_moves
from curv._checks.rate_advice import far_off
from curv._checks.rate_limits import FEWEST_STEPS_TO_CHECK, Obstacle, measured_balance, obstacle_in_loop
from curv._checks.rate_run import Run, run_of
from curv._checks.surges import EARLY_STEPS
from curv._logs.history import History
from curv._stats.estimate import rounded
from curv._stats.rate_balance import LEAST_FACTOR, Balance

_TITLE = "The learning rate is far too high"
_LARGEST_FACTOR = 0.4
_SHARE_OF_FALL, _SHARE_OF_LOSS = 0.3, 0.07  # that noise must add
_GROWTH = 10
_START_STEPS = 5


def check(history: History) -> Answer:
    run = run_of(history)
    if not obstacle_in_loop(run) and (finding := _diverges_at_once(history, run)):
        return finding
    if isinstance(balance := measured_balance(run, FEWEST_STEPS_TO_CHECK), Obstacle):
        return NotChecked(balance.reason)
    first = _starting_loss(run, balance)
    usual = np.nanmedian(balance.within(run.blocks).noise)  # a few bad examples can make up the mean
    is_much = min(balance.noise, 1.5 * usual) > max(
        _SHARE_OF_FALL * (first - balance.loss), _SHARE_OF_LOSS * balance.loss
    )
    if not (is_much and balance.factor < _LARGEST_FACTOR and run.blocks.loss.min() > 0):
        return None
    return Finding(
        _TITLE,
        f"At a rate of {rounded(run.blocks.rate.max())}, the loss went from {rounded(first)} to a mean of "
        f"{rounded(balance.loss)} over steps {balance.first:,} to {balance.last:,}, and gradient noise adds "
        f"{balance.noise:.2g} to it.",
        far_off(LEAST_FACTOR).text,
    )


def _starting_loss(run: Run, balance: Balance) -> float:
    """One small batch's loss may be low by chance. The next few correct it, as far as batches scatter."""
    first, usual, later = run.blocks.loss[0], np.median(run.blocks.loss[:_START_STEPS]), balance.within(run.blocks)
    scatter = np.sqrt(np.nanmedian(later.variance)) / balance.loss if balance.loss > 0 else 0  # relative to the loss
    return float(max(first, min(usual, first + 2 * scatter * usual)))


def _diverges_at_once(history: History, run: Run) -> Finding | None:
    """The loss grows tenfold in the first steps, and the initial weights are lost or no batch's loss recovers."""
    blocks = run.blocks
    first, early = blocks.loss[0], blocks.where(blocks.first < EARLY_STEPS)
    grown = np.flatnonzero(early.loss > _GROWTH * first)
    if not (first > 0 and len(grown)):
        return None
    step, (steps, losses) = int(early.first[grown[0]]), history["train/loss"]
    if not (losses[steps >= step] <= 0.8 * first).any():
        harm = "training did not recover"
    elif any(move.step < step and 1 <= move.others > move.size / STANDS_OUT for move in large_moves(history)):
        harm = "moved several layers by more than a usual weight's size"
    else:
        return None
    return Finding(
        _TITLE,
        f"At a rate of {rounded(early.rate[: grown[0] + 1].max())}, the first updates raised the loss from "
        f"{rounded(first)} to {rounded(early.loss[grown[0]])} by step {step}, and {harm}.",
        f"{far_off(LEAST_FACTOR).text} If the rate has worked before, add a warm-up.",
        step,
    )
