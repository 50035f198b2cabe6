"""The curvature that a loss lacks when the model ends in `log_softmax`.

`nll_loss`, `kl_div` and their forms by hand are flat in log-probabilities. The log-sum-exp of those is zero for all
parameters, and has the softmax's curvature, so adding it gives the Gauss-Newton Hessian of the logits.
"""

from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from curv._errors import attempt
from curv._rows import tolerance
from curv._workload import graph
from curv._workload.loss_watcher import is_normalised

if TYPE_CHECKING:
    from curv._workload.objective import Objective

_NORMALISING = graph.kinds("LogSoftmax", "Logsumexp", "Softmax")


def with_softmax_curvature(objective: "Objective") -> Tensor:
    """Its `total`, with those log-sum-exps."""
    total = _with_that_of_nll_losses(objective)
    for output, entered, point in zip(objective.outputs, objective.entered, objective.points, strict=True):
        axis = _class_axis(output) if graph.edge_of(entered) == point[:2] else None
        if axis is not None and _is_flat(objective, point):
            with objective.outputs_apart():
                (slopes,) = torch.autograd.grad(total, point, retain_graph=True)
            weights = -slopes.sum(axis)
            if weights.abs().max() > tolerance(output.dtype) * slopes.abs().max():
                total = total + (weights * entered.logsumexp(axis)).sum()
    return total


def _with_that_of_nll_losses(objective: "Objective") -> Tensor:
    """They name their log-probabilities, which may be a part of an output, or feed curved terms too."""
    total = objective.total
    for term in objective.softmax_terms:
        if term.applies_softmax or term.logits.ndim < 2 or objective.steps_to(term) & _NORMALISING:
            continue
        (slopes,) = torch.autograd.grad(objective.total, term.losses, retain_graph=True, allow_unused=True)
        if slopes is not None and is_normalised(term.logits, 1, objective.outputs[0].dtype):
            total = total + (slopes * term.target_mass() * term.logits.to(slopes.dtype).logsumexp(1)).sum()
    return total


def _class_axis(output: Tensor) -> int | None:
    if output.ndim < 2 or not output.numel() or output.max() > 0:
        return None
    return next((axis for axis in (-1, 1) if is_normalised(output, axis, output.dtype)), None)


def _is_flat(objective: "Objective", point: GradientEdge) -> bool:
    with objective.outputs_apart(), attempt():  # the loss may have no second derivative
        (slopes,) = torch.autograd.grad(objective.total, point, create_graph=True)
        if not slopes.requires_grad:
            return True
        direction = torch.rand(slopes.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(slopes)
        products = torch.autograd.grad(slopes, objective.points, direction, retain_graph=True, allow_unused=True)
        return not any(part is not None and part.any() for part in products)
    return False
