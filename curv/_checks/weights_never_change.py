"""No step changes any weight.

The run learns nothing, and its loss only wanders with the batches.

    loss.backward(); optimizer.zero_grad(); optimizer.step()   # bad
    optimizer.zero_grad(); loss.backward(); optimizer.step()   # good
"""

import numpy as np

from curv._checks.finding import Answer, Finding
from curv._checks.layer_figures import FEWEST_RECORDS, TOO_SHORT, layer_table
from curv._logs.history import History


def check(history: History) -> Answer:
    ratios = layer_table(history, "update_ratio")
    if len(ratios.steps) < FEWEST_RECORDS:
        return TOO_SHORT
    if not (ratios.values == 0).any() or np.nan_to_num(ratios.values).any():
        return None
    if "train/learning_rate" in history and not history["train/learning_rate"].values.any():
        return Finding(
            "The weights never change",
            "The learning rate is exactly 0 at every step.",
            "Check where the rate is set: an integer division or a schedule's factor may have made it 0.",
            int(ratios.steps[0]),
        )
    return Finding(
        "The weights never change",
        "Every layer's update is exactly zero in every record.",
        "Check that the rate is not tiny, that zero_grad() does not come between backward() and step(), and that the "
        "optimizer holds the model that computes the loss.",
        int(ratios.steps[0]),
    )
