"""What stands behind an operator: a matrix that is the mean over the batches of all ranks."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property, reduce

import torch
from torch import Tensor

from curv._curvature.independent_terms import independent_terms
from curv._curvature.passes import Passes
from curv._distributed import Ranks
from curv._errors import CurvError, InputError
from curv._linalg.blocks import BlockDiagonalMatrix
from curv._rows import coarsest
from curv._torch import in_float64
from curv._workload.objective import Objective, require_targets


class Source(ABC):
    """Below, `scale` is a preconditioner's D^-½, and a result of None means that it is not known exactly."""

    def __init__(self, kind: str, passes: Passes, ranks: Ranks, samples: int | None, seed: int) -> None:
        self.kind, self.passes, self.ranks, self.samples, self.seed = kind, passes, ranks, samples, seed
        parameters = passes.capture.parameters
        self.shapes = {name: parameter.shape for name, parameter in parameters.items()}
        self.sizes = [parameter.numel() for parameter in parameters.values()]
        self.size, self.device = sum(self.sizes), passes.capture.device
        self.dtype = reduce(torch.promote_types, (p.dtype for p in parameters.values()), torch.float32)
        self.budget, self.held_bytes = passes.budget, passes.nbytes

        summed = passes.data.largest_batch if passes.summed else 0
        shards = ranks.gather((passes.data.examples, summed, passes.precision))
        examples, summed_sizes, precisions = zip(*shards, strict=True)
        self.examples, self.first_example = sum(examples), sum(examples[: ranks.index])
        self._summed_examples = max(summed_sizes)
        self.precision = coarsest(dtype for found in precisions for dtype in found)
        if not self.examples:
            raise InputError("`data` holds no batches. An iterator that was already used up is one cause.")
        ranks.require_same((kind, self.sizes, samples, seed), "`kind`, `params`, `samples` and `seed`")
        self.require_common(*parameters.values())

    @abstractmethod
    def multiply(self, vectors: Tensor) -> Tensor:
        """(k, P) to (k, P)."""

    @abstractmethod
    def diagonal(self, scale: Tensor | None) -> Tensor | None: ...

    @abstractmethod
    def trace(self, scale: Tensor | None) -> float | None: ...

    @abstractmethod
    def sq_norm(self, scale: Tensor | None) -> float | None: ...

    def spectrum(self, scale: Tensor | None) -> BlockDiagonalMatrix | None:
        return None

    def loss_scale(self, batch_size: int | None = None) -> float:
        """The loss that the optimizer descends, over the mean that the matrix describes. A sum grows with the batch."""
        if not self._summed_examples:
            return 1
        return batch_size / self.ranks.count if batch_size else self._summed_examples

    @cached_property
    def terms_per_example(self) -> float:
        """The loss's independent terms, such as the tokens that count."""
        with self.ranks.together(), self.passes.pinned():
            terms = sum(map(independent_terms, map(self.passes.evaluate, self.passes)))
        return sum(self.ranks.gather(terms)) / self.examples

    @cached_property
    def capacity(self) -> int:
        """How many flat vectors fit beside the passes, on every rank."""
        free = min(self.budget.limit, 2.0**62) - self.held_bytes
        return min(self.ranks.gather(max(0, int(free / (self.size * self.dtype.itemsize)))))

    def agree(self, flag: bool) -> bool:
        return all(self.ranks.gather(flag))

    def require_common(self, *tensors: Tensor) -> None:
        if self.ranks.count == 1:
            return
        marks = [
            float(in_float64(part).abs().sum()) for tensor in tensors for part in tensor.detach().flatten().chunk(3)
        ]
        first, *others = self.ranks.gather(marks)
        for other in others:
            if len(other) != len(first) or not all(map(math.isclose, first, other)):
                raise InputError(
                    "The ranks hold different parameters or vectors, so they share no matrix or product. "
                    "Pass `distributed=False` for a separate operator on each rank."
                )

    def mean(self, add: Callable[[Tensor], float], *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """`add` adds this rank's batches, each times its `share`, into zeros, and returns their weight."""
        with self.ranks.together(), self.passes.pinned():
            total = torch.zeros(shape, dtype=dtype or self.dtype, device=self.device)
            weight = add(total)
        self.ranks.sum(total).div_(self.divisor(weight))
        if not total.sum().isfinite():
            raise CurvError(
                f"The curvature is NaN or infinite in {self.precision}, although the loss is finite. Look for a "
                "square root, norm or power at zero, or use a wider floating-point type."
            )
        return total

    def share(self, objective: Objective) -> float:
        """What scales a batch's ℓᵢ to those of all batches joined, up to `divisor`. Gradients enter F twice."""
        return (objective.weight / objective.size) ** (2 if self.kind == "fisher" else 1)

    def divisor(self, weight: float) -> float:
        """Given the weight of this rank's batches."""
        total = sum(self.ranks.gather(weight))
        require_targets(total)
        return total**2 / self.examples if self.kind == "fisher" else total
