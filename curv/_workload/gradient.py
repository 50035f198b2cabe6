"""The plain gradient of a batch that is run in pieces."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from curv._distributed import Ranks
from curv._rows import working_dtype
from curv._workload.objective import Objective


def step_gradient(objectives: Iterable[Objective], parameters: Mapping[str, Tensor], ranks: Ranks) -> dict[str, Tensor]:
    """Returns the gradient, by name, of one optimizer step over the `objectives` of all ranks."""
    sums = {name: torch.zeros_like(value, dtype=working_dtype(value.dtype)) for name, value in parameters.items()}
    weight, summed = 0.0, False
    with ranks.together():
        for objective in objectives:
            if objective.weight:
                weight, summed = weight + objective.weight, objective.reduction == "sum"
                parts = torch.autograd.grad(objective.total, list(parameters.values()), allow_unused=True)
                for total, part in zip(sums.values(), parts, strict=True):
                    if part is not None:
                        total.add_(part, alpha=objective.weight / objective.size)
                del parts
            del objective  # before the next piece's graph is built
    weights, are_summed = zip(*ranks.gather((weight, summed)), strict=True)
    divisor = ranks.count if any(are_summed) else sum(weights) or 1
    return {name: ranks.sum(total).div_(divisor) for name, total in sums.items()}
