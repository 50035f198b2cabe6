"""What the checks of the loss share: the log's record of how the loss is built."""

import math

from curv._checks.finding import NotChecked
from curv._logs.history import History
from curv._logs.model_tags import LOSS_FORM

NO_GRAPH = NotChecked("the log has no record of the graph")


def why_unseen(history: History) -> NotChecked | None:
    """None if the graph showed how the model's output becomes the loss."""
    if LOSS_FORM not in history.details:
        return NO_GRAPH
    if history.details[LOSS_FORM]["is_opaque"]:
        return NotChecked("compiled code or a custom Function hides the model's output")
    return None


def classes_of(history: History) -> int | None:
    """Of the loss's one cross-entropy: 0 for a regression, and None for any other loss."""
    return history.details.get(LOSS_FORM, {}).get("classes")


def guessing_loss(history: History) -> float | None:
    """The loss of equal odds for all classes, if the loss is a plain cross-entropy."""
    classes = classes_of(history) or 0
    return math.log(classes) if classes > 1 and history.details[LOSS_FORM]["is_plain_mean"] else None
