"""The matrices that `compute_hess` and `compute_stats` set: H = VᵀV / n, and its pseudo-inverse H⁺."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from curv._errors import CurvError, InputError
from curv._linalg.blocks import KroneckerBlock, LowRankBlock, block_of
from curv._linalg.kronecker import KroneckerFactors, has_factors
from curv._rows import Rows, is_half, second_moment
from curv._stats.statistics import StatisticsOptions
from curv._torch import in_float64


def dense_hessian(roots: Rows) -> Tensor:
    return second_moment([roots]).div_(roots.examples)


@dataclass(frozen=True)
class KroneckerHessian:
    """H ≈ `left[g] ⊗ right[g]` for each of a layer's groups g. Where H is exact, `right` is the number 1."""

    left: Tensor
    right: Tensor

    @classmethod
    def _of(cls, roots: Rows, expand: bool) -> "KroneckerHessian":
        if not has_factors(roots, expand):
            hessian = dense_hessian(roots)
            return cls(hessian[None], hessian.new_ones(1, 1, 1))
        factors = KroneckerFactors.of(roots, expand)
        inputs = factors.inputs if factors.inputs.ndim > 1 else factors.inputs.diag()[None]
        sides = factors.backprops / roots.examples, inputs / factors.count.clamp_min(1)
        return cls(*(reversed(sides) if factors.transposed else sides))

    def expand(self) -> Tensor:
        """The P × P matrix."""
        return torch.block_diag(*map(torch.kron, self.left.contiguous(), self.right.contiguous()))


class Preconditioner:
    """H⁺. `pre @ g` takes a flat gradient or columns of them, and `g @ pre` rows.

    H is decomposed only at the first product.
    """

    def __init__(self, roots: Rows, factored: bool, expand: bool, settings: StatisticsOptions) -> None:
        self._roots, self._factored, self._expand, self._settings = roots, factored, expand, settings

    @cached_property
    def _block(self) -> KroneckerBlock | LowRankBlock:
        """n·H."""
        return block_of(self._roots.in_float64(), self._expand, self._factored)

    def __rmatmul__(self, rows: Tensor) -> Tensor:
        if is_half(self._settings.precision):
            raise CurvError("Half precision cannot resolve the small eigenvalues of H. Run the model in float32.")
        if rows.shape[-1:] != (self._roots.size,) or rows.ndim > 2:
            raise InputError(f"`pre` multiplies flat gradients of {self._roots.size} numbers. Use `flatten()`.")
        solved = self._block.pseudo_solve(in_float64(rows).reshape(-1, self._roots.size), self._settings.rcond)
        return (solved * self._roots.examples).reshape(rows.shape).to(rows.dtype).to(rows.device)

    def __matmul__(self, columns: Tensor) -> Tensor:
        return (columns.T @ self).T if columns.ndim == 2 else columns @ self
