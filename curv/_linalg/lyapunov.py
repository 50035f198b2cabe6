"""The top eigenvalues of the solution X of HX + XH = 2Σ, for a diagonal H and the covariance Σ of factored rows."""

import torch
from torch import Tensor

from curv._errors import CurvError
from curv._linalg.lanczos import lanczos
from curv._linalg.matrix import Matrix
from curv._rows import Rows

_CAUCHY_ERROR = 1e-7
CAUCHY_TERMS = 26  # the typical rank of C at that error, for eigenvalues that span a factor of 1e6


def _cauchy_factor(values: Tensor, kept: Tensor) -> Tensor:
    """A factor C, (P, rank), with (CCᵀ)ⱼₖ ≈ 2 / (λⱼ + λₖ), by pivoted Cholesky of that matrix's correlation form."""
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


def leading_lyapunov(values: Tensor, kept: Tensor, gradients: Rows) -> Tensor:
    """The top eigenvalues of X, for H = diag(`values`) (P,) restricted to the mask `kept`.

    X is the elementwise product Σ ∘ CCᵀ, so Xv is the sum of c ∘ Σ(c ∘ v) over C's columns, and Σ is never formed.
    """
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
