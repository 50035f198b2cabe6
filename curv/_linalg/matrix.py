"""The matrix-free symmetric matrix that the solvers take, and the vector operations that they share."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

_CHUNK = 1 << 16


@dataclass(frozen=True)
class Matrix:
    """A symmetric matrix, given by `multiply`, which maps vectors (k, size) to a new tensor of their products."""

    multiply: Callable[[Tensor], Tensor]
    size: int
    dtype: torch.dtype
    device: torch.device
    capacity: int = 1 << 30
    """How many vectors a solver may hold at once."""
    agree: Callable[[bool], bool] = bool
    """Turns this rank's decision into one shared by all ranks, since their rounding may differ."""

    @property
    def eps(self) -> float:
        return torch.finfo(self.dtype).eps

    def empty(self, count: int) -> Tensor:
        return torch.empty(count, self.size, dtype=self.dtype, device=self.device)

    def uniform(self, count: int, generator: torch.Generator) -> Tensor:
        """Random vectors (count, size) in [-½, ½), drawn one by one on the CPU: the same for any device or count."""
        vectors = self.empty(count)
        for vector in vectors:
            vector.copy_(torch.rand(self.size, generator=generator, dtype=torch.float32, device="cpu"))
        return vectors.sub_(0.5)

    def signs(self, count: int, generator: torch.Generator) -> Tensor:
        """Random vectors (count, size) of ±1."""
        return self.uniform(count, generator).ge_(0).mul_(2).sub_(1)


def inner(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` for a vector `right`, in float64: one float32 sum of 1e8 terms loses digits."""
    pieces = zip(left.split(_CHUNK, -1), right.split(_CHUNK), strict=True)
    return torch.stack([a @ b for a, b in pieces]).cpu().double().sum(0)


def norm(vector: Tensor) -> float:
    length = float(inner(vector, vector)) ** 0.5
    if 1e-12 < length < 1e12 or not (largest := float(vector.abs().max())):
        return length
    scaled = vector / largest  # the squares may have left float32's range
    return largest * float(inner(scaled, scaled)) ** 0.5


def orthogonalize(vector: Tensor, basis: Tensor) -> tuple[Tensor, float]:
    """Orthogonalise `vector` against the orthonormal rows of `basis`, and normalise it, in place.

    Returns the coefficients and the length that was left, which is 0 if the vector lay in the span. A pass
    is repeated when it shortens the vector much (Daniel, Gragg, Kaufman and Stewart 1976).
    """
    coefficients = torch.zeros(len(basis), dtype=torch.float64, device="cpu")
    before = norm(vector)
    for _ in range(3):
        step = inner(basis, vector)
        vector.addmv_(basis.T, step.to(vector), alpha=-1)
        coefficients += step
        after = norm(vector)
        if after > max(0.7 * before, torch.finfo(vector.dtype).tiny):
            vector /= after
            return coefficients, after
        before = after
    return coefficients, 0.0


def extend(matrix: Matrix, basis: Tensor, count: int, generator: torch.Generator) -> tuple[Tensor, float]:
    """Like `orthogonalize`, for `basis[count]` against the earlier rows. If they span it, it is redrawn at random."""
    coefficients, length = orthogonalize(basis[count], basis[:count])
    found = length
    while not found:
        basis[count] = matrix.uniform(1, generator)[0]
        _, found = orthogonalize(basis[count], basis[:count])
    return coefficients, length
