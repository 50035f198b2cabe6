"""The base class of the matrices behind an `Operator`. Each is a mean over the batches of all ranks."""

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


class Backend(ABC):
    """A symmetric P × P matrix A.

    Given `scale`, a preconditioner's D^-½ as (P,), a method describes D^-½ A D^-½. It returns None if the result is not
    known exactly, and the `Operator` then estimates it."""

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
        """Multiplies each row of `vectors`, (k, P), by the matrix."""

    @abstractmethod
    def diagonal(self, scale: Tensor | None) -> Tensor | None: ...

    @abstractmethod
    def trace(self, scale: Tensor | None) -> float | None: ...

    @abstractmethod
    def sq_norm(self, scale: Tensor | None) -> float | None: ...

    def spectrum(self, scale: Tensor | None) -> BlockDiagonalMatrix | None:
        return None

    @property
    def is_summed(self) -> bool:
        """Whether the training loss is a sum over the examples."""
        return bool(self._summed_examples)

    def loss_scale(self, batch_size: int | None = None) -> float:
        """Returns the ratio of the training loss to the mean loss: the batch size for a summed loss, and else 1."""
        if not self.is_summed:
            return 1
        return batch_size / self.ranks.count if batch_size else self._summed_examples

    @cached_property
    def terms_per_example(self) -> float:
        """The mean of `independent_terms` for one example."""
        with self.ranks.together(), self.passes.pinned():
            terms = sum(map(independent_terms, map(self.passes.evaluate, self.passes)))
        return sum(self.ranks.gather(terms)) / self.examples

    @cached_property
    def capacity(self) -> int:
        """The number of (P,) vectors that fit in memory beside a pass, on every rank."""
        free = min(self.budget.limit, 2.0**62) - self.held_bytes
        return min(self.ranks.gather(max(0, int(free / (self.size * self.dtype.itemsize)))))

    def agree(self, flag: bool) -> bool:
        """Whether `flag` is true on all ranks."""
        return all(self.ranks.gather(flag))

    def require_common(self, *tensors: Tensor) -> None:
        """Raises unless all ranks hold the same tensors, judging by checksums."""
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
        """Returns a weighted mean over the batches of all ranks.

        `add(total)` must add each of this rank's batches to `total`, times its `share`, and return their total
        weight."""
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
        """Returns a batch's factor in the sum over batches. It is squared for the Fisher, which is quadratic in gᵢ."""
        return (objective.weight / objective.size) ** (2 if self.kind == "fisher" else 1)

    def divisor(self, weight: float) -> float:
        """Returns the divisor of the sum over all ranks' batches, given the total `weight` of this rank's."""
        total = sum(self.ranks.gather(weight))
        require_targets(total)
        return total**2 / self.examples if self.kind == "fisher" else total
