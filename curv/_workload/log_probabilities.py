"""The curvature that a loss lacks when the model ends in `log_softmax`.

A negative log-likelihood is linear in log-probabilities, however it is written. Their log-sum-exp is zero for all
parameters and has the softmax's curvature. So adding it, times minus the sum of the loss's slopes over the classes,
gives the Gauss-Newton matrix of the logits.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from curv._graph import graph
from curv._rows import tolerance
from curv._torch import shape_of, widest_float
from curv._workload.loss_watcher import is_normalised

NORMALISING = graph.kinds("LogSoftmax", "Logsumexp", "Softmax")
_DISTANCES = graph.kinds("MseLoss", "Pow", "Abs", "HuberLoss", "SmoothL1Loss")


class LogProbabilities(NamedTuple):
    values: Tensor  # a tensor inside the loss
    axis: int  # of the classes
    weights: Tensor  # of each position's log-sum-exp

    @property
    def curvature_term(self) -> Tensor:
        return (self.weights * self.values.to(self.weights.dtype).logsumexp(self.axis)).sum()


def log_probabilities_in(
    total: Tensor, outputs: Sequence[graph.Edge], candidates: Sequence[Tensor], precision: torch.dtype
) -> Iterator[LogProbabilities]:
    """Those `candidates` that are normalised. They lie in the loss `total`, which begins at `outputs`."""
    for values in {graph.edge_of(each): each for each in candidates if each.ndim > 1 and each.numel()}.values():
        axes = (axis for axis in dict.fromkeys((values.ndim - 1, 1)) if values.shape[axis] > 1)
        axis = next((axis for axis in axes if is_normalised(values, axis, precision)), None)
        if axis and (slopes := _likelihood_slopes(total, outputs, values, axis)) is not None:
            wide = widest_float(slopes.device)
            weights = -slopes.sum(axis, dtype=wide)
            is_rounding = weights.abs() <= tolerance(slopes.dtype) * slopes.abs().sum(axis, dtype=wide)
            yield LogProbabilities(values, axis, weights.masked_fill(is_rounding, 0))


def _likelihood_slopes(total: Tensor, outputs: Sequence[graph.Edge], values: Tensor, axis: int) -> Tensor | None:
    """Without the part from distances between whole vectors, which treat log-probabilities as any other numbers."""
    positions = values.numel() // values.shape[axis]
    with ExitStack() as hooks:
        for node in graph.walk([graph.edge_of(total)], stop=outputs):
            source = node.next_functions[0] if graph.kind_of(node) in _DISTANCES else (None, 0)
            if source[0] and prod(shape_of(*source)) > positions:
                hooks.enter_context(node.register_prehook(_zeroed))
        return torch.autograd.grad(total, values, retain_graph=True, allow_unused=True)[0]


def _zeroed(gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    return tuple(None if gradient is None else torch.zeros_like(gradient) for gradient in gradients)
