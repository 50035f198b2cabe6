"""The rules that turn a log into findings."""

import numpy as np

from curv._findings.finding import Finding
from curv._findings.layers import layer_table
from curv._logs.history import History

_SILENT_RECORDS = 5


def findings(history: History) -> list[Finding]:
    """What went wrong in the run, the likeliest cause first. The list is empty if no rule applies."""
    found = (rule(history) for rule in (_not_finite, _no_gradient))
    return [finding for finding in found if finding]


def _not_finite(history: History) -> Finding | None:
    if "train/loss" not in history or np.isfinite((loss := history["train/loss"]).values[-1]):
        return None
    step = int(loss.steps[np.argmin(np.isfinite(loss.values))])
    return Finding("The run blew up", f"The loss is not finite at step {step}.", "Lower the learning rate.", step)


def _no_gradient(history: History) -> Finding | None:
    shares = layer_table(history, "grad_share")
    if len(shares.steps) < _SILENT_RECORDS:
        return None
    silent = np.flatnonzero((shares.values[-_SILENT_RECORDS:] == 0).all(0))
    if not len(silent):
        return None
    layer = shares.layers[silent[-1]]
    return Finding(
        f"{layer} gets no gradient",
        f"Its gradient is exactly zero in the last {_SILENT_RECORDS} records.",
        "Look for a detach() after it, or for units that are all dead.",
        int(shares.steps[-_SILENT_RECORDS]),
        layer,
    )
