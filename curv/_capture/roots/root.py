"""The interface of a Hessian root, and helpers for its implementations."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from curv._graph.cut import Cotangent
from curv._torch import widest_float
from curv._workload.objective import USE_HESSIAN, NoGaussNewton, Objective


class Root(ABC):
    """Cotangents v with Σ vvᵀ = ∇²ℓᵢ. Each holds one row for every example, in the shape of the model's outputs."""

    count: int  # rows per example in the exact root, including those of ignored targets
    per_position: bool  # whether the loss has a term for each position of a sequence or image

    def __init__(self, objective: Objective) -> None:
        self._objective = objective

    @abstractmethod
    def exact(self) -> Iterator[Cotangent]:
        """Yields all rows of the root, one cotangent at a time."""

    @abstractmethod
    def _draw(self, uniforms: Tensor, share: float) -> Cotangent:
        """One random row v with E[vvᵀ] = `share` · ∇²ℓᵢ, from uniform numbers of shape (n, `_draws`)."""

    @property
    def _draws(self) -> int:
        """How many uniform numbers one example needs for one random row."""
        return self.count

    def sampled(self, samples: int, seed: int, first_example: int = 0, scale: float = 1) -> Iterator[Cotangent]:
        """Yields `samples` random rows whose outer products sum to `scale` times the Hessian, in expectation.

        Each example's generator is seeded by its index in the data, so the split into batches does not matter.
        """
        indices = range(first_example, first_example + self._objective.size)
        device, draws = self._objective.value.device, self._draws
        for sample in range(samples):
            streams = (np.random.default_rng([seed % 2**64, index, sample]) for index in indices)
            uniforms = torch.from_numpy(np.stack([stream.random(draws) for stream in streams]))
            yield self._draw(uniforms.to(widest_float(device)).to(device), scale / samples)


def not_convex() -> NoGaussNewton:
    return NoGaussNewton(
        "The loss is not convex in the model's output, so it has no Gauss-Newton root (focal loss is one such).",
        USE_HESSIAN,
    )


def pull_back(
    objective: Objective, inner: Tensor | GradientEdge, seed: Tensor, create_graph: bool = False
) -> list[Tensor]:
    """Backpropagates `seed` from `inner`, a tensor inside the loss, to the model's outputs."""
    with objective.outputs_apart():
        found = torch.autograd.grad(inner, objective.points, seed, True, create_graph, allow_unused=True)
    pairs = zip(found, objective.outputs, strict=True)
    return [torch.zeros_like(output, dtype=seed.dtype) if part is None else part for part, output in pairs]
