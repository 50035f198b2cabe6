"""Downsamples eigenvalue spectra for plots and logs."""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

# Eigenvalues this far under the largest are rounding error of zeros, and would stretch every log axis.
FLOOR = 1e-12
STYLES = {
    "hess": ("H, curvature", "#0072b2"),
    "sigma": ("Σ, gradient noise", "#d55e00"),
    "lyap": ("X, noise / curvature", "#009e73"),
}


def nonzero(spectrum: "Tensor") -> np.ndarray:
    """The finite eigenvalues that are not zero up to rounding, largest first."""
    values = spectrum.numpy()
    values = values[np.isfinite(values)]
    return values[values > FLOOR * values.max(initial=0)]


def downsample_spectrum(spectrum: "Tensor", points: int = 200) -> tuple[np.ndarray, np.ndarray]:
    """The ranks (from 1) and values of at most `points` nonzero eigenvalues, evenly spaced in log rank."""
    values = nonzero(spectrum)
    if len(values) <= points:
        return np.arange(1, len(values) + 1), values
    ranks = np.unique(np.geomspace(1, len(values), points).round().astype(np.int64))
    return ranks, values[ranks - 1]
