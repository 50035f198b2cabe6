"""The inputs of a first layer are far larger or smaller than 1, as raw pixels or unscaled features are.

Initial weights and usual learning rates assume inputs of about unit size. Large ones saturate or kill the units behind
them, and make the first layer so sharp that no rate suits both it and the rest. Tiny ones leave it no gradient.

The inputs' size is read from the first five steps, as the ratio of the gradients of the layer's weights and its bias. A
root mean square over 20 or under 0.005 is a finding. A first layer whose output is normalised at once counts as clean.

    model(images.float())                        # bad: 0 to 255
    model((images.float() / 255 - mean) / std)   # good
"""

import math
from typing import Any

import numpy as np

from curv._checks.finding import Answer, Finding, NotChecked
from curv._checks.loss_form import classes_of, why_unseen
from curv._logs.history import History
from curv._logs.model_tags import FIRST_LAYERS
from curv._stats.estimate import rounded

_LARGE = 20  # the inputs' root mean square
_SMALL, _SMALL_NORM = 0.005, 0.1  # one-hot inputs have a small root mean square too, but a norm of 1
_LEAST_BIAS_GRADIENT = 0.1  # times the loss's slope, where symmetry may cancel it to less
_READINGS = 5


def check(history: History) -> Answer:
    found = history.details.get(FIRST_LAYERS, {})
    layers = [layer for layer in found["layers"] if layer["gradients"]] if found else []
    if not layers:
        if found and found["is_complete"] and not found["layers"]:  # tokens, or a norm after the first layer
            return why_unseen(history)
        return why_unseen(history) or NotChecked("it can only tell from a first layer that trains a bias")
    for layer in layers:
        weights, biases = np.array(layer["gradients"]).T
        weights /= math.sqrt(layer["fan_in"])
        with np.errstate(divide="ignore"):
            # Cancellation in either gradient varies from step to step, so each bound takes its most cautious step.
            at_least = (weights / np.maximum(biases, _floor(history) if _may_cancel(layer) else 0)).min()
            at_most = (weights / biases).max()
        scale = _weight_scale(history, layer)  # weights may have been made to suit their inputs
        if _LARGE <= at_least < math.inf and at_least * scale >= _LARGE / 4:
            return _finding(found["step"], layer, "large", float(np.median(weights / biases)))
        is_tiny = at_most * max(scale, 1) <= min(_SMALL, _SMALL_NORM / math.sqrt(layer["fan_in"]))
        if is_tiny and layer["activation"] == "rectifier" and len(weights) >= _READINGS:
            return _finding(found["step"], layer, "small", at_most)
    return None


def _may_cancel(layer: dict[str, Any]) -> bool:
    """A linear model, or an odd one such as tanh with biases of zero, gives its bias no gradient on centred data."""
    return not layer["activation"] or (layer["activation"] == "sigmoid" and layer["starts_at_zero"])


def _floor(history: History) -> float:
    """The slope of a cross-entropy is at most about 1, and that of a squared error is twice its root."""
    first = history["train/loss"].values[0] if "train/loss" in history else 0.0
    return _LEAST_BIAS_GRADIENT * (1.0 if classes_of(history) else max(1.0, 2 * math.sqrt(abs(first))))


def _weight_scale(history: History, layer: dict[str, Any]) -> float:
    scales = history.get(f"{layer['layer']}/weight_scale")
    return float(scales.values[0]) or 1.0 if scales else 1.0


def _finding(step: int, layer: dict[str, Any], word: str, size: float) -> Finding:
    return Finding(
        f"The inputs of `{layer['layer']}` are too {word}",
        f"Their size is about {rounded(size)}, where about 1 is expected: that is the ratio of the gradients of its "
        "weights and its bias.",
        "Scale each input feature to a mean of about 0 and a deviation of about 1. Check that pixels are divided by "
        "255 exactly once.",
        step,
        layer["layer"],
        is_certain=len(layer["gradients"]) >= _READINGS,
    )
