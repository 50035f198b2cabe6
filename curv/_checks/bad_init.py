"""A layer starts with weights that are far larger than its input needs, and than the other layers' are.

Its outputs saturate what follows, or swamp the residual stream, and training spends its first part undoing that.

    nn.init.normal_(head.weight)                    # bad
    nn.init.normal_(head.weight, std=width**-0.5)   # good
"""

import numpy as np

from curv._checks.finding import Answer, Finding
from curv._checks.layer_figures import NO_LAYERS, layer_table
from curv._checks.moves import STANDS_OUT, upper_quartile_without
from curv._logs.history import History
from curv._stats.estimate import rounded

_LARGE_SCALE = 8


def check(history: History) -> Answer:
    scales = layer_table(history, "weight_scale")
    if not len(scales.steps):
        return NO_LAYERS
    first = np.nan_to_num(scales.values[0], nan=0)
    column = int(np.argmax(first))
    layer, others = scales.layers[column], upper_quartile_without(first, column)
    if first[column] < max(_LARGE_SCALE, STANDS_OUT * float(others)):
        return None
    return Finding(
        f"`{layer}` starts with weights that are too large",
        f"They are {rounded(first[column])} times the size that keeps its input's scale, and most other layers' are "
        f"under {rounded(others)}.",
        "Check how it is initialised or loaded: a matrix wants a deviation of about 1/√fan_in.",
        int(scales.steps[0]),
        layer,
    )
