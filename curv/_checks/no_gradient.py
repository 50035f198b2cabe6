"""A layer in the optimizer gets a gradient of exactly zero, or none, from some step to the end.

It has stopped learning, and so have the layers before it that have no other way to the loss.

    states = torch.tensor([state.tolist() for state in states])   # bad
    states = torch.stack(states)                                  # good
"""

import numpy as np

from curv._checks.finding import Answer, Finding, NotChecked
from curv._checks.layers import FEWEST_RECORDS, TOO_SHORT, layer_table
from curv._logs.history import History
from curv._logs.tags import SHARD


def check(history: History) -> Answer:
    if history.by_prefix(f"{SHARD}grad_share"):
        return NotChecked("each rank holds only a part of a layer's gradient")
    shares = layer_table(history, "grad_share")
    if len(shares.steps) < FEWEST_RECORDS:
        return TOO_SHORT
    silent_since = np.logical_and.accumulate(shares.values[::-1] == 0)[::-1]
    silent = np.flatnonzero(silent_since.sum(0) >= FEWEST_RECORDS)
    if not len(silent) or ("train/loss" in history and history["train/loss"].values[-1] == 0):
        return None
    column = silent[-1]  # what blocks the backward pass silences the layers before it too
    layer, step = shares.layers[column], int(shares.steps[np.argmax(silent_since[:, column])])
    others = len(silent) - 1
    before = f" So is that of {others} layer{'s' * (others > 1)} before it." if others else ""
    advice = "Look just after it for a detach(), a no_grad() or units that are all dead. If it is unused, freeze it."
    if len(silent) == len(shares.layers):
        advice = f"No layer gets one: check that the optimizer holds the model that computes the loss. {advice}"
    return Finding(
        f"`{layer}` gets no gradient",
        f"Its gradient is exactly zero in every record from step {step:,} on.{before}",
        advice,
        step,
        layer,
    )
