"""From values by parameter, and from estimates, to tags."""

import math
from collections.abc import Mapping

from curv._stats.estimate import Estimate

# Tags of `curv run` whose values are not numbers.
START, END, NOTES, ALTERNATES = "curv/start", "curv/end", "curv/notes", "curv/alternates"
GROUP_RATE = "train/learning_rate/group_{}"
SHARD = "shard_"  # starts the name of a layer's figure that is from one rank's part of its weights


def estimate_tags(tag: str, estimate: Estimate) -> dict[str, float]:
    return {tag: estimate.value, f"{tag}_low": estimate.low, f"{tag}_high": estimate.high}


def layer_of(parameter: str) -> str:
    """The name of the parameter's module; for a parameter of the model itself, its own."""
    return parameter.rpartition(".")[0] or parameter


def by_layer(values: Mapping[str, float]) -> dict[str, float]:
    """The sums of the parameters' values, in the order of their layers."""
    sums: dict[str, float] = {}
    for parameter, value in values.items():
        layer = layer_of(parameter)
        sums[layer] = sums.get(layer, 0.0) + value
    return sums


def layer_shares(figure: str, values: Mapping[str, float]) -> dict[str, float]:
    """Each layer's share of the parameters' values, by tag. One that is not finite spoils only its own."""
    sums = by_layer(values)
    total = math.fsum(filter(math.isfinite, sums.values())) or 1.0
    return {f"{layer}/{figure}": value / total for layer, value in sums.items()}
