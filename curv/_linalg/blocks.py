"""Block-diagonal matrices with Kronecker or low-rank blocks, whose solves and eigenpairs have closed forms.

Methods take and return vectors as rows, (k, P).
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from curv._errors import CurvError
from curv._linalg.kronecker import KroneckerBasis, KroneckerFactors, has_factors
from curv._linalg.lanczos import Eigenpairs
from curv._rows import Rows, scale_columns, second_moment
from curv._torch import in_float64


def form_of(roots: Rows, count: int, expand: bool, factored: bool = True) -> str:
    """How to store VᵀV for `count` rows V: "kron" if allowed and possible, else the smaller of "rows" and "dense"."""
    return "kron" if factored and has_factors(roots, expand) else "rows" if count < roots.size else "dense"


def _kept_inverses(values: Tensor, rcond: float) -> Tensor:
    return values.reciprocal().where(values > rcond * values.max(), 0) if len(values) else values


class KroneckerBlock:
    """A Kronecker product, decomposed on first need. `corrected` gives a basis with EKFAC's eigenvalues."""

    def __init__(self, factors: KroneckerFactors, corrected: KroneckerBasis | None = None) -> None:
        self._factors, self._corrected = factors, corrected

    @cached_property
    def basis(self) -> KroneckerBasis:
        return self._corrected or self._factors.eigenbasis()

    @property
    def values(self) -> Tensor:
        return self.basis.values

    def multiply(self, vectors: Tensor) -> Tensor:
        factors = self._factors
        if self._corrected:
            return self.basis.rotate(self.basis.rotate(vectors) * self.values, back=True)
        # With the factors in place of their eigenvectors, a rotation is the product.
        inputs = factors.inputs if factors.inputs.ndim > 1 else None
        products = KroneckerBasis(factors.count, factors.backprops, inputs, factors.transposed).rotate(vectors)
        if inputs is None:  # a diagonal factor: an embedding's, which comes first, or one beside a 1 × 1 factor
            products = (products.unflatten(-1, (len(factors.inputs), -1)) * factors.inputs[:, None]).flatten(-2)
        return products / factors.count.clamp_min(1)

    def solve(self, vectors: Tensor, damping: float) -> Tensor:
        return self.basis.rotate(self.basis.rotate(vectors) / (self.values + damping), back=True)

    def inverse_sq_norms(self, rows: Rows, damping: float) -> Tensor:
        """gᵀ(A + damping·I)⁻¹g for each row g, without forming the rows if they have the block's factors."""
        basis, scale = self.basis, (self.values + damping).rsqrt_()
        if basis.inputs is None and basis.backprops.numel() == 1:  # a diagonal matrix
            return scale_columns(rows, scale).sq_norms()
        chunks = rows.chunks(extra=0 if rows.factored else rows.size)
        return torch.cat([scale_columns(basis.rotate_rows(chunk), scale).sq_norms() for chunk in chunks])

    def pseudo_solve(self, vectors: Tensor, rcond: float) -> Tensor:
        return self.basis.rotate(self.basis.rotate(vectors) * _kept_inverses(self.values, rcond), back=True)

    def diagonal(self) -> Tensor:
        basis = self.basis
        inputs = None if basis.inputs is None else basis.inputs.square()
        return replace(basis, backprops=basis.backprops.square(), inputs=inputs).rotate(self.values, back=True)

    def eigenvectors(self, indices: Tensor) -> Tensor:
        units = self.values.new_zeros(len(indices), len(self.values)).scatter_(1, indices[:, None], 1)
        return self.basis.rotate(units, back=True)


class LowRankBlock:
    """VᵀV, for a V with fewer rows than columns. Solves run in float64, because they subtract similar vectors."""

    def __init__(self, rows: Rows) -> None:
        self._rows, self._wide = rows, rows.in_float64()

    @cached_property
    def _gram(self) -> tuple[Tensor, Tensor]:
        """The nonzero eigenvalues of VVᵀ, and their eigenvectors Q."""
        values, vectors = torch.linalg.eigh(self._wide.gram())
        kept = values > len(values) * torch.finfo(values.dtype).eps * values[-1]
        return values[kept], vectors[:, kept]

    @property
    def values(self) -> Tensor:
        values = self._gram[0].to(self._rows.dtype).to(self._rows.device)
        return torch.cat([values, values.new_zeros(self._rows.size - len(values))])

    def multiply(self, vectors: Tensor) -> Tensor:
        return self._rows.rmatvec(self._rows.matvec(vectors.T)).T

    def _through_rows(self, vectors: Tensor, weights: Tensor) -> Tensor:
        """Multiply by VᵀQ diag(weights) QᵀV."""
        basis = self._gram[1]
        return self._wide.rmatvec(basis * weights @ (basis.T @ self._wide.matvec(vectors.T))).T

    def _remainder(self, vectors: Tensor, damping: float) -> Tensor:
        """Multiply by I − Vᵀ(VVᵀ + damping·I)⁻¹V. Without damping, that projects on the null space."""
        return vectors - self._through_rows(vectors, 1 / (self._gram[0] + damping))

    def solve(self, vectors: Tensor, damping: float) -> Tensor:
        return self._remainder(in_float64(vectors), damping) / damping  # Woodbury's identity

    def inverse_sq_norms(self, rows: Rows, damping: float) -> Tensor:
        """gᵀ(A + damping·I)⁻¹g for each row g."""
        wide, (values, basis) = rows.in_float64(), self._gram
        inside = (wide.gram(self._wide) @ basis).square_() @ (values + damping).reciprocal()
        return ((wide.sq_norms() - inside) / damping).to(rows.dtype).to(rows.device)

    def pseudo_solve(self, vectors: Tensor, rcond: float) -> Tensor:
        return self._through_rows(in_float64(vectors), _kept_inverses(self._gram[0], rcond).square())

    def diagonal(self) -> Tensor:
        return self._rows.column_sq_sums()

    def eigenvectors(self, indices: Tensor) -> Tensor:
        values, basis = self._gram
        indices = indices.to(values.device)
        vectors, null = values.new_zeros(len(indices), self._rows.size), indices >= len(values)
        if len(ranked := indices[~null]):
            vectors[~null] = self._wide.rmatvec(basis[:, ranked] / values[ranked].sqrt()).T
        if null.any():
            noise = torch.randn(vectors[null].shape, generator=torch.Generator().manual_seed(0), device="cpu")
            vectors[null] = torch.linalg.qr(self._remainder(noise.to(values), 0).T).Q.T
        return vectors


def block_of(roots: Rows, expand: bool, factored: bool) -> KroneckerBlock | LowRankBlock:
    """The block VᵀV: a Kronecker approximation if `factored` is set and the rows allow it, else exact."""
    form = form_of(roots, len(roots), expand, factored)
    if form == "rows":
        return LowRankBlock(roots)
    if form == "dense":
        return KroneckerBlock(KroneckerFactors.dense(second_moment([roots])))
    return KroneckerBlock(KroneckerFactors.of(roots, expand))


class BlockDiagonalMatrix:
    """One block for each parameter, of the given `sizes`."""

    def __init__(self, blocks: Sequence[KroneckerBlock | LowRankBlock], sizes: list[int]) -> None:
        self.blocks, self._sizes = blocks, sizes

    def _each(self, vectors: Tensor, apply: Callable[[KroneckerBlock | LowRankBlock, Tensor], Tensor]) -> Tensor:
        results = torch.empty_like(vectors)
        for block, part, result in zip(
            self.blocks, vectors.split(self._sizes, 1), results.split(self._sizes, 1), strict=True
        ):
            result.copy_(apply(block, part))
        return results

    def multiply(self, vectors: Tensor) -> Tensor:
        return self._each(vectors, lambda block, part: block.multiply(part))

    def solve(self, vectors: Tensor, damping: float) -> Tensor:
        rounding = 10 * torch.finfo(vectors.dtype).eps
        singular = (block.values.min() <= rounding * block.values.max() for block in self.blocks)
        if not damping and torch.stack(list(singular)).any():
            raise CurvError("The matrix is singular, to rounding. Pass a positive `damping`.")
        return self._each(vectors, lambda block, part: block.solve(part, damping))

    def diagonal(self) -> Tensor:
        return torch.cat([block.diagonal() for block in self.blocks])

    def power_sum(self, power: int) -> float:
        """The sum of the eigenvalues to this power: 1 gives the trace."""
        return float(torch.stack([in_float64(block.values).pow(power).sum() for block in self.blocks]).sum())

    def eigenpairs(self, k: int, largest: bool) -> Eigenpairs:
        values, indices = torch.cat([block.values for block in self.blocks]).topk(k, largest=largest)
        vectors, start, chosen = values.new_zeros(k, sum(self._sizes)), 0, indices.tolist()
        for block, size in zip(self.blocks, self._sizes, strict=True):
            if any(start <= index < start + size for index in chosen):
                inside = (start <= indices) & (indices < start + size)
                vectors[inside, start : start + size] = block.eigenvectors(indices[inside] - start).to(vectors)
            start += size
        residuals = self.multiply(vectors).addcmul_(vectors, values[:, None], value=-1).norm(dim=1)
        return Eigenpairs(values, vectors.T, residuals, True, k)
