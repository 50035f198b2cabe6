"""One parameter's curvature under the Kronecker approximation (KFAC or EKFAC).

Only H is approximate. The per-example gradients are rotated into its eigenbasis exactly.
"""

from dataclasses import replace

import torch
from torch import Tensor

from curv._linalg.kronecker import KroneckerFactors
from curv._linalg.lyapunov import leading_lyapunov
from curv._rows import LookupTerm, Rows
from curv._stats.moments import CurvatureSpectrum

_DENSE_LYAPUNOV = 1024  # up to this many eigenvalues, the Lyapunov equation is solved with dense matrices
_DENSE_ROWS = 2**26  # up to this many elements, the rotated gradients are stored densely


def without_unused_entries(rows: Rows) -> Rows:
    """Restricts an embedding's rows to the indices that occur in the data. Elsewhere H and the gradients are zero."""
    if not isinstance(rows.factored, LookupTerm):
        return rows
    term = rows.factored.used_part()
    return replace(rows, terms=(term,), size=term.inputs.width * term.backprops.width)


def kronecker_curvature(gradients: Rows, roots: Rows, expand: bool, corrected: bool) -> CurvatureSpectrum:
    """Approximates VᵀV by a Kronecker product, for `gradients` (n, P) and `roots` V (k·n, P).

    `expand` chooses KFAC-expand over KFAC-reduce, and `corrected` replaces the eigenvalues by EKFAC's.
    """
    basis = KroneckerFactors.of(roots, expand).eigenbasis()
    values = basis.diagonal(roots) if corrected else basis.values
    rotated = basis.rotate_rows(gradients)
    if len(rotated) * rotated.size <= _DENSE_ROWS:
        rotated = rotated.densified()
    mean, squares = rotated.column_moments()

    def lyapunov(kept: Tensor) -> Tensor:
        if kept.sum() > _DENSE_LYAPUNOV:
            return leading_lyapunov(values, kept, rotated)
        columns = torch.cat([chunk.dense()[:, kept] for chunk in rotated.chunks(extra=rotated.size)])
        solve = CurvatureSpectrum.from_coordinates(values[kept], columns).lyapunov
        assert solve is not None
        return solve(kept[kept])

    return CurvatureSpectrum(values, mean, squares / len(rotated), lyapunov)
