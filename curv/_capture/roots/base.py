"""What all roots share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from curv._errors import CurvError
from curv._graph.cut import Cotangent
from curv._torch import widest_float
from curv._workload.objective import USE_HESSIAN, Objective


class Root(ABC):
    count: int  # exact rows for each example, judging by shapes
    per_position: bool  # whether the loss has a term for each position of a sequence or image

    def __init__(self, objective: Objective) -> None:
        self._objective = objective

    @abstractmethod
    def exact(self) -> Iterator[Cotangent]:
        """Every row of the root."""

    @abstractmethod
    def _draw(self, uniforms: Tensor, share: float) -> Cotangent:
        """One random row, from (n, `_draws`) uniform numbers. Its expected outer product is `share` of the Hessian."""

    @property
    def _draws(self) -> int:
        return self.count

    def sampled(self, samples: int, seed: int, first_example: int = 0, scale: float = 1) -> Iterator[Cotangent]:
        """Random rows for `scale` times the Hessian. Each example has its own stream, so batch cuts change none."""
        indices = range(first_example, first_example + self._objective.size)
        device = self._objective.value.device
        for sample in range(samples):
            streams = (np.random.default_rng([seed % 2**64, index, sample]) for index in indices)
            uniforms = torch.from_numpy(np.stack([stream.random(self._draws) for stream in streams]))
            yield self._draw(uniforms.to(widest_float(device)).to(device), scale / samples)


def not_convex() -> CurvError:
    return CurvError(
        "The loss is not convex in the model's output, so it has no Gauss-Newton root (focal loss is one such). "
        + USE_HESSIAN
    )


def pull_back(
    objective: Objective, inner: Tensor | GradientEdge, seed: Tensor, create_graph: bool = False
) -> list[Tensor]:
    """From a tensor inside the loss to the outputs."""
    with objective.outputs_apart():
        found = torch.autograd.grad(inner, objective.points, seed, True, create_graph, allow_unused=True)
    pairs = zip(found, objective.outputs, strict=True)
    return [torch.zeros_like(output, dtype=seed.dtype) if part is None else part for part, output in pairs]
