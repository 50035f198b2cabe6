"""The eigenpairs at one end of a symmetric matrix's spectrum, by thick-restart block Lanczos."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from curv._errors import CurvError
from curv._linalg.matrix import Matrix, extend, inner, norm

if TYPE_CHECKING:
    import pandas as pd

# A start vector can look converged: when nearly all eigenvalues are equal (a strong L2 penalty), its residual
# is small although it barely touches the outliers. A few steps bring them out.
_MIN_STEPS = 5
# The length of the random part of a given start vector. Without it, a larger eigenvalue that is orthogonal to the
# start would never be found.
_START_NOISE = 0.1


@dataclass(frozen=True)
class Eigenpairs:
    """Eigenpairs, the most extreme first.

    Attributes:
        values: (k,) eigenvalues λ.
        vectors: (P, k) orthonormal eigenvectors v, as columns.
        residuals: (k,) norms ‖Av − λv‖, up to rounding. A true eigenvalue lies within this distance of λ.
        converged: Whether every residual met the tolerance.
        products: How many matrix-vector products it took.
    """

    values: Tensor
    vectors: Tensor
    residuals: Tensor
    converged: bool
    products: int

    def to_pandas(self) -> "pd.DataFrame":
        """A row for each pair, with its `value` and `residual`."""
        import pandas as pd

        return pd.DataFrame({"value": self.values.tolist(), "residual": self.residuals.tolist()})


def lanczos(
    matrix: Matrix,
    k: int,
    *,
    largest: bool,
    tol: float,
    max_products: int,
    generator: torch.Generator,
    start: Tensor | None = None,
) -> Eigenpairs:
    """The k largest or smallest eigenpairs, with residuals under `tol`·|λ| or rounding (Wu and Simon 2000).

    The block has k vectors, since a narrower one cannot see an eigenvalue that is repeated k times.
    Convergence is tested after every block, where ARPACK first fills its basis. The rows of `start`, (j, size),
    are guesses for the first eigenvectors.
    """
    wanted = min(matrix.size, max(12 * k, 64))
    room = min(wanted, matrix.capacity - 2 * k)
    if room < min(wanted, 4 * k):
        raise CurvError(
            f"{k} eigenpairs need {min(wanted, 4 * k) + 2 * k} vectors of {matrix.size:,} numbers, and "
            f"{matrix.capacity} fit. Ask for fewer, choose fewer params, or raise memory_limit."
        )
    basis = matrix.empty(room)
    basis[:k] = matrix.uniform(k, generator)
    for vector, guess in zip(basis[:k], () if start is None else start, strict=False):
        vector.mul_(_START_NOISE / norm(vector)).add_(guess, alpha=1 / (norm(guess) or 1))
    for count in range(k):
        extend(matrix, basis, count, generator)
    # A·basis[j] = Σᵢ projected[i, j]·basis[i] for j < done; basis[done:count] is yet to be multiplied.
    projected = torch.zeros(room, room, dtype=torch.float64, device="cpu")
    done, count, products, scale = 0, k, 0, 0.0
    while True:
        block = range(done, count)
        for j, product in zip(block, matrix.multiply(basis[done:count]), strict=True):
            # Removing the large, local terms first lets one pass over the whole basis suffice.
            recent = slice(max(0, j - k), count)
            local = inner(basis[recent], product)
            product.addmv_(basis[recent].T, local.to(product), alpha=-1)
            if count < room:
                basis[count] = product
                projected[:count, j], projected[count, j] = extend(matrix, basis, count, generator)
                count += 1
            else:  # the basis spans the whole space
                projected[:count, j] = inner(basis, product)
            projected[recent, j] += local
        done, products = block.stop, products + len(block)

        values, rotation = torch.linalg.eigh(projected[:done, :done], UPLO="U")
        if largest:
            values, rotation = values.flip(0), rotation.flip(1)
        coupling = projected[done:count, :done] @ rotation
        residuals = coupling[:, :k].norm(dim=0)
        scale = max(scale, float(values.abs().max()))
        small = bool((residuals <= (tol * values[:k].abs()).clamp(min=4 * matrix.eps * scale)).all())
        converged = done == matrix.size or matrix.agree(small and products >= _MIN_STEPS * k)
        if converged or products + count - done > max_products:
            vectors = rotation[:, :k].T.to(basis) @ basis[:done]
            return Eigenpairs(values[:k].to(basis), vectors.T, residuals.to(basis), converged, products)

        if count + k > room and room < matrix.size:
            keep = max(k, (room - 2 * k) // 2)
            kept = rotation[:, :keep].T.to(basis)
            for columns in basis.split(1 << 16, dim=1):  # in place, as a second basis may not fit
                columns[: keep + k] = torch.cat([kept @ columns[:done], columns[done:count]])
            projected.zero_()
            projected[:keep, :keep] = values[:keep].diag()
            done, count = keep, keep + k
