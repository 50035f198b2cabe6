"""Computes the total's `grad_curv` = gᵀHg / ‖g‖² exactly, in one extra pass, when H's rows use sampled labels."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from curv._analyze.collect import CollectedRows
from curv._analyze.forward_mode import forward_tangents
from curv._capture.roots.cross_entropy import softmax_root
from curv._curvature.products import GaussNewtonProduct, OutputProduct
from curv._distributed import Ranks
from curv._errors import attempt
from curv._linalg.matrix import norm
from curv._rows import is_half, tolerance
from curv._state.random_state import RandomState
from curv._torch import plain_forms
from curv._workload import Batch, Objective, Workload


class GradientCurvature:
    """The curvature along the mean gradient. Create it before the rows are popped from `collection`.

    `pieces` holds the batch of each of this rank's passes, with the random state that reproduces its dropout.
    """

    def __init__(
        self, workload: Workload, collection: CollectedRows, pieces: Sequence[tuple[Batch, RandomState]], ranks: Ranks
    ) -> None:
        self._workload, self._pieces, self._ranks = workload, pieces, ranks
        self._weight, self._precision = collection.weight, collection.precision
        scales = collection.scales
        gradient = {name: collection.gradient_sum(name).mul_(scales.get(name, 1)) for name in workload.parameters}
        length = sum(norm(part) ** 2 for part in gradient.values()) ** 0.5
        self._direction = [  # a unit vector in the optimizer's coordinates, mapped to the weights'
            part.div_(length or 1).mul_(scales.get(name, 1)).view(workload.parameters[name].shape)
            for name, part in gradient.items()
        ]
        self._slope = length / self._weight  # of the loss along that direction

    def compute(self) -> float | None:
        """gᵀHg / ‖g‖², or None if the model cannot be differentiated twice.

        Forward mode is tried first. It is trusted only if its Jv gives the loss's known slope along g, which is ‖g‖.
        """
        if not is_half(self._precision):  # half precision is too coarse to verify the slope
            curvature, slope, size = self._averaged(self._by_forward_mode, 3)
            if math.isfinite(curvature) and abs(slope - self._slope) <= tolerance(self._precision) * size:
                return max(curvature, 0)
        (curvature,) = self._averaged(self._by_double_backward, 1)
        return max(curvature, 0) if math.isfinite(curvature) else None

    def _averaged(self, measure: Callable[[Batch, RandomState], list[float]], count: int) -> list[float]:
        """Sums `measure`'s `count` values over all ranks' pieces, divided by the loss's weight. NaN on error."""
        local = np.full(count, math.nan)
        with self._ranks.together(), plain_forms, attempt():
            local = sum((np.array(measure(*piece)) for piece in self._pieces), np.zeros(count))
        return (np.sum(self._ranks.gather(local), 0) / self._weight).tolist()

    def _evaluate(self, piece: Batch, random_state: RandomState) -> Objective:
        with random_state.replayed():
            return self._workload.evaluate(piece).objective

    def _by_forward_mode(self, piece: Batch, random_state: RandomState) -> list[float]:
        """For the direction v: vᵀHv, the loss's slope along v, and the sum of that slope's absolute terms."""
        evaluate = partial(self._evaluate, piece, random_state)
        objective, outputs, logits = forward_tangents(evaluate, self._workload.parameters, self._direction)
        if not objective.weight:
            return [0, 0, 0]
        if root := softmax_root(objective):
            curvature = 0 if logits[0] is None else root.along(logits[0])
        else:
            curvature = OutputProduct(objective, self._workload.parameters).along(outputs)
        terms = [a * b for a, b in zip(objective.gradient(), outputs, strict=True) if b is not None]
        slope = sum(float(term.sum()) for term in terms)
        size = sum(float(term.abs_().sum()) for term in terms)
        return [value * objective.weight / piece.size for value in (curvature, slope, size)]

    def _by_double_backward(self, piece: Batch, random_state: RandomState) -> list[float]:
        objective = self._evaluate(piece, random_state)
        if not objective.weight:
            return [0]
        product = GaussNewtonProduct(objective, self._workload.parameters)
        product.require_twice_differentiable(self._direction[0].dtype)
        return [product.along(self._direction) * objective.weight / piece.size]
