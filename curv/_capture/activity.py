"""The layer statistics `sparsity`, `mean_activation` and `mean_backprop`."""

import math

import torch
from torch import Tensor

from curv._capture.taps import Call
from curv._rows import working_dtype
from curv._torch import widest_float


def count_not_positive(output: Tensor) -> Tensor:
    return (output <= 0).count_nonzero()


def _total(values: Tensor) -> Tensor:
    """The sum of all elements. Only the outer sum is in float64, which avoids a float64 copy of `values`."""
    inner = working_dtype(values.dtype) if values.is_floating_point() else None  # an embedding's input is indices
    return values.sum(-1, dtype=inner).sum(dtype=widest_float(values.device))


class Activity:
    """Accumulates the statistics on the device. The taps must have been given `observe=count_not_positive`."""

    def __init__(self) -> None:
        self._sums: dict[str, Tensor] = {}  # (2, 3) for each parameter: the three sums, and their counts

    def watch(self, call: Call, inputs: Tensor | None, backprops: Tensor) -> None:
        """Adds one call of a layer. Pass it as the `watch` of a backward pass."""
        total, outputs = _total(backprops), backprops.numel()
        not_positive = call.note.to(total.dtype) * (outputs / max(1, call.output_shape.numel()))  # if broadcast
        activations, count = (total * math.nan, 1) if inputs is None else (_total(inputs), inputs.numel())
        counts = [total.new_full((), each) for each in (outputs, count, outputs)]
        for name in call.names.values():
            self._add(name, torch.stack([not_positive, activations, total, *counts]).view(2, 3))

    def add(self, other: "Activity") -> None:
        for name, sums in other._sums.items():
            self._add(name, sums)

    def _add(self, name: str, sums: Tensor) -> None:
        self._sums[name] = self._sums.get(name, 0) + sums

    def of(self, name: str, scale: float) -> tuple[dict[str, float], dict[str, str]]:
        """The statistics of the parameter's layer, and the reason for each NaN. Both are empty if it had no tap."""
        if name not in self._sums:
            return {}, {}
        sparsity, activation, backprop = (self._sums[name][0] / self._sums[name][1]).tolist()
        values = {"sparsity": sparsity, "mean_activation": activation, "mean_backprop": backprop * scale}
        reason = "the layer's input is empty, or was overwritten in place"
        return values, {key: reason for key, value in values.items() if math.isnan(value)}
