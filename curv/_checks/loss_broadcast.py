"""Broadcasting pairs each example's output with every example's target, and the loss averages all pairs.

The best output under that loss is the same for all examples, so the model learns the targets' mean and nothing else.
Weights or advantages that are broadcast in this way lose their effect.

A table of pairs is taken as meant if it goes on to a minimum, a margin, a kernel or a softmax, or if it compares the
model's outputs with each other.

    ((model(x) - y) ** 2).mean()              # bad: [64, 1] less [64] is [64, 64]
    ((model(x).squeeze(1) - y) ** 2).mean()   # good
"""

from curv._checks.finding import Answer, Finding
from curv._checks.loss_form import why_unseen
from curv._logs.history import History
from curv._logs.model_tags import BROADCAST

_OPERATIONS = {"Sub": "A subtraction", "Rsub": "A subtraction", "Mul": "A multiplication", "Div": "A division"}


def check(history: History) -> Answer:
    if (found := history.details.get(BROADCAST)) is None:
        return why_unseen(history)
    return Finding(
        "The loss pairs each example with every other",
        f"{_OPERATIONS.get(found['operation'], 'The criterion')} broadcasts a tensor of shape {found['before']} to "
        f"{found['after']}, and the loss then averages over all pairs of the {found['after'][0]:,} examples.",
        "Give both sides the same shape: squeeze the axis of size 1 on one, or add it to the other.",
        found["step"],
        source=found["source"],
        is_certain=True,
    )
