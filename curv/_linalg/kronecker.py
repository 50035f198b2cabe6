"""Kronecker factors of a weight's Gauss-Newton Hessian (Martens and Grosse 2015; Eschenhagen et al. 2023)."""

import math
from dataclasses import dataclass, replace
from functools import reduce
from operator import add

import torch
from torch import Tensor

from curv._rows import Factor, OuterTerm, Rows
from curv._rows.symmetric import own_products
from curv._torch import in_float64

MAX_FACTOR = 8192  # the widest factor that is decomposed


def has_factors(rows: Rows, expand: bool) -> bool:
    """Whether the rows are a single `OuterTerm` whose factors are small enough for `eigh`. Reads only shapes."""
    term = rows.factored
    if term is None:
        return False
    diagonal = expand and term.inputs.vocabulary
    return max(term.backprops.width, 1 if diagonal else term.inputs.width) <= MAX_FACTOR


def _outer_term(rows: Rows) -> OuterTerm:
    assert rows.factored is not None
    return rows.factored


def backprop_columns(roots: Rows, expand: bool) -> Tensor:
    """The vectors (G, width, m) whose outer products add up to the backprops' factor."""
    backprops = _outer_term(roots).backprops
    return (backprops if expand else Factor(backprops.matrices(roots.dtype).sum(-1, keepdim=True))).columns(roots.dtype)


def reached_positions(roots: Rows) -> Tensor:
    """A mask (n, T) of positions with a nonzero backprop. It keeps padding out of the inputs' factor."""
    return _outer_term(roots).backprops.matrices().abs().amax((0, 2, 3)) > 0


@dataclass(frozen=True)
class KroneckerFactors:
    """VᵀV ≈ backprops ⊗ inputs / count, for each group. The three are sums, so batches can be added with `+`."""

    backprops: Tensor  # (G, width, width)
    inputs: Tensor  # the same, or the diagonal (width,) for one-hot inputs
    count: Tensor
    transposed: bool

    @classmethod
    def of(cls, roots: Rows, expand: bool) -> "KroneckerFactors":
        """KFAC-expand (each position counts as an example) if `expand`, else KFAC-reduce (pool over positions)."""
        parts = (
            cls.completed(own_products(backprop_columns(chunk, expand)), chunk, reached_positions(chunk), expand)
            for chunk in roots.chunks()
        )
        return reduce(add, parts)

    @classmethod
    def completed(cls, backprops: Tensor, roots: Rows, reached: Tensor, expand: bool) -> "KroneckerFactors":
        """Combine a given `backprops` factor with the inputs' factor of `roots`, over the `reached` positions."""
        term = _outer_term(roots)
        inputs, weights = term.inputs, reached.to(roots.dtype)
        if not expand:
            weights = weights / weights.sum(1, keepdim=True).clamp_min(1)
        count = (reached if expand else reached.any(1)).sum().to(roots.dtype)
        if vocabulary := inputs.vocabulary:
            indices = inputs.values[0, :, 0, 0]
            if expand:
                counts = weights.new_zeros(vocabulary).index_add_(0, indices.flatten(), weights.flatten())
                return cls(backprops, counts, count, term.transposed)
            columns = weights.new_zeros(roots.examples, vocabulary).scatter_add_(1, indices, weights).T[None]
        elif expand:
            columns = inputs.columns(roots.dtype)
            if not (reached.is_cpu and reached.all()):  # on an accelerator, asking would wait for it
                columns = columns * weights.flatten()
        else:
            columns = Factor(inputs.matrices(roots.dtype) @ weights[:, None, :, None]).columns(roots.dtype)
        return cls(backprops, own_products(columns), count, term.transposed)

    @classmethod
    def dense(cls, matrix: Tensor) -> "KroneckerFactors":
        """An exact (P, P) matrix, as matrix ⊗ 1."""
        return cls(matrix[None], matrix.new_ones(1), matrix.new_ones(()), False)

    @classmethod
    def diagonal(cls, diagonal: Tensor) -> "KroneckerFactors":
        """An exact diagonal matrix, as 1 ⊗ diag(diagonal)."""
        return cls(diagonal.new_ones(1, 1, 1), diagonal, diagonal.new_ones(()), False)

    def __add__(self, other: "KroneckerFactors") -> "KroneckerFactors":
        sums = self.backprops + other.backprops, self.inputs + other.inputs, self.count + other.count
        return KroneckerFactors(*sums, self.transposed)

    def eigenbasis(self) -> "KroneckerBasis":
        """The eigendecomposition, computed in float64 and returned in the factors' type."""
        outputs, backprop_vectors = torch.linalg.eigh(in_float64(self.backprops))
        inputs, input_vectors = in_float64(self.inputs), None
        if self.inputs.ndim > 1:
            inputs, input_vectors = torch.linalg.eigh(inputs)
            input_vectors = input_vectors.to(self.inputs)
        values = outputs.clamp_min(0)[:, :, None] * inputs.clamp_min(0)[..., None, :]
        values /= in_float64(self.count).clamp_min(1)
        values = (values.mT if self.transposed else values).flatten().to(self.inputs)
        return KroneckerBasis(values, backprop_vectors.to(self.inputs), input_vectors, self.transposed)


@dataclass(frozen=True)
class KroneckerBasis:
    """The eigenvalues (P,) of a Kronecker product, and each factor's eigenvectors, as columns."""

    values: Tensor
    backprops: Tensor
    inputs: Tensor | None  # None for a diagonal factor
    transposed: bool

    def rotate(self, vectors: Tensor, back: bool = False) -> Tensor:
        """Rotate vectors (..., P) into the eigenbasis, or out of it with `back`."""
        groups, width, _ = self.backprops.shape
        matrices = vectors.unflatten(-1, (groups, -1, width) if self.transposed else (groups, width, -1))
        matrices = matrices.mT if self.transposed else matrices
        matrices = (self.backprops if back else self.backprops.mT) @ matrices
        if self.inputs is not None:
            matrices = torch.einsum("...glr,grs->...gls", matrices, self.inputs.mT if back else self.inputs)
        return (matrices.mT if self.transposed else matrices).flatten(-3)

    @property
    def vector_cost(self) -> float:
        """The multiplications to rotate one dense vector."""
        return len(self.values) * (self.backprops.shape[-1] + (0 if self.inputs is None else self.inputs.shape[-1]))

    def factor_cost(self, rows: Rows) -> float:
        """The multiplications to rotate the factors of `rows`. Infinite unless they have factors of this shape."""
        term, (groups, width, _) = rows.factored, self.backprops.shape
        if term is None or (term.layout[0], term.backprops.width, term.transposed) != (groups, width, self.transposed):
            return math.inf
        inputs = 0 if self.inputs is None or term.inputs.vocabulary else self.inputs.numel()
        return rows.examples * term.positions * (rows.stacks * self.backprops.numel() + inputs)

    def rotate_rows(self, rows: Rows) -> Rows:
        """Rotate rows into the eigenbasis. They stay factored, unless rotating the formed rows is cheaper."""
        if self.factor_cost(rows) > len(rows) * self.vector_cost:
            return rows.with_values(self.rotate(rows.to(self.backprops.dtype).dense()))
        term = _outer_term(rows)

        def rotated(factor: Factor, vectors: Tensor) -> Factor:
            if factor.vocabulary:
                return Factor(vectors[0, factor.values[:, :, :, 0]].mT)
            return Factor(torch.einsum("knght,ghw->kngwt", factor.matrices(vectors.dtype), vectors))

        backprops = rotated(term.backprops, self.backprops)
        if self.inputs is None:
            return replace(rows, terms=(replace(term, backprops=backprops),))
        return replace(rows, terms=(OuterTerm(backprops, rotated(term.inputs, self.inputs), term.transposed),))

    def diagonal(self, roots: Rows) -> Tensor:
        """The true diagonal of VᵀV in this basis: EKFAC's eigenvalues (George et al. 2018)."""
        return sum(
            (self.rotate_rows(chunk).column_sq_sums() for chunk in roots.chunks()),
            torch.zeros_like(self.values),
        )
