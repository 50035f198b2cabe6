"""One layer's weights move far more than the others', and not for one step alone.

It overwrites what it has learnt at each step, and often blows the run up later.

It counts if the layer twice moves by 15% of a usual weight's size, and 8 times as far as most others. With one rate for
all layers, it must do so in a third of the records.

    SGD([{"params": body}, {"params": head, "lr": 30.0}], lr=0.03)   # bad
    SGD([{"params": body}, {"params": head, "lr": 0.3}], lr=0.03)    # good
"""

from collections import Counter

from curv._checks.finding import Answer, Finding
from curv._checks.layer_figures import NO_LAYERS, layer_table
from curv._checks.moves import STANDS_OUT, describe, large_moves
from curv._logs.history import History
from curv._logs.tags import GROUP_RATE


def check(history: History) -> Answer:
    if not (records := len(layer_table(history, "weight_scale").steps)):
        return NO_LAYERS
    moves = large_moves(history)
    outliers = [move for move in moves if move.size >= STANDS_OUT * move.others]
    # With one rate for all layers, a short dash of the head comes from that rate or from the data.
    has_groups = GROUP_RATE.format(1) in history
    counts = Counter(move.layer for move in (moves if has_groups else outliers))
    for move in outliers:
        if counts[move.layer] > (1 if has_groups else max(1, records / 3)):
            return Finding(
                f"Layer `{move.layer}` moves too fast",
                f"At step {move.step:,} it moved {describe(move)}.",
                "Lower its learning rate: check its parameter group and its schedule."
                if has_groups
                else "Look for what scales its gradient up, or give it a parameter group with a lower rate.",
                move.step,
                move.layer,
            )
    return None
