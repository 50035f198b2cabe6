"""A loss that expects log-probabilities, such as `NLLLoss`, gets raw scores or plain probabilities.

It only negates what it is given. With raw scores it falls without bound as all scores grow, right or wrong. With
probabilities, the examples on which the model is most wrong get almost no gradient.

Where the loss is written by hand, or the model is compiled, it is found by the loss's fall under zero.

    F.nll_loss(head(x), labels)        # bad
    F.cross_entropy(head(x), labels)   # good
"""

import numpy as np

from curv._checks.finding import Answer, Finding
from curv._checks.loss_form import why_unseen
from curv._logs.history import History
from curv._logs.model_tags import UNNORMALISED
from curv._stats.estimate import rounded

_LOSSES = {"NllLoss": "NLLLoss", "NllLoss2D": "NLLLoss", "CtcLoss": "CTCLoss", None: "The loss"}
_PARTS, _FEWEST_STEPS = 4, 20


def check(history: History) -> Answer:
    if (found := history.details.get(UNNORMALISED)) is None:
        return why_unseen(history)
    losses = history["train/loss"].values if "train/loss" in history else np.empty(0)
    losses = losses[np.isfinite(losses)]
    lowest = losses.min(initial=0)
    if not (found["is_known"] or (lowest < 0 if found["loss"] else _keeps_falling(losses))):
        return why_unseen(history)
    name, are_probabilities = _LOSSES[found["loss"]], found["given"] in ("Softmax", "Sigmoid")
    given = "probabilities" if are_probabilities else "raw scores"
    origin = f"from `{found['layer']}` " if found["layer"] else ""
    negative = f" It has fallen to {rounded(lowest)}, and a negative log-likelihood is never under 0." if lowest else ""
    return Finding(
        f"{name} gets {given}, not log-probabilities",
        f"The loss takes {given} of shape {found['shape']} {origin}with no logarithm on the way.{negative}",
        f"Replace the {found['given'].lower()} by log_softmax."
        if are_probabilities
        else "Apply log_softmax to the scores first, or use cross_entropy.",
        found["step"],
        found["layer"],
        source=found["source"],
        is_certain=found["loss"] is not None,
    )


def _keeps_falling(losses: np.ndarray) -> bool:
    """A surrogate loss, made only for its gradient, is linear in the scores too, but it has no such trend."""
    if len(losses) < _FEWEST_STEPS:
        return False
    levels = [np.median(part) for part in np.array_split(losses, _PARTS)]
    return bool((np.diff(levels) < 0).all() and levels[-1] < -max(1, 3 * np.abs(losses[:3]).max()))
