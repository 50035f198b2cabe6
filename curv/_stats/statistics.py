"""The formula of each statistic of a block, in the table `STATISTICS`. `_logs/glossary.py` describes them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from curv._rows import is_half, tolerance
from curv._stats.moments import CurvatureScalars, CurvatureSpectrum, GradientNoise

_FLOAT64 = tolerance(torch.float64)


class _Undefined(Exception):
    """Carries the reason why a statistic is NaN."""


def _defined(value: float, condition: object, reason: str) -> float:
    if not condition:
        raise _Undefined(reason)
    return value


def _largest(values: Tensor) -> float:
    return float(values.max()) if len(values) else 0.0


@dataclass(frozen=True)
class StatisticsOptions:
    rcond: float  # eigenvalues of H under this fraction of the largest count as zero
    lmb: float  # the damping of H's inverse
    precision: torch.dtype  # the coarsest type that the model computed in


@dataclass(frozen=True)
class Quantities:
    """The intermediate values that statistics share. A divisor raises `_Undefined` if it is zero up to rounding."""

    noise: GradientNoise
    curvature: CurvatureSpectrum
    measures: CurvatureScalars  # those of `curvature`, or better ones if that is approximate
    settings: StatisticsOptions
    examples: int
    size: int
    param_sq_norm: float
    gradient_mass: float  # the mean `Rows.mass` of the gradients: the scale of their rounding error
    root_mass: float  # the same for tr H

    @property
    def _rounding(self) -> float:
        return tolerance(self.settings.precision) ** 2

    @cached_property
    def sigma_trace(self) -> float:
        return float(self.noise.spectrum.sum())

    @property
    def nonzero_gradient(self) -> float:
        """‖g‖²."""
        floor = self._rounding * self.gradient_mass / self.examples
        return _defined(self.noise.mean_sq_norm, self.noise.mean_sq_norm > floor, "the mean gradient is zero")

    @property
    def nonzero_noise(self) -> float:
        """tr Σ."""
        floor = max(self._rounding * self.gradient_mass, _FLOAT64 * self.noise.mean_sq_norm)
        reason = "one example has no noise" if self.examples == 1 else "all examples have the same gradient"
        return _defined(self.sigma_trace, self.sigma_trace > floor, reason)

    @property
    def _is_curved(self) -> bool:
        return self.measures.trace > self._rounding * self.root_mass

    @property
    def h_trace(self) -> float:
        return _defined(self.measures.trace, self._is_curved, "the curvature is zero")

    @property
    def h_erank(self) -> float:
        return self.h_trace / self.measures.top

    @property
    def h_fro(self) -> float:
        """H's Frobenius norm, clamped to [‖H‖₂, √(‖H‖₂ tr H)], which an approximate spectrum may violate."""
        top, norm = self.measures.top, float(self.curvature.values.norm())
        return max(top, min(norm, math.sqrt(top * self.measures.trace)))

    @property
    def nonzero_ghg(self) -> float:
        """gᵀHg."""
        floor = _FLOAT64 * self.nonzero_gradient * self.h_trace / self.h_erank
        ghg = self.measures.along_gradient
        return _defined(ghg, ghg > floor, "there is no curvature along the gradient")

    @cached_property
    def kept(self) -> Tensor:
        """A mask of the eigenvalues of H that count as nonzero."""
        values = self.curvature.values
        return (values > self.settings.rcond * values.max()) & self._is_curved

    @cached_property
    def _inverses(self) -> Tensor:
        """The eigenvalues of H⁺."""
        _defined(
            0,
            not is_half(self.settings.precision),
            "half precision cannot resolve the small eigenvalues of H",
        )
        return self.curvature.values.reciprocal().where(self.kept, 0)

    @cached_property
    def newton_gain(self) -> float:
        """gᵀH⁺g, which equals dᵀHd for the Newton direction d = H⁺g."""
        return float(self._inverses @ self.curvature.mean.square())

    @cached_property
    def newton_norm(self) -> float:
        return float((self._inverses * self.curvature.mean).norm())

    @property
    def nonzero_newton_norm(self) -> float:
        norm, floor = self.newton_norm, _FLOAT64 * self.nonzero_gradient * self.h_erank / self.h_trace
        return _defined(norm, self.newton_gain > floor, "the Newton direction is zero")

    @cached_property
    def x_trace(self) -> float:
        """tr X = tr(H⁺Σ)."""
        return float(self._inverses @ self.curvature.variance)

    @cached_property
    def x_spectrum(self) -> Tensor:
        if self.curvature.lyapunov is None or is_half(self.settings.precision) or not self.kept.any():
            return self.curvature.values[:0]
        return self.curvature.lyapunov(self.kept)

    @property
    def x_erank(self) -> float:
        trace, floor = self.x_trace, _FLOAT64 * self.nonzero_noise * self.h_erank / self.h_trace
        _defined(0, self.curvature.lyapunov, "X is not computed for a block-diagonal total")
        return _defined(trace, trace > floor, "there is no noise where there is curvature") / _largest(self.x_spectrum)

    @cached_property
    def damped_inverses(self) -> tuple[float, float]:
        """The spectral and Frobenius norms of (H + lmb·I)⁻¹."""
        values, lmb = self.curvature.values, self.settings.lmb
        zeros = self.size - len(values)
        _defined(0, lmb or (not zeros and self.kept.all()), "H is singular and lmb is 0")
        inverses, flat = (values + lmb).reciprocal(), 1 / lmb if zeros else 0.0
        return max(flat, _largest(inverses)), math.sqrt(float(inverses @ inverses) + zeros * flat**2)


STATISTICS: dict[str, Callable[[Quantities], float]] = {
    "sigma_l2": lambda q: _largest(q.noise.spectrum),
    "sigma_erank": lambda q: q.nonzero_noise / _largest(q.noise.spectrum),
    "H_l2": lambda q: q.measures.top,
    "H_fro": lambda q: q.h_fro,
    "H_erank": lambda q: q.h_erank,
    "H_rank": lambda q: float(q.kept.sum()),
    "iH_l2": lambda q: q.damped_inverses[0],
    "iH_fro": lambda q: q.damped_inverses[1],
    "grad_fro": lambda q: math.sqrt(q.noise.mean_sq_norm),
    "param_fro": lambda q: math.sqrt(q.param_sq_norm),
    "grad_curv": lambda q: q.measures.along_gradient / q.nonzero_gradient,
    "newton_curv": lambda q: q.newton_gain / q.nonzero_newton_norm**2,
    "newton_fro": lambda q: q.newton_norm,
    "fisher_l2": lambda q: q.noise.fisher_l2,
    "step_openai": lambda q: q.nonzero_gradient / q.nonzero_ghg,
    "step_div_inf": lambda q: 2 * q.h_erank / q.h_trace,
    "step_div_1": lambda q: 2 / q.h_trace,
    "step_div_1_adjusted": lambda q: STATISTICS["step_div_1"](q) / STATISTICS["rho"](q),
    "regret_newton": lambda q: q.newton_gain / 2,
    "regret_gradient": lambda q: q.nonzero_gradient**2 / (2 * q.nonzero_ghg),
    "lyap_erank": lambda q: q.x_erank,
    "rho": lambda q: q.size / q.x_erank,
    "rho_rank": lambda q: float(q.kept.sum()) / q.x_erank,
    "noise_variance_pinv": lambda q: q.x_trace,
    "diversity": lambda q: 1 + q.sigma_trace / q.nonzero_gradient,
    "batch_openai": lambda q: q.measures.along_noise / q.nonzero_ghg,
    "batch_jain_simple": lambda q: 1 + q.h_erank,
    "batch_jain_full": lambda q: 1 + STATISTICS["rho"](q) * q.h_erank,
}
ALONG_GRADIENT = ("grad_curv", "step_openai", "regret_gradient")  # all that these need of H is gᵀHg
FROM_MEASURES = (*ALONG_GRADIENT, "H_l2", "H_erank", "step_div_inf", "step_div_1", "batch_openai", "batch_jain_simple")


@dataclass(frozen=True)
class Summary:
    values: dict[str, float]
    reasons: dict[str, str]  # for each NaN among the values
    spectra: dict[str, Tensor]


def summarise(quantities: Quantities) -> Summary:
    """Evaluate every statistic. An undefined one becomes NaN, with a reason."""
    values, reasons = {}, {}
    for name, statistic in STATISTICS.items():
        try:
            values[name] = statistic(quantities)
        except _Undefined as reason:
            values[name], reasons[name] = math.nan, str(reason)
    spectra = {
        "hess": quantities.curvature.values.sort(descending=True).values,
        "sigma": quantities.noise.spectrum,
        "lyap": quantities.x_spectrum,
    }
    return Summary(values, reasons, {name: spectrum.cpu() for name, spectrum in spectra.items()})
