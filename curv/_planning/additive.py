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
from curv._state.random_state import RandomState
from curv._tree import tensors_in
from curv._workload import Batch, Objective, Workload

_MOST_FIELDS = 6
_FINEST = torch.float16  # batches of different sizes take different kernels, which may round as coarsely (TF32)


def is_additive(workload: Workload, budget: Budget, batch: Batch) -> bool:
    """Tried on a few sets of four examples. A batch on which anything but memory fails is not."""
    if batch.is_packed:
        return False
    with attempt():
        return _is_additive_on(workload, budget, batch.select(slice(4)), False) and all(
            _is_additive_on(workload, budget, batch.select(index), True) for index in _extremes(batch)
        )
    return False


def _extremes(batch: Batch) -> list[torch.Tensor]:
    """For each field, the three examples with the least sum and the one with the greatest.

    The first four may be alike, as where rewards are rare, and then hide what the loss takes from the whole batch."""
    found: dict[tuple[int, ...], None] = {}
    for field in tensors_in((batch.targets, batch.inputs))[:_MOST_FIELDS]:
        if field.shape[:1] == (batch.size,) and field.layout == torch.strided and not field.is_complex():
            order = field.detach().reshape(batch.size, -1).sum(1).argsort(stable=True).tolist()
            found[tuple(sorted({*order[:3], order[-1]}))] = None
    return [torch.tensor(index, device="cpu") for index in found if index[-1] > 3]


def _is_additive_on(workload: Workload, budget: Budget, few: Batch, may_be_empty: bool) -> bool:
    """With `may_be_empty`, a mean over nothing in a piece says nothing against it."""
    verdict = _pieces_add_up(workload, few, may_be_empty)
    if verdict is not None:
        return verdict
    if not may_be_empty:  # pieces draw other random numbers, and the self-check repeats the draws
        with Capture(workload.fresh(), budget) as checked:
            checked.run(few)
    with ExitStack() as undo:
        for module in workload.modules:  # without dropout
            undo.callback(setattr, module, "training", module.training)
            module.training = False
        return _pieces_add_up(workload, few, may_be_empty) is not False


def may_add_up(objective: Objective, workload: Workload) -> bool:
    repeats_penalty = objective.reduction == "sum" and objective.reached_directly(workload.parameters)
    return objective.splittable and not repeats_penalty


def _pieces_add_up(workload: Workload, few: Batch, may_be_empty: bool) -> bool | None:
    """None if the weights add up, but the losses cannot be compared because random numbers are drawn."""
    parameters, random = list(workload.parameters.values()), RandomState(workload.device)
    whole_weight, shares, losses, gradient_norms = 0.0, [], [], []
    excess = [torch.zeros_like(parameter) for parameter in parameters]  # of the pieces' gradients over the whole's
    with workload.fresh() as spare:
        for sign, batch in ((-1, few), (1, few.select(slice(2))), (1, few.select(slice(2, None)))):
            with saved_tensors(workload.model) as saved:
                objective = spare.evaluate(batch).objective
            if may_be_empty and objective.value.isnan().any():
                return True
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
