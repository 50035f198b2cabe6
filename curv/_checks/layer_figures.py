"""A log's figures for each layer, as tables."""

from typing import NamedTuple

import numpy as np

from curv._checks.finding import NotChecked
from curv._logs.history import History
from curv._logs.tags import SHARD

FEWEST_RECORDS = 5
NO_LAYERS = NotChecked("the log has no figures of the layers")
TOO_SHORT = NotChecked(f"it needs the layers' figures from {FEWEST_RECORDS} steps")


class LayerTable(NamedTuple):
    """`values[i, j]` is the figure of `layers[j]` at `steps[i]`, or NaN. Layers are in the model's order."""

    layers: list[str]
    steps: np.ndarray
    values: np.ndarray

    def between(self, first: float, last: float) -> "LayerTable":
        kept = (first <= self.steps) & (self.steps <= last)
        return LayerTable(self.layers, self.steps[kept], self.values[kept])


def layer_table(history: History, figure: str) -> LayerTable:
    """Where the weights are sharded, this rank's part stands for each layer."""
    series = history.by_prefix(figure) or history.by_prefix(SHARD + figure)
    steps = np.unique(np.concatenate([each.steps for each in series.values()] or [np.empty(0, dtype=np.int64)]))
    values = np.full((len(steps), len(series)), np.nan)
    for column, each in enumerate(series.values()):
        values[np.searchsorted(steps, each.steps), column] = each.values
    return LayerTable(list(series), steps, values)


def listed(layers: list[str]) -> str:
    """Such as "`a`, `b` and 3 other layers"."""
    names = [f"`{layer}`" for layer in layers[: 3 if len(layers) == 3 else 2]]
    names += [f"{len(layers) - len(names):,} other layers"] * (len(layers) > len(names))
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
