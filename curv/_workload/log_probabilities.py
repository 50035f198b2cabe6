"""The curvature that a loss lacks when the model ends in `log_softmax`.

`nll_loss` and `kl_div` are flat in log-probabilities. The log-sum-exp of those is zero for all parameters, and has the
softmax's curvature, so adding it gives the Gauss-Newton Hessian of the logits.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from curv._workload import graph
from curv._workload.loss_watcher import is_normalised

if TYPE_CHECKING:
    from curv._workload.objective import Objective

_NORMALISING = graph.kinds("LogSoftmax", "Logsumexp", "Softmax")


def log_sum_exps(objective: "Objective") -> Iterator[Tensor]:
    """The terms to add to its `total`."""
    for term in objective.softmax_terms:
        if not term.applies_softmax and _class_axis(objective, term.logits, (1,)):
            (slopes,) = torch.autograd.grad(objective.total, term.losses, retain_graph=True, allow_unused=True)
            if slopes is not None:
                yield (slopes * term.target_mass() * term.logits.to(slopes.dtype).logsumexp(1)).sum()
    for student in objective.students:
        if axis := _class_axis(objective, student, (-1, 1)):
            (slopes,) = torch.autograd.grad(objective.total, student, retain_graph=True, allow_unused=True)
            if slopes is not None:
                yield -(slopes.sum(axis) * student.logsumexp(axis)).sum()


def _class_axis(objective: "Objective", values: Tensor, axes: tuple[int, ...]) -> int | None:
    """The first of `axes` along which the model, and not the loss, has normalised them."""
    if values.ndim < 2 or not values.numel() or objective.steps_to(values) & _NORMALISING:
        return None
    return next((axis for axis in axes if is_normalised(values, axis, objective.outputs[0].dtype)), None)
