"""One layer's weights move far more than the others', and not for one step alone.

It overwrites what it has learnt at each step, and often blows the run up later.

    SGD([{"params": body}, {"params": head, "lr": 30.0}], lr=0.03)   # bad
    SGD([{"params": body}, {"params": head, "lr": 0.3}], lr=0.03)    # good
"""

from collections import Counter

from curv._checks.finding import Answer, Finding
from curv._checks.layer_figures import NO_LAYERS, layer_table
from curv._checks.moves import STANDS_OUT, describe, large_moves
from curv._logs.history import History


def check(history: History) -> Answer:
    if not len(layer_table(history, "weight_scale").steps):
        return NO_LAYERS
    moves = large_moves(history)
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
