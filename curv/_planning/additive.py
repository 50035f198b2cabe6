"""Whether pieces of a batch, each times its weight, give the loss and the gradient of the whole."""

import math
from collections.abc import Iterable
from contextlib import ExitStack

import torch

from curv._budget import Budget
from curv._capture import Capture
from curv._errors import attempt
from curv._planning.footprint import saved_tensors
from curv._rows import coarsest, tolerance
from curv._rows.norms import sq_norm
from curv._workload import Batch, Objective, Workload
from curv._workload.randomness import RandomState

_FINEST = torch.float16  # batches of different sizes take different kernels, which may round as coarsely (TF32)


def is_additive(workload: Workload, budget: Budget, batch: Batch) -> bool:
    """Tried on the first four examples. A batch on which anything but memory fails is not."""
    if batch.is_packed:
        return False
    with attempt():
        few = batch.select(slice(4))
        verdict = _pieces_add_up(workload, few)
        if verdict is not None:
            return verdict
        # Pieces draw other random numbers. The self-check repeats the draws, and dropout can be switched off.
        with Capture(workload.fresh(), budget) as checked:
            checked.run(few)
        with ExitStack() as undo:
            for module in workload.modules:
                undo.callback(setattr, module, "training", module.training)
                module.training = False
            return _pieces_add_up(workload, few) is not False
    return False


def may_add_up(objective: Objective, workload: Workload) -> bool:
    repeats_penalty = objective.reduction == "sum" and objective.reached_directly(workload.parameters)
    return objective.splittable and not repeats_penalty


def _pieces_add_up(workload: Workload, few: Batch) -> bool | None:
    """None if the weights add up, but the losses cannot be compared because random numbers are drawn."""
    parameters, random = list(workload.parameters.values()), RandomState(workload.device)
    whole_weight, shares, losses, gradient_norms = 0.0, [], [], []
    excess = [torch.zeros_like(parameter) for parameter in parameters]  # of the pieces' gradients over the whole's
    with workload.fresh() as spare:
        for sign, batch in ((-1, few), (1, few.select(slice(2))), (1, few.select(slice(2, None)))):
            with saved_tensors(workload.model) as saved:
                objective = spare.evaluate(batch).objective
            if not may_add_up(objective, workload):
                return False
            whole_weight = whole_weight or objective.weight
            share = sign * objective.weight / (whole_weight or 1)
            shares.append(share)
            losses.append(share * float(objective.mean.detach()))
            gradients = torch.autograd.grad(objective.mean, parameters, materialize_grads=True)
            gradient_norms.append(abs(share) * _norm(gradients))
            for total, gradient in zip(excess, gradients, strict=True):
                total.add_(gradient, alpha=share)
            del objective, gradients
        drew = not random.is_current()
    dtypes = [_FINEST, *(p.dtype for p in parameters), *(kind for _, kind in saved.values() if kind.is_floating_point)]
    slack = tolerance(coarsest(dtypes))

    def cancel(terms: list[float]) -> bool:
        return abs(sum(terms)) <= slack * sum(map(abs, terms))

    if not cancel(shares):
        return False
    # The gradients too, since a loss can be zero on every piece, as PPO's is before its first step.
    return None if drew else cancel(losses) and _norm(excess) <= slack * sum(gradient_norms)


def _norm(tensors: Iterable[torch.Tensor]) -> float:
    return math.sqrt(sum(map(sq_norm, tensors)))
