"""The weights start far too large, too small to carry a signal, or equal for all units of a layer.

Large ones saturate what follows, or make the model confidently wrong, and training spends its first part undoing that.
Units that start equal get equal gradients, and stay copies of each other.

Too large is 3 times 1/√fan_in after the last norm, with a first loss of twice that of guessing, or 20 times the later
ones; or 8 times in one layer that stands out. Too small is a plain stack that shrinks the signal 100 times and does not
learn in 50 steps.

    nn.init.normal_(head.weight)                    # bad
    nn.init.normal_(head.weight, std=width**-0.5)   # good
"""

import math
from typing import Any

import numpy as np

from curv._checks.finding import Answer, Finding
from curv._checks.layer_figures import NO_LAYERS, layer_table, listed
from curv._checks.loss_form import guessing_loss
from curv._checks.moves import STANDS_OUT, upper_quartile_without
from curv._checks.surges import EARLY_STEPS
from curv._logs.history import History
from curv._logs.model_tags import GAINS, IDENTICAL_UNITS
from curv._stats.estimate import rounded

_LARGE_SCALE = 8  # of a layer that stands out, whatever the loss
_LARGE_GAIN, _LARGE_TOTAL_GAIN = 3, 12  # of the layers that set the output's size, if the first loss is high too
_OVER_GUESSING, _OVER_LATER = 2, 20  # how high that is
_SMALL_GAIN, _SMALL_TOTAL_GAIN = 0.3, 0.01  # of a plain chain's hidden layers, if the loss does not fall
_STALLED_STEPS = 50
_ADVICE = "Check how it is initialised or loaded: a matrix wants a deviation of about 1/√fan_in."


def check(history: History) -> Answer:
    if not len(layer_table(history, "weight_scale").steps):
        return NO_LAYERS
    return _from_units(history) or _from_gains(history) or _from_outlier(history)


def _from_units(history: History) -> Finding | None:
    found = history.details.get(IDENTICAL_UNITS, {})
    layers = found["layers"] if found else []
    # One layer of zeros is common, as in LoRA. If it stays zero, what blocks its gradient is at fault.
    if not layers or (all(each["is_zero"] for each in layers) and not _starts_at_zero(history)):
        return None
    first = layers[0]
    others = f" So are those of {listed([each['layer'] for each in layers[1:]])}." if len(layers) > 1 else ""
    return Finding(
        f"The units of `{first['layer']}` start equal",
        f"At step {found['step']:,}, all {first['units']:,} still have equal weights and gradients.{others}",
        "Draw the weights at random, as torch does by default, and set only biases to a constant.",
        0,
        first["layer"],
        is_certain=True,
    )


def _starts_at_zero(history: History) -> bool:
    """Whether most layers do."""
    return bool(np.mean(layer_table(history, "weight_scale").values[0] == 0) >= 0.6)


def _from_gains(history: History) -> Finding | None:
    found = history.details.get(GAINS)
    if not (found and found["layers"] and "train/loss" in history):
        return None
    layers, losses = found["layers"], history["train/loss"].values
    largest = max(layers, key=lambda each: each["gain"])
    total = math.prod(each["gain"] for each in layers) if found["is_chain"] else 0
    if (largest["gain"] >= _LARGE_GAIN or total >= _LARGE_TOTAL_GAIN) and (harm := _high_start(history, losses)):
        others = [each["layer"] for each in layers if each is not largest and each["gain"] >= largest["gain"] / 2]
        also = f", and those of {listed(others)} are large too" if others else ""
        return _finding(found, largest, "large", f"{also}. {harm}")
    hidden = layers[1:]
    if found["is_chain"] and len(hidden) >= 2 and len(losses) >= _STALLED_STEPS:
        total, later = math.prod(each["gain"] for each in hidden), np.median(losses[:_STALLED_STEPS][-20:])
        if 0 < total <= min(_SMALL_TOTAL_GAIN, _SMALL_GAIN ** len(hidden)) and later > 0.9 * np.median(losses[:10]) > 0:
            return _finding(
                found,
                min(hidden, key=lambda each: each["gain"]),
                "small",
                f". Together, {len(hidden)} layers shrink the signal to {rounded(total)} of its size, and after "
                f"{_STALLED_STEPS} steps the loss is still {rounded(later)}.",
            )
    return None


def _high_start(history: History, losses: np.ndarray) -> str:
    """A sentence, if the first loss shows that the outputs were far too large."""
    first = f"The first loss is {rounded(losses[0])}"
    if guessing := guessing_loss(history):
        is_high = losses[0] >= max(_OVER_GUESSING * guessing, guessing + 2)
        return f"{first}, where guessing gives {rounded(guessing)}." if is_high else ""
    if not (losses[:EARLY_STEPS] / _OVER_LATER <= abs(losses[0])).all():
        return f"{first}, and the run blows up at once."
    later = losses[len(losses) // 2 :]
    return (
        f"{first}, and later ones are {rounded(level)}."
        if losses[0] / _OVER_LATER >= (level := np.median(later)) > 0
        else ""
    )


def _finding(found: dict[str, Any], layer: dict[str, Any], word: str, more: str) -> Finding:
    return Finding(
        f"Layer `{layer['layer']}` starts with weights that are too {word}",
        f"They are {rounded(layer['gain'])} times the size that keeps its input's scale{more}",
        f"Initialise it with a deviation of about 1/√fan_in, which is {rounded(layer['fan_in'] ** -0.5)}.",
        found["step"],
        layer["layer"],
    )


def _from_outlier(history: History) -> Finding | None:
    scales = layer_table(history, "weight_scale")
    first = np.nan_to_num(scales.values[0], nan=0)
    column = int(np.argmax(first))
    layer, others = scales.layers[column], upper_quartile_without(first, column)
    if first[column] < max(_LARGE_SCALE, STANDS_OUT * float(others)):
        return None
    return Finding(
        f"Layer `{layer}` starts with weights that are too large",
        f"They are {rounded(first[column])} times the size that keeps its input's scale, and most other layers' are "
        f"under {rounded(others)}.",
        _ADVICE,
        int(scales.steps[0]),
        layer,
        is_certain=True,
    )
