"""Tag names that writers and readers of logs share, and helpers that build tags for estimates and layers."""

import math
from collections.abc import Mapping

from curv._stats.estimate import Estimate

# Tags of `curv run` whose values are not numbers.
START, END, NOTES, ALTERNATES = "curv/start", "curv/end", "curv/notes", "curv/alternates"
STEP_UNIT = "curv/step_unit"  # what a log's steps count, if not steps
GROUP_RATE = "train/learning_rate/group_{}"
SHARD = "shard_"  # the prefix of a per-layer statistic that was computed on one rank's shard


def estimate_tags(tag: str, estimate: Estimate) -> dict[str, float]:
    return {tag: estimate.value, f"{tag}_low": estimate.low, f"{tag}_high": estimate.high}


def layer_of(parameter: str) -> str:
    """The name of the parameter's module, or the parameter's own name if it belongs to the root module."""
    return parameter.rpartition(".")[0] or parameter


def by_layer(values: Mapping[str, float]) -> dict[str, float]:
    """Sum per-parameter values for each layer, keeping their order."""
    sums: dict[str, float] = {}
    for parameter, value in values.items():
        layer = layer_of(parameter)
        sums[layer] = sums.get(layer, 0.0) + value
    return sums


def layer_shares(figure: str, values: Mapping[str, float]) -> dict[str, float]:
    """Each layer's share of the total, as `{layer}/{figure}`. Non-finite values are left out of the total."""
    sums = by_layer(values)
    total = math.fsum(filter(math.isfinite, sums.values())) or 1.0
    return {f"{layer}/{figure}": value / total for layer, value in sums.items()}
