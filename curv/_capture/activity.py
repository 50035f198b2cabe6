"""Plain averages of what flows through a layer."""

import math
from collections import defaultdict

import torch
from torch import Tensor

from curv._capture.taps import Call
from curv._torch import widest_float


def share_not_positive(output: Tensor) -> float:
    return int((output <= 0).sum()) / max(1, output.numel())


class Activity:
    """Watches a gradient pass whose recorder observes with `share_not_positive`."""

    def __init__(self) -> None:
        self._sums: dict[str, Tensor] = defaultdict(_no_sums)

    def watch(self, call: Call, inputs: Tensor | None, backprops: Tensor) -> None:
        wide, outputs = widest_float(backprops.device), backprops.numel()
        activations, count = (math.nan, 1) if inputs is None else (float(inputs.sum(dtype=wide)), inputs.numel())
        sums = [call.note * outputs, activations, float(backprops.sum(dtype=wide))], [outputs, count, outputs]
        for name in call.names.values():
            self._sums[name] += torch.tensor(sums, dtype=torch.float64, device="cpu")

    def add(self, other: "Activity") -> None:
        for name, sums in other._sums.items():
            self._sums[name] += sums

    def of(self, name: str, scale: float) -> tuple[dict[str, float], dict[str, str]]:
        """The averages for a parameter's layer, if it has one, and the reasons for those that are NaN."""
        if name not in self._sums:
            return {}, {}
        sparsity, activation, backprop = (self._sums[name][0] / self._sums[name][1]).tolist()
        values = {"sparsity": sparsity, "mean_activation": activation, "mean_backprop": backprop * scale}
        reason = "the layer's input is empty, or was overwritten in place"
        return values, {key: reason for key, value in values.items() if math.isnan(value)}


def _no_sums() -> Tensor:
    return torch.zeros(2, 3, dtype=torch.float64, device="cpu")
