"""The rules that turn a log into findings. benchmarks/findings.py scores them on planted faults."""

from collections import Counter

import numpy as np

from curv._findings.blow_up import blow_up, describe
from curv._findings.finding import Finding
from curv._findings.layers import layer_table
from curv._findings.moves import STANDS_OUT, Move, large_moves, upper_quartile_without
from curv._logs.history import History
from curv._stats.estimate import rounded

_LARGE_SCALE = 8
_SILENT_RECORDS = 5


def findings(history: History) -> list[Finding]:
    """What went wrong in the run, causes before their effects. The list is empty if no rule applies."""
    moves = large_moves(history)
    blown, racing = blow_up(history, moves), _racing(moves)
    if blown and racing and (racing.layer == blown.layer or (racing.step or 0) > (blown.step or 0)):
        racing = None
    blown = blown and blown._replace(is_blow_up=True)
    stuck = _no_gradient(history) or _no_update(history)
    found = [finding for finding in (_large_start(history), racing, blown, stuck) if finding]
    return sorted(found, key=lambda finding: finding.step or 0)


def _large_start(history: History) -> Finding | None:
    scales = layer_table(history, "weight_scale")
    if not len(scales.steps):
        return None
    first = np.nan_to_num(scales.values[0], nan=0)
    column = int(np.argmax(first))
    layer, others = scales.layers[column], upper_quartile_without(first, column)
    if first[column] < max(_LARGE_SCALE, STANDS_OUT * others):
        return None
    return Finding(
        f"`{layer}` starts with weights that are too large",
        f"They are {rounded(first[column])} times the size that keeps its input's scale, and most other layers' are "
        f"under {rounded(others)}.",
        "Check how it is initialised or loaded: a matrix wants a deviation of about 1/√fan_in.",
        int(scales.steps[0]),
        layer,
    )


def _racing(moves: list[Move]) -> Finding | None:
    """The first layer that moves far more than the others, if it is not for one step alone."""
    counts = Counter(move.layer for move in moves)
    for move in moves:
        if move.size >= STANDS_OUT * move.others and counts[move.layer] > 1:
            return Finding(
                f"`{move.layer}` moves too fast",
                f"At step {move.step:,} it moved {describe(move)}.",
                "Lower its learning rate: check its parameter group and its schedule.",
                move.step,
                move.layer,
            )
    return None


def _no_gradient(history: History) -> Finding | None:
    shares = layer_table(history, "grad_share")
    silent_since = np.logical_and.accumulate(shares.values[::-1] == 0)[::-1]
    silent = np.flatnonzero(silent_since.sum(0) >= _SILENT_RECORDS)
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


def _no_update(history: History) -> Finding | None:
    ratios = layer_table(history, "update_ratio")
    if len(ratios.steps) < _SILENT_RECORDS or not (ratios.values == 0).any() or np.nan_to_num(ratios.values).any():
        return None
    return Finding(
        "The weights never change",
        "Every layer's update is exactly zero in every record.",
        "Check that the learning rate is not 0, and that zero_grad() does not come between backward() and step().",
        int(ratios.steps[0]),
    )
