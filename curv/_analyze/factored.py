"""A block's curvature in Kronecker mode: H is approximate, and the gradients in its eigenbasis are exact."""

from dataclasses import replace

import torch
from torch import Tensor

from curv._linalg.kronecker import KroneckerFactors
from curv._linalg.lyapunov import leading_lyapunov
from curv._rows import LookupTerm, Rows
from curv._stats.moments import CurvatureSpectrum

_DENSE_LYAPUNOV = 1024  # kept eigenvalues up to which X is formed
_DENSE_ROWS = 2**26  # numbers


def without_unused_entries(rows: Rows) -> Rows:
    """An embedding's rows over the entries that are looked up. In the others, H and the gradients are zero."""
    if not isinstance(rows.factored, LookupTerm):
        return rows
    term = rows.factored.used_part()
    return replace(rows, terms=(term,), size=term.inputs.width * term.backprops.width)


def factored_curvature(gradients: Rows, roots: Rows, expand: bool, corrected: bool) -> CurvatureSpectrum:
    """VᵀV as a Kronecker product; if `corrected`, with EKFAC's eigenvalues."""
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
