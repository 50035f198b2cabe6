"""Finds large changes of a layer's weights, called moves, in the order in which they happened.

A move is measured in typical initial weights, as `weight_scale` is. Relative to the layer's own weights, a layer that
starts near zero would seem to move fast, and one that has blown up would seem to be still.
"""

from typing import NamedTuple

import numpy as np

from curv._checks.layer_figures import LayerTable, layer_table
from curv._logs.history import History
from curv._stats.estimate import rounded

LARGE = 0.15  # the smallest move that counts
STANDS_OUT = 8  # a layer is an outlier at this many times the other layers' upper quartile
_JUMP = 1.3  # a weight that grows less between two records may have got there in small steps


class Move(NamedTuple):
    layer: str
    step: int  # for a jump between two records, the last step before the second
    size: float
    others: float  # the upper quartile of the other layers' moves


def upper_quartile_without(values: np.ndarray, index: int) -> float:
    """The upper quartile of the other values. The median may be a norm's or an embedding's, which move far less."""
    others = np.delete(values, index)
    others = others[np.isfinite(others)]
    return float(np.quantile(others, 0.75)) if len(others) else np.inf


def large_moves(history: History) -> list[Move]:
    """For each recorded update and each gap between records, the largest move, if it is at least `LARGE`."""
    scales, ratios = layer_table(history, "weight_scale"), layer_table(history, "update_ratio")
    with np.errstate(invalid="ignore", over="ignore"):
        updates = scales.values * _aligned(ratios, scales)
        earlier = np.concatenate([scales.values[:1], scales.values[:-1]])
        growth = scales.values - earlier
        gaps = np.diff(scales.steps, prepend=scales.steps[:1])[:, None]
        steady = gaps * np.nan_to_num(np.concatenate([updates[:1], updates[:-1]]))  # at the earlier record's pace
        jumps = np.where((growth > (_JUMP - 1) * earlier) & (growth > 2 * steady) & (gaps > 1), growth, 0)
    moves = []
    for row, step in enumerate(scales.steps.tolist()):
        for when, sizes, among in ((step - 1, jumps[row], growth[row]), (step, updates[row], updates[row])):
            column = int(np.argmax(np.where(np.isnan(sizes), 0, sizes)))
            if sizes[column] >= LARGE:
                others = upper_quartile_without(np.abs(among), column)
                moves.append(Move(scales.layers[column], when, float(sizes[column]), others))
    return moves


def describe(move: Move) -> str:
    others = f", and most other layers by under {rounded(move.others)}" if np.isfinite(move.others) else ""
    return f"by {rounded(move.size)} times a usual weight's size{others}"


def _aligned(table: LayerTable, like: LayerTable) -> np.ndarray:
    values = np.full_like(like.values, np.nan)
    _, rows, own_rows = np.intersect1d(like.steps, table.steps, return_indices=True)
    _, columns, own_columns = np.intersect1d(like.layers, table.layers, return_indices=True)
    values[np.ix_(rows, columns)] = table.values[np.ix_(own_rows, own_columns)]
    return values
