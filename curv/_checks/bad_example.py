"""One batch gives a loss that is NaN, or far above all others, with no change of the weights to explain it.

An example in it is corrupt: a missing-value code as a target, a NaN, a value in other units. Its gradient throws the
weights off, or fills Adam's second moment and stalls the steps after it, once in every epoch.

A spike counts if it is 10 times the 10 losses before it and 3 times the first ones, or 3 times with a gradient 10 times
the largest so far, and if lesser spikes are rare. NaN counts if the graph has no logarithm, root or division. `curv
check` also gives the example's place in its batch.

    targets = torch.tensor(table["price"])                        # bad: -999 stands for "unknown"
    targets = torch.tensor(table["price"][table["price"] >= 0])   # good
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from curv._checks.finding import Answer, Finding, NotChecked
from curv._checks.layer_figures import layer_table
from curv._checks.loss_form import guessing_loss
from curv._checks.moves import large_moves
from curv._logs.history import History
from curv._logs.model_tags import LOSS_FORM
from curv._logs.probe_tags import WORST_EXAMPLE, WORST_SHARE
from curv._logs.tags import ALTERNATES
from curv._stats.estimate import rounded

_WINDOW = 10  # steps before a spike, whose losses must be usual
_OVER_RECENT, _OVER_FIRST = 10, 3  # a spike's height, over the highest recent loss and over the first losses
_OVER_OTHERS = 4  # over the highest loss that is neither a spike nor its aftermath; heavy tails leave no such gap
_WITHOUT_RETURN = 100  # over the recent losses, for a spike from which the loss does not come back at once
_ADVICE = (
    "Print that step's batch, and look for NaN, a missing-value code, a value in other units, or an example with "
    "nothing but padding. Drop or repair that example."
)


def check(history: History) -> Answer:
    if "train/loss" not in history or LOSS_FORM not in history.details:
        return NotChecked("it needs the loss and a record of the graph")
    return _from_spikes(history) or _from_nan(history)


def _from_spikes(history: History) -> Finding | None:
    steps, losses = history["train/loss"]
    sizes = np.where(np.isfinite(losses), np.abs(losses), np.inf)
    if len(sizes) <= _WINDOW or history.details.get(ALTERNATES) or (losses[:_WINDOW] <= 0).any():
        return None
    if history.details[LOSS_FORM].get("picks_outputs"):  # a rare reward is no fault
        return None
    first_losses = np.median(sizes[:5])
    start = max(first_losses, guessing_loss(history) or 0)  # a trained classifier has hard batches from its first step
    recent = sliding_window_view(np.concatenate([np.full(_WINDOW, first_losses), sizes[:-1]]), _WINDOW).max(1)
    following = np.append(sizes[1:], np.inf)
    returns = following < sizes / 5
    is_spike = (sizes / np.where(returns, _OVER_RECENT, _WITHOUT_RETURN) > recent) & (sizes / _OVER_FIRST > start)
    is_steep = np.isin(steps, _steep_steps(history)) & (sizes / _OVER_FIRST > recent) & (sizes > start)
    is_spike |= is_steep
    spikes = np.flatnonzero(is_spike & np.isfinite(losses) & (losses > 0))
    if not len(spikes) or _has_other_cause(history, int(steps[spikes[0]]), bool(returns[spikes[0]])):
        return None
    first, heights = spikes[0], sizes[spikes]
    # The rises that just fail to be spikes. A fall from the run's start or from a spike is no rise.
    lesser = sizes[(sizes > 2 * recent) & ~is_spike & np.isfinite(sizes)]
    if np.sum(lesser * _OVER_OTHERS > np.median(heights)) > len(spikes) / 2:
        return None
    if not (returns[first] or is_steep[first]) and _lasts(sizes, first):
        return None
    again = ""
    if len(spikes) > 1:
        gap = np.ptp(steps[spikes]) / (len(spikes) - 1)
        again = f" There are {len(spikes):,} such spikes, one in every {gap:,.0f} steps on average."
    return _finding(
        history,
        int(steps[first]),
        f"Its loss is {rounded(losses[first])}, against at most {rounded(recent[first])} in the steps before it"
        + (f", and {rounded(losses[first + 1])} in the next." if first + 1 < len(losses) else ".")
        + again,
    )


def _steep_steps(history: History) -> np.ndarray:
    """Those whose gradient is far larger than any before. A corrupt input shows more there than in the loss."""
    steps, norms = history.get("train/grad_norm", (np.empty(0), np.empty(0)))
    return steps[_WINDOW:][(norms[1:] / _OVER_RECENT > np.maximum.accumulate(norms)[:-1])[_WINDOW - 1 :]]


def _lasts(sizes: np.ndarray, spike: int) -> bool:
    """Whether the next losses are about as high, as when the data has changed for good."""
    following = sizes[spike + 1 : spike + 3]
    return bool(((following > sizes[spike] / 2) & (following < 2 * sizes[spike])).all())


def _from_nan(history: History) -> Finding | None:
    """With finite weights, and no operation that has a limited domain, NaN can only have come in with the batch."""
    steps, losses = history["train/loss"]
    if np.isfinite(losses).all() or history.details[LOSS_FORM]["fragile"]:
        return None
    first = int(np.argmin(np.isfinite(losses)))
    step, earlier = int(steps[first]), np.abs(losses[:first])
    if first and earlier[-3:].max() > _OVER_FIRST * max(np.median(earlier[-_WINDOW:]), earlier[0]):
        return None
    if _has_other_cause(history, step, returns=bool(np.isfinite(losses[first + 1 : first + 2]).any())):
        return None
    before = f", after {rounded(losses[first - 1])} in the step before" if first else ""
    return _finding(
        history,
        step,
        f"Its loss is {losses[first]}{before}. The weights were finite and had not jumped, and the graph has no "
        "logarithm, root or division that could have made it.",
    )


def _has_other_cause(history: History, step: int, returns: bool) -> bool:
    """Whether the weights may have been at fault. `returns` says that the very next loss is low again."""
    scales = layer_table(history, "weight_scale").between(step, step)
    if not (returns or (scales.values.size and np.isfinite(scales.values).all())):
        return True
    if "train/learning_rate" in history:
        steps, rates = history["train/learning_rate"]
        rates = rates[(step - _WINDOW <= steps) & (steps < step)]
        if len(rates) > 1 and (rates[1:] > 2 * rates[:-1]).any():
            return True
    return any(step - _WINDOW <= move.step < step for move in large_moves(history))


def _finding(history: History, step: int, evidence: str) -> Finding:
    if WORST_EXAMPLE in history and WORST_SHARE in history:
        (steps, places), shares = history[WORST_EXAMPLE], history[WORST_SHARE].values
        for row in np.flatnonzero((steps == step) & ~(shares <= 0.5)):
            evidence += f" It comes from example {places[row]:.0f} of that batch, counted from 0."
    if not np.isfinite(last := history["train/loss"].values[-1]):  # this finding hides that of the blow-up
        evidence += f" The run blew up: its last loss is {last}."
    return Finding(f"The batch of step {step:,} holds a bad example", evidence, _ADVICE, step)
