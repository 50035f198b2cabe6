"""Restores the curvature that the Gauss-Newton matrix would miss when a model ends in `log_softmax`.

A negative log-likelihood is linear in the log-probabilities, so its second derivative in them is zero. Their
log-sum-exp is zero for all parameters, but has the second derivative of cross-entropy. Adding it to the loss, weighted
by minus the sum of the loss's gradient over the classes, gives the Gauss-Newton matrix of the logits."""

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

# If the loss makes its log-probabilities with one of these, autograd sees their curvature already.
CURVED_IN_LOSS = graph.kinds("LogSoftmax", "Logsumexp", "Softmax", "Log")
_DISTANCES = graph.kinds("MseLoss", "Pow", "Abs", "HuberLoss", "SmoothL1Loss")


class LogProbabilities(NamedTuple):
    """A normalised tensor that the loss uses, with the weight of its log-sum-exp at each position."""

    values: Tensor  # a tensor inside the loss
    axis: int  # of the classes
    weights: Tensor  # of each position's log-sum-exp

    @property
    def curvature_term(self) -> Tensor:
        """A scalar that is zero, and whose second derivative is the missing curvature."""
        return (self.weights * self.values.to(self.weights.dtype).logsumexp(self.axis)).sum()


def log_probabilities_in(
    total: Tensor, outputs: Sequence[graph.Edge], candidates: Sequence[Tensor], precision: torch.dtype
) -> Iterator[LogProbabilities]:
    """Yields the `candidates` that are normalised. They are tensors between `outputs` and the loss `total`."""
    for values in {graph.edge_of(each): each for each in candidates if each.ndim > 1 and each.numel()}.values():
        axes = (axis for axis in dict.fromkeys((values.ndim - 1, 1)) if values.shape[axis] > 1)
        axis = next((axis for axis in axes if is_normalised(values, axis, precision)), None)
        if axis and (slopes := _likelihood_slopes(total, outputs, values, axis)) is not None:
            wide = widest_float(slopes.device)
            weights = -slopes.sum(axis, dtype=wide)
            is_rounding = weights.abs() <= tolerance(slopes.dtype) * slopes.abs().sum(axis, dtype=wide)
            yield LogProbabilities(values, axis, weights.masked_fill(is_rounding, 0))


def _likelihood_slopes(total: Tensor, outputs: Sequence[graph.Edge], values: Tensor, axis: int) -> Tensor | None:
    """Returns the gradient of `total` in `values`, without terms such as `mse_loss` between whole vectors.

    Those terms treat log-probabilities as plain outputs, and have their own curvature."""
    positions = values.numel() // values.shape[axis]
    with ExitStack() as hooks:
        for node in graph.walk([graph.edge_of(total)], stop=outputs):
            source = node.next_functions[0] if graph.kind_of(node) in _DISTANCES else (None, 0)
            if source[0] and prod(shape_of(*source)) > positions:
                hooks.enter_context(node.register_prehook(_zeroed))
        return torch.autograd.grad(total, values, retain_graph=True, allow_unused=True)[0]


def _zeroed(gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    return tuple(None if gradient is None else torch.zeros_like(gradient) for gradient in gradients)
