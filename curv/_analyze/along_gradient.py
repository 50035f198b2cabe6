"""The total's `grad_curv` from one exact product, for when the root is sampled."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce

import numpy as np
import torch
from torch import Tensor

from curv._analyze.collect import CollectedRows
from curv._analyze.forward_mode import pushed_forward
from curv._capture.roots.cross_entropy import softmax_root
from curv._curvature.products import GaussNewtonProduct, OutputProduct
from curv._distributed import Ranks
from curv._errors import attempt
from curv._linalg.matrix import norm
from curv._rows import Rows, is_half, tolerance
from curv._state.random_state import RandomState
from curv._torch import plain_forms
from curv._workload import Batch, Objective, Workload


class AlongGradient:
    """Takes the gradient's direction while the `collection` has its rows.

    `pieces` are this rank's, each with the random state that gave its rows."""

    def __init__(
        self, workload: Workload, collection: CollectedRows, pieces: Sequence[tuple[Batch, RandomState]], ranks: Ranks
    ) -> None:
        self._workload, self._pieces, self._ranks = workload, pieces, ranks
        self._weight, self._precision = collection.weight, collection.precision
        gradient = [_summed(collection.rows[name]).view(p.shape) for name, p in workload.parameters.items()]
        length = sum(norm(part.flatten()) ** 2 for part in gradient) ** 0.5
        self._direction = [part.div_(length or 1) for part in gradient]
        self._slope = length / self._weight  # of the loss along it

    def curvature(self) -> float | None:
        """gᵀHg / ‖g‖², or None if the model cannot be differentiated twice."""
        if not is_half(self._precision):  # whose rounding would hide a wrong slope
            form, slope, size = self._averaged(self._by_forward_mode, 3)
            if math.isfinite(form) and abs(slope - self._slope) <= tolerance(self._precision) * size:
                return max(form, 0)
        (form,) = self._averaged(self._by_double_backward, 1)
        return max(form, 0) if math.isfinite(form) else None

    def _averaged(self, measure: Callable[[Batch, RandomState], list[float]], count: int) -> list[float]:
        """Over all ranks' examples, from `count` weighted sums for each piece. NaN if one fails."""
        local = np.full(count, math.nan)
        with self._ranks.together(), plain_forms, attempt():
            local = sum((np.array(measure(*piece)) for piece in self._pieces), np.zeros(count))
        return (np.sum(self._ranks.gather(local), 0) / self._weight).tolist()

    def _evaluate(self, piece: Batch, random_state: RandomState) -> Objective:
        with random_state.replayed():
            return self._workload.evaluate(piece).objective

    def _by_forward_mode(self, piece: Batch, random_state: RandomState) -> list[float]:
        """The form at half the cost, the loss's slope by the same Jv, and the size of that one's terms."""
        evaluate = partial(self._evaluate, piece, random_state)
        objective, outputs, logits = pushed_forward(evaluate, self._workload.parameters, self._direction)
        if not objective.weight:
            return [0, 0, 0]
        if root := softmax_root(objective):
            form = 0 if logits[0] is None else root.along(logits[0])
        else:
            form = OutputProduct(objective, self._workload.parameters).along(outputs)
        terms = [a * b for a, b in zip(objective.gradient(), outputs, strict=True) if b is not None]
        slope = sum(float(term.sum()) for term in terms)
        size = sum(float(term.abs_().sum()) for term in terms)
        return [value * objective.weight / piece.size for value in (form, slope, size)]

    def _by_double_backward(self, piece: Batch, random_state: RandomState) -> list[float]:
        objective = self._evaluate(piece, random_state)
        if not objective.weight:
            return [0]
        product = GaussNewtonProduct(objective, self._workload.parameters)
        product.require_twice_differentiable(self._direction[0].dtype)
        return [product.along(self._direction) * objective.weight / piece.size]


def _summed(parts: Sequence[Rows]) -> Tensor:
    """Of the gradients, which are the first stack of each part."""
    gradients = (rows.take(slice(1)) for rows in parts)
    return reduce(Tensor.add_, (rows.rmatvec(torch.ones(len(rows), device=rows.device)) for rows in gradients))
