"""A softmax, sigmoid, tanh or ReLU stands between the last layer and a loss that expects raw logits.

The loss applies its own softmax or sigmoid. Of bounded values, that can never be confident, so the loss has a floor,
and the gradient vanishes where the model is most wrong. After a ReLU, a class whose logit is negative stops learning.

A tanh or sigmoid that is then scaled up is a deliberate cap, and `log_softmax` twice changes nothing. An activation
inside compiled code is not seen.

    F.cross_entropy(head(x).softmax(1), labels)   # bad
    F.cross_entropy(head(x), labels)              # good
"""

import math

from curv._checks.finding import Answer, Finding
from curv._checks.loss_form import classes_of, why_unseen
from curv._logs.history import History
from curv._logs.model_tags import SQUASHED
from curv._stats.estimate import rounded

# The activation's usual name, the range of its values, and that range's width.
_ACTIVATIONS = {
    "Softmax": ("softmax", "between 0 and 1", 1),
    "Sigmoid": ("sigmoid", "between 0 and 1", 1),
    "Tanh": ("tanh", "between -1 and 1", 2),
    "Relu": ("ReLU", "at least 0, and those at 0 get no gradient", math.inf),
    "LogSoftmax": ("log-softmax", "negative", math.inf),
    "LogSigmoid": ("log-sigmoid", "negative", math.inf),
}
_SIGMOID_TAKERS = "BinaryCrossEntropyWithLogits", "LogSigmoid", "Sigmoid"


def check(history: History) -> Answer:
    if (found := history.details.get(SQUASHED)) is None:
        return why_unseen(history)
    name, values, width = _ACTIVATIONS[found["activation"]]
    own = "sigmoid" if found["taker"] in _SIGMOID_TAKERS else "softmax"
    evidence = (
        f"The loss applies its own {own} to the {name}'s output, of shape {found['shape']}, whose values are {values}."
    )
    if own == "softmax" and width < math.inf and (classes := classes_of(history)):
        best = 1 / (1 + (classes - 1) * math.exp(-width))
        evidence += f" So none of the {classes:,} classes can get a probability over {rounded(best)}."
    after = f" after `{found['layer']}`" if found["layer"] else ""
    return Finding(
        f"The logits pass through a {name} before the loss",
        evidence,
        f"Remove the {name}{after}, and give the loss the raw scores.",
        found["step"],
        found["layer"],
        source=found["source"],
        is_certain=True,
    )
