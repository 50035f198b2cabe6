"""The inputs of the statistics for one block of parameters: its gradient noise and its curvature.

G (n, P) holds the per-example gradients, g is their mean and Σ their covariance. H = VᵀV is the Gauss-Newton Hessian.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from curv._rows import Rows, second_moment


def descending_eigenvalues(matrix: Tensor) -> Tensor:
    """The eigenvalues of a positive semi-definite matrix, with negative rounding errors set to zero."""
    return torch.linalg.eigvalsh(matrix).flip(0).clamp_min(0)


@dataclass(frozen=True)
class GradientNoise:
    mean_sq_norm: float  # ‖g‖²
    spectrum: Tensor  # of Σ, descending
    fisher_l2: float  # the top eigenvalue of GᵀG / n

    @classmethod
    def from_gram(cls, gram: Tensor, mean_sq_norm: float) -> "GradientNoise":
        """From GGᵀ, (n, n). ‖g‖² is passed separately, because the mean of GGᵀ is inaccurate when g is small."""
        centred = gram - gram.mean(0)
        centred = centred - centred.mean(1, keepdim=True)
        fisher_l2 = float(descending_eigenvalues(gram)[0]) / len(gram)
        return cls(mean_sq_norm, descending_eigenvalues(centred) / len(gram), fisher_l2)

    @classmethod
    def from_columns(cls, gradients: Tensor) -> "GradientNoise":
        """From G itself, which is cheaper when there are fewer parameters than examples."""
        mean = gradients.mean(0)
        centred = gradients - mean
        sigma = centred.T @ centred / len(gradients)
        fisher_l2 = float(descending_eigenvalues(sigma + mean.outer(mean))[0])
        return cls(float(mean @ mean), descending_eigenvalues(sigma), fisher_l2)

    def scaled(self, factor: float) -> "GradientNoise":
        """The result if the gradients were multiplied by `factor`."""
        return GradientNoise(self.mean_sq_norm * factor**2, self.spectrum * factor**2, self.fisher_l2 * factor**2)


def lyapunov_spectrum(values: Tensor, sigma: Tensor) -> Tensor:
    """The eigenvalues of the X that solves HX + XH = 2Σ, given Σ in the eigenbasis of H."""
    return descending_eigenvalues(2 * sigma / (values[:, None] + values))


@dataclass(frozen=True)
class CurvatureScalars:
    """The four scalars that the step-size and batch-size statistics need. Products with H suffice for them."""

    top: float  # ‖H‖₂
    trace: float
    along_gradient: float  # gᵀHg
    along_noise: float  # tr(HΣ)

    def scaled(self, hessian: float, gradient: float) -> "CurvatureScalars":
        """The result if H were multiplied by `hessian`, and the gradients by `gradient`."""
        both = hessian * gradient**2
        return CurvatureScalars(
            self.top * hessian, self.trace * hessian, self.along_gradient * both, self.along_noise * both
        )


@dataclass(frozen=True)
class CurvatureSpectrum:
    """K eigenvalues of H in any order, and the gradients' mean and variance along their eigenvectors.

    Each is (K,). The other P − K eigenvalues are zero.
    """

    values: Tensor
    mean: Tensor
    variance: Tensor
    lyapunov: Callable[[Tensor], Tensor] | None  # maps a mask of `values` to the `lyapunov_spectrum` on them

    @classmethod
    def from_coordinates(cls, values: Tensor, gradients: Tensor) -> "CurvatureSpectrum":
        """From H's eigenvalues (K,) and the gradients in its eigenbasis, (n, K)."""
        mean = gradients.mean(0)
        centred = gradients - mean

        def lyapunov(kept: Tensor) -> Tensor:
            part = centred[:, kept]
            return lyapunov_spectrum(values[kept], part.T @ part / len(part))

        return cls(values, mean, centred.square().mean(0), lyapunov)

    @classmethod
    def from_gram(cls, gram: Tensor, examples: int) -> "CurvatureSpectrum":
        """From the Gram matrix of G's rows followed by V's. With VVᵀ = QλQᵀ, H's eigenvectors are VᵀQλ^-½."""
        values, vectors = torch.linalg.eigh(gram[examples:, examples:])
        values = values.clamp_min(0)
        resolved = values > values[-1] * torch.finfo(values.dtype).eps
        return cls.from_coordinates(values, gram[:examples, examples:] @ vectors * values.rsqrt().where(resolved, 0))

    @classmethod
    def from_columns(cls, roots: Sequence[Rows], gradients: Tensor) -> "CurvatureSpectrum":
        """By forming H, which is cheaper with fewer parameters than rows. V is `roots`, concatenated."""
        values, vectors = torch.linalg.eigh(second_moment(roots))
        return cls.from_coordinates(values.clamp_min(0), gradients @ vectors)

    @classmethod
    def block_diagonal(cls, blocks: Sequence["CurvatureSpectrum"]) -> "CurvatureSpectrum":
        values, mean, variance = map(torch.cat, zip(*((b.values, b.mean, b.variance) for b in blocks), strict=True))
        return cls(values, mean, variance, None)

    def measures(self) -> CurvatureScalars:
        values = self.values
        numbers = values.max(), values.sum(), values @ self.mean.square(), values @ self.variance
        return CurvatureScalars(*torch.stack(numbers).tolist())

    def scaled(self, hessian: float, gradient: float) -> "CurvatureSpectrum":
        """The result if H were multiplied by `hessian`, and the gradients by `gradient`."""
        solve = self.lyapunov
        lyapunov = None if solve is None else lambda kept: solve(kept) * (gradient**2 / hessian)
        return CurvatureSpectrum(self.values * hessian, self.mean * gradient, self.variance * gradient**2, lyapunov)
