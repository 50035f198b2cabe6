"""The plain gradient of a batch that is run in pieces."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from curv._workload.objective import Objective


class StepGradient:
    """Adds up the gradient that an optimizer would be given for all `objectives` as one batch.

    Attributes:
        sums: For each parameter, the pieces' mean gradients times their weights.
        weight: The pieces' total weight, which the mean divides by.
    """

    def __init__(self, objectives: Iterable[Objective], parameters: Mapping[str, Tensor]) -> None:
        self.sums = {
            name: torch.zeros_like(value, dtype=torch.promote_types(value.dtype, torch.float32))
            for name, value in parameters.items()
        }
        self.weight, self._summed = 0.0, False
        for objective in objectives:
            if weight := objective.weight:
                parts = torch.autograd.grad(objective.total, list(parameters.values()), allow_unused=True)
                for total, part in zip(self.sums.values(), parts, strict=True):
                    if part is not None:
                        total.add_(part, alpha=weight / objective.size)
                self.weight, self._summed = self.weight + weight, objective.reduction == "sum"
            del objective  # before the next piece's graph is built

    def by_name(self) -> dict[str, Tensor]:
        if self._summed or not self.weight:
            return self.sums
        return {name: total / self.weight for name, total in self.sums.items()}
