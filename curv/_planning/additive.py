"""Tests whether a batch may be split: whether the weighted losses and gradients of its pieces sum to the whole's."""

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

_MAX_FIELDS = 6
_FINEST_DTYPE = torch.float16  # the tightest tolerance: other batch sizes may use other kernels, such as TF32 ones


def is_additive(workload: Workload, budget: Budget, batch: Batch) -> bool:
    """Splits a few sets of four examples in half and compares. False if the model or the loss raises on them."""
    if batch.is_packed:
        return False
    with attempt():
        return _is_additive_on(workload, budget, batch.select(slice(4)), False) and all(
            _is_additive_on(workload, budget, batch.select(index), True) for index in _extremes(batch)
        )
    return False


def _extremes(batch: Batch) -> list[torch.Tensor]:
    """For each tensor in the batch, the indices of the three examples with the lowest sum and the one with the highest.

    The first four examples can be alike, as when rewards are rare, and then a loss that uses batch statistics would
    pass.
    """
    found: dict[tuple[int, ...], None] = {}
    for field in tensors_in((batch.targets, batch.inputs))[:_MAX_FIELDS]:
        if field.shape[:1] == (batch.size,) and field.layout == torch.strided and not field.is_complex():
            order = field.detach().reshape(batch.size, -1).sum(1).argsort(stable=True).tolist()
            found[tuple(sorted({*order[:3], order[-1]}))] = None
    return [torch.tensor(index, device="cpu") for index in found if index[-1] > 3]


def _is_additive_on(workload: Workload, budget: Budget, few: Batch, may_be_empty: bool) -> bool:
    """Tests one set of four examples. With `may_be_empty`, a piece with no targets, whose mean is NaN, passes."""
    verdict = _pieces_add_up(workload, few, may_be_empty)
    if verdict is not None:
        return verdict
    if not may_be_empty:  # the self-check detects interaction under dropout, since it replays the masks
        with Capture(workload.fresh(), budget) as checked:
            checked.run(few)
    with ExitStack() as undo:
        for module in workload.modules:  # compare again in eval mode, without dropout
            undo.callback(setattr, module, "training", module.training)
            module.training = False
        return _pieces_add_up(workload, few, may_be_empty) is not False


def may_add_up(objective: Objective, workload: Workload) -> bool:
    repeats_penalty = objective.reduction == "sum" and objective.reached_directly(workload.parameters)
    return objective.splittable and not repeats_penalty


def _pieces_add_up(workload: Workload, few: Batch, may_be_empty: bool) -> bool | None:
    """Compares `few` with its two halves. None if the weights add up but dropout makes the losses incomparable."""
    parameters, random = list(workload.parameters.values()), RandomState(workload.device)
    whole_weight, shares, losses, gradient_norms = 0.0, [], [], []
    excess = [torch.zeros_like(parameter) for parameter in parameters]  # the pieces' gradients minus the whole's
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
        is_random = not random.is_current()
    dtypes = [
        _FINEST_DTYPE,
        *(p.dtype for p in parameters),
        *(kind for _, kind in saved.values() if kind.is_floating_point),
    ]
    slack = tolerance(coarsest(dtypes))

    def sum_to_zero(terms: list[float]) -> bool:
        return abs(sum(terms)) <= slack * sum(map(abs, terms))

    if not sum_to_zero(shares):
        return False
    # Compare gradients too: a loss can be zero on every piece, as PPO's is before its first update.
    return None if is_random else sum_to_zero(losses) and _norm(excess) <= slack * sum(gradient_norms)


def _norm(tensors: Iterable[torch.Tensor]) -> float:
    return math.sqrt(sum(map(sq_norm, tensors)))
