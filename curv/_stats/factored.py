"""A block's curvature in Kronecker mode: H is approximate, and the gradients in its eigenbasis are exact."""

from dataclasses import replace

import torch
from torch import Tensor

from curv._errors import CurvError
from curv._linalg.kronecker import KroneckerFactors
from curv._linalg.lanczos import lanczos
from curv._linalg.matrix import Matrix
from curv._rows import LookupTerm, Rows
from curv._stats.moments import Curvature

_DENSE_LYAPUNOV = 1024  # kept eigenvalues up to which X is formed
_DENSE_ROWS = 2**26  # numbers
_CAUCHY_ERROR = 1e-7
CAUCHY_TERMS = 26  # about how many that takes, for eigenvalues that span 1e6


def without_unused_entries(rows: Rows) -> Rows:
    """An embedding's rows over the entries that are looked up. In the others, H and the gradients are zero."""
    if not isinstance(rows.factored, LookupTerm):
        return rows
    term = rows.factored.used_part()
    return replace(rows, terms=(term,), size=term.inputs.width * term.backprops.width)


def factored_curvature(gradients: Rows, roots: Rows, expand: bool, corrected: bool) -> Curvature:
    """VᵀV as a Kronecker product; if `corrected`, with EKFAC's eigenvalues."""
    basis = KroneckerFactors.of(roots, expand).eigenbasis()
    values = basis.diagonal(roots) if corrected else basis.values
    rotated = basis.rotate_rows(gradients)
    if len(rotated) * rotated.size <= _DENSE_ROWS:
        rotated = rotated.densified()
    mean = rotated.mean()

    def lyapunov(kept: Tensor) -> Tensor:
        if kept.sum() > _DENSE_LYAPUNOV:
            return _leading_lyapunov(values, kept, rotated)
        columns = torch.cat([chunk.dense()[:, kept] for chunk in rotated.chunks(extra=rotated.size)])
        solve = Curvature.from_coordinates(values[kept], columns).lyapunov
        assert solve is not None
        return solve(kept[kept])

    return Curvature(values, mean, rotated.column_sq_sums(mean) / len(rotated), lyapunov)


def _cauchy_factor(values: Tensor, kept: Tensor) -> Tensor:
    """C with CCᵀ ≈ 2 / (λⱼ + λₖ), by pivoted Cholesky on that matrix's scaling to a unit diagonal."""
    values = values.where(kept, 1)
    roots, residual = values.sqrt() * kept, kept.to(values.dtype)
    columns: list[Tensor] = []
    while residual[pivot := residual.argmax()] > _CAUCHY_ERROR:
        column = 2 * roots * roots[pivot] / (values + values[pivot])
        for earlier in columns:
            column.sub_(earlier, alpha=float(earlier[pivot]))
        columns.append(column / residual[pivot].sqrt())
        residual -= columns[-1].square()
    return torch.stack(columns, 1).mul_(values.rsqrt()[:, None])


def _leading_lyapunov(values: Tensor, kept: Tensor, gradients: Rows) -> Tensor:
    """X = Σ ∘ CCᵀ, so Xv = Σᵣ cᵣ ∘ Σ(cᵣ ∘ v): products with the rows alone."""
    factor = _cauchy_factor(values, kept)

    def multiply(vector: Tensor) -> Tensor:
        projections = gradients.matvec(factor * vector[:, None])
        return gradients.rmatvec((projections - projections.mean(0)) / len(gradients)).mul_(factor).sum(1)

    matrix = Matrix(lambda block: torch.stack([*map(multiply, block)]), len(values), values.dtype, values.device)
    count = 8 if len(gradients) * len(values) <= 2**20 else 1
    # An eigenvalue's error is about the square of its residual.
    found = lanczos(
        matrix, count, largest=True, tol=1e-4, max_products=2000, generator=torch.Generator().manual_seed(0)
    )
    if not found.converged:
        raise CurvError('The largest eigenvalue of X did not converge. Use method="exact".')
    return found.values.clamp_min(0)
