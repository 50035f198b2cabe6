"""The total's `grad_curv` from one exact product, for when the root is sampled."""

import math
from collections.abc import Sequence
from functools import reduce

from torch import Tensor

from curv._analyze.collect import Collection
from curv._curvature.products import GaussNewtonProduct
from curv._distributed import Ranks
from curv._errors import attempt
from curv._linalg.matrix import norm
from curv._rows import Rows
from curv._torch import plain_forms
from curv._workload import Batch, Workload
from curv._workload.rollback import RandomState


def exact_grad_curv(
    workload: Workload, collection: Collection, pieces: Sequence[tuple[Batch, RandomState]], ranks: Ranks
) -> float | None:
    """gᵀHg / ‖g‖², or None if the model cannot be differentiated twice.

    `pieces` are this rank's, each with the random state that gave its rows."""
    gradient = [_summed(collection.rows[name]).view(p.shape) for name, p in workload.parameters.items()]
    length = sum(norm(part.flatten()) ** 2 for part in gradient) ** 0.5
    direction = [part.div_(length or 1) for part in gradient]
    local = math.nan
    with ranks.together(), plain_forms, attempt():
        local = sum(_weighted_form(workload, *piece, direction) for piece in pieces)
    total = sum(ranks.gather(local)) / collection.weight
    return max(total, 0) if math.isfinite(total) else None


def _summed(parts: list[Rows]) -> Tensor:
    gradients = (rows.take(slice(1)) for rows in parts)
    return reduce(Tensor.add_, (rows.mean().mul_(rows.examples) for rows in gradients))


def _weighted_form(workload: Workload, piece: Batch, random_state: RandomState, direction: list[Tensor]) -> float:
    with random_state.replayed():
        objective = workload.evaluate(piece).objective
    if not objective.weight:
        return 0
    product = GaussNewtonProduct(objective, workload.parameters)
    product.require_twice_differentiable(direction[0].dtype)
    return product.along(direction) * objective.weight / piece.size
