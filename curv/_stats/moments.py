"""What the statistics need to know of a block: its gradient noise, and its curvature in H's eigenbasis."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from curv._rows import Rows, second_moment


def descending_eigenvalues(matrix: Tensor) -> Tensor:
    """Of a positive semi-definite matrix, where anything below zero is rounding."""
    return torch.linalg.eigvalsh(matrix).flip(0).clamp_min(0)


@dataclass(frozen=True)
class GradientNoise:
    mean_sq_norm: float  # ‖g‖²
    spectrum: Tensor  # of Σ, descending
    fisher_l2: float

    @classmethod
    def from_gram(cls, gram: Tensor, mean_sq_norm: float) -> "GradientNoise":
        """From GGᵀ. ‖g‖² comes apart, because the mean of GGᵀ cancels when g is small."""
        centred = gram - gram.mean(0)
        centred = centred - centred.mean(1, keepdim=True)
        fisher_l2 = float(descending_eigenvalues(gram)[0]) / len(gram)
        return cls(mean_sq_norm, descending_eigenvalues(centred) / len(gram), fisher_l2)

    @classmethod
    def from_columns(cls, gradients: Tensor) -> "GradientNoise":
        """From G itself, for fewer parameters than examples."""
        mean = gradients.mean(0)
        centred = gradients - mean
        sigma = centred.T @ centred / len(gradients)
        fisher_l2 = float(descending_eigenvalues(sigma + mean.outer(mean))[0])
        return cls(float(mean @ mean), descending_eigenvalues(sigma), fisher_l2)

    def scaled(self, factor: float) -> "GradientNoise":
        """For gradients that are `factor` times as large."""
        return GradientNoise(self.mean_sq_norm * factor**2, self.spectrum * factor**2, self.fisher_l2 * factor**2)


def lyapunov_spectrum(values: Tensor, sigma: Tensor) -> Tensor:
    """The eigenvalues of the X that solves HX + XH = 2Σ, given Σ in the eigenbasis of H."""
    return descending_eigenvalues(2 * sigma / (values[:, None] + values))


@dataclass(frozen=True)
class CurvatureScalars:
    """The four numbers of H that step and batch sizes rest on. None of them needs its whole spectrum."""

    top: float  # ‖H‖₂
    trace: float
    along_gradient: float  # gᵀHg
    along_noise: float  # tr(HΣ)

    def scaled(self, hessian: float, gradient: float) -> "CurvatureScalars":
        """For an H and gradients that are so many times as large."""
        both = hessian * gradient**2
        return CurvatureScalars(
            self.top * hessian, self.trace * hessian, self.along_gradient * both, self.along_noise * both
        )


@dataclass(frozen=True)
class CurvatureSpectrum:
    """K eigenvalues of H in any order (the other P − K are zero), and the gradients along their eigenvectors."""

    values: Tensor
    mean: Tensor
    variance: Tensor
    lyapunov: Callable[[Tensor], Tensor] | None  # from a mask of the kept eigenvalues to X's, descending

    @classmethod
    def from_coordinates(cls, values: Tensor, gradients: Tensor) -> "CurvatureSpectrum":
        """`gradients` is (n, K), in the eigenbasis."""
        mean = gradients.mean(0)
        centred = gradients - mean

        def lyapunov(kept: Tensor) -> Tensor:
            part = centred[:, kept]
            return lyapunov_spectrum(values[kept], part.T @ part / len(part))

        return cls(values, mean, centred.square().mean(0), lyapunov)

    @classmethod
    def from_gram(cls, gram: Tensor, examples: int) -> "CurvatureSpectrum":
        """H = VᵀV, from the Gram matrix of G stacked on V. With VVᵀ = QλQᵀ, the eigenbasis is VᵀQλ^-½."""
        values, vectors = torch.linalg.eigh(gram[examples:, examples:])
        values = values.clamp_min(0)
        resolved = values > values[-1] * torch.finfo(values.dtype).eps
        return cls.from_coordinates(values, gram[:examples, examples:] @ vectors * values.rsqrt().where(resolved, 0))

    @classmethod
    def from_columns(cls, roots: Sequence[Rows], gradients: Tensor) -> "CurvatureSpectrum":
        """H = VᵀV itself, for fewer parameters than rows. V is `roots` side by side."""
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
        """For an H and gradients that are so many times as large."""
        solve = self.lyapunov
        lyapunov = None if solve is None else lambda kept: solve(kept) * (gradient**2 / hessian)
        return CurvatureSpectrum(self.values * hessian, self.mean * gradient, self.variance * gradient**2, lyapunov)
