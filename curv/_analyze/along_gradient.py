"""The total's `grad_curv` from one exact product, for when the root is sampled."""

import math
from collections.abc import Mapping, Sequence

from torch import Tensor

from curv._analyze.collect import Collection
from curv._analyze.forward_mode import pushed_forward
from curv._capture.roots.softmax import softmax_root
from curv._curvature.products import GaussNewtonProduct, OutputProduct
from curv._distributed import Ranks
from curv._errors import attempt
from curv._linalg.matrix import norm
from curv._torch import plain_forms
from curv._workload import Batch, Objective, Workload
from curv._workload.rollback import RandomState


def gradient_direction(collection: Collection, parameters: Mapping[str, Tensor]) -> list[Tensor]:
    """g / ‖g‖, or zeros, for each parameter."""
    gradient = [collection.rows_of(name).take(slice(1)).mean().view(p.shape) for name, p in parameters.items()]
    length = sum(norm(part.flatten()) ** 2 for part in gradient) ** 0.5
    return [part.div_(length or 1) for part in gradient]


def exact_curvature(
    workload: Workload,
    direction: list[Tensor],
    pieces: Sequence[tuple[Batch, RandomState]],
    weight: float,
    ranks: Ranks,
) -> float | None:
    """vᵀHv, or None if the model cannot be differentiated twice.

    `pieces` are this rank's, each with the random state that gave its rows. `weight` is that of all ranks' pieces."""
    local = math.nan
    with ranks.together(), plain_forms, attempt():
        local = sum(_weighted_form(workload, *piece, direction) for piece in pieces)
    total = sum(ranks.gather(local)) / weight
    return max(total, 0) if math.isfinite(total) else None


def _weighted_form(workload: Workload, piece: Batch, random_state: RandomState, direction: list[Tensor]) -> float:
    def evaluate() -> Objective:
        with random_state.replayed():
            return workload.evaluate(piece).objective

    pushed = None
    with attempt():  # at half the cost of differentiating a backward pass
        pushed = pushed_forward(evaluate, workload.parameters, direction)
    objective = pushed.objective if pushed else evaluate()
    if not objective.weight:
        return 0
    if pushed is None:
        product = GaussNewtonProduct(objective, workload.parameters)
        product.require_twice_differentiable(direction[0].dtype)
        form = product.along(direction)
    elif root := softmax_root(objective):
        form = 0 if pushed.logits[0] is None else root.along(pushed.logits[0])
    else:
        form = OutputProduct(objective, workload.parameters).along(pushed.outputs)
    return form * objective.weight / piece.size
