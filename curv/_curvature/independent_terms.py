"""Estimates a batch's effective number of independent terms, for the limit that noise sets on the learning rate."""

import math

import torch
from torch import Tensor

from curv._errors import attempt
from curv._rows import working_dtype
from curv._rows.norms import sq_norm
from curv._workload import Objective


def independent_terms(objective: Objective) -> float:
    """The B for which noise doubles the loss L at the rate 2B / tr H of plain SGD.

    Noise with covariance Σ/n raises the loss by `lr · tr Σ / 4n`. Σ and H come from the slopes g and the curvature C
    at the model's outputs through the same Jacobian, so tr Σ / tr H is near ‖g‖² / tr C, and B = 2 Σℓᵢ · tr C / ‖g‖².
    For a squared error that is the number of squares. For a calibrated cross-entropy it is twice the sum of all
    positions' losses. Where it is undefined, as for a negative or piecewise linear loss, B is the number of examples.
    """
    if not objective.weight:
        return 0
    terms = 0.0
    if objective.points:
        with objective.outputs_apart():
            found = torch.autograd.grad(objective.curved_total, objective.points, create_graph=True)
        slopes = [slope.to(working_dtype(slope.dtype)) for slope in found]
        if squares := sum(float(sq_norm(slope.detach())) for slope in slopes):
            terms = 2 * float(objective.total.detach()) * _curvature_trace(objective, slopes) / squares
    return terms if 0 < terms < math.inf else objective.size


def _curvature_trace(objective: Objective, slopes: list[Tensor]) -> float:
    """Estimates tr C from one vector of random signs. It is exact for an elementwise loss."""
    generator = torch.Generator("cpu").manual_seed(0)
    signs = [_signs(slope, generator) for slope in slopes]
    along = torch.stack([(slope * sign).sum() for slope, sign in zip(slopes, signs, strict=True)]).sum()
    with attempt(), objective.outputs_apart():  # a loss that is linear, or has no second derivative, raises
        products = torch.autograd.grad(along, objective.points, allow_unused=True)
        pairs = [(part, sign) for part, sign in zip(products, signs, strict=True) if part is not None]
        return sum(float((part * sign).sum(dtype=along.dtype)) for part, sign in pairs)
    return 0.0


def _signs(like: Tensor, generator: torch.Generator) -> Tensor:
    """Returns random signs as int8, since a language model's outputs are large."""
    bits = torch.randint(2, like.shape, generator=generator, dtype=torch.int8, device="cpu")
    return bits.mul_(2).sub_(1).to(like.device)
