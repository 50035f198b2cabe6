"""The simple noise scale from the gradient norms of two batch sizes."""

import math
from collections.abc import Mapping
from typing import TypeVar

import numpy as np

from curv._errors import InputError

Value = TypeVar("Value", float, np.ndarray)


def two_batch(small: Value, large: Value, n_small: float, n_large: float) -> tuple[Value, Value]:
    """Unbiased ‖∇L‖² and tr Σ from the mean squared gradient norms at two batch sizes."""
    sq_norm = (n_large * large - n_small * small) / (n_large - n_small)
    variance = (small - large) / (1 / n_small - 1 / n_large)
    return sq_norm, variance


class GradientNoiseScale:
    """A running estimate of the simple noise scale, tr Σ / ‖∇L‖².

    With mean squared gradient norms S_b and S_B at batch sizes b < B (McCandlish et al. 2018, appendix A):

        ‖∇L‖² ≈ (B·S_B − b·S_b) / (B − b)        tr Σ ≈ (S_b − S_B) / (1/b − 1/B)

    Each has an exponential average with decay `beta`, and both are floored at `eps` before they are
    divided. The calls and the checkpoint keys are those of Katherine Crowson's k-diffusion.

    >>> scale = GradientNoiseScale(beta=0.5)
    >>> scale.update(9.0, 3.0, 1, 4)
    8.0
    >>> scale.get_stats()
    (1.0, 8.0)
    """

    ema_sq_norm: float
    ema_var: float

    def __init__(self, beta: float = 0.9998, eps: float = 1e-8) -> None:
        self.load_state_dict(
            {
                "beta": beta,
                "eps": eps,
                "ema_sq_norm": 0.0,
                "ema_var": 0.0,
                "beta_cumprod": 1.0,
                "gradient_noise_scale": math.nan,
            }
        )

    def update(
        self,
        sq_norm_small_batch: float,
        sq_norm_large_batch: float,
        n_small_batch: float,
        n_large_batch: float,
    ) -> float:
        """Add one measurement, and return the noise scale. Norms that are not finite are skipped."""
        if not 0 < n_small_batch < n_large_batch < math.inf:
            raise InputError(
                f"The batch sizes must satisfy 0 < small < large, but are {n_small_batch} and "
                f"{n_large_batch}. With one process they are equal: use curv.Monitor there."
            )
        small, large = float(sq_norm_small_batch), float(sq_norm_large_batch)
        if small < 0 or large < 0:
            raise InputError(f"Squared norms cannot be negative, but are {small} and {large}.")
        if math.isfinite(small + large):  # one overflow would otherwise make the averages NaN forever
            sq_norm, variance = two_batch(small, large, float(n_small_batch), float(n_large_batch))
            self.ema_sq_norm = self.beta * self.ema_sq_norm + (1 - self.beta) * sq_norm
            self.ema_var = self.beta * self.ema_var + (1 - self.beta) * variance
            self.beta_cumprod *= self.beta
            self.gradient_noise_scale = max(self.ema_var, self.eps) / max(self.ema_sq_norm, self.eps)
        return self.gradient_noise_scale

    def get_gns(self) -> float:
        """The noise scale, or NaN before any update."""
        return self.gradient_noise_scale

    def get_stats(self) -> tuple[float, float]:
        """The debiased averages of ‖∇L‖² and tr Σ, or NaNs before any update."""
        weight = (1 - self.beta_cumprod) or math.nan
        return self.ema_sq_norm / weight, self.ema_var / weight

    def state_dict(self) -> dict[str, float]:
        """The whole state, as floats."""
        return {key: getattr(self, key) for key in _KEYS}

    def load_state_dict(self, state_dict: Mapping[str, float]) -> None:
        """Resume from `state_dict()`, ours or k-diffusion's. A state that is refused changes nothing."""
        try:
            beta, eps, sq_norm, variance, cumprod, scale = (float(state_dict[key]) for key in _KEYS)
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"The state must hold the numbers {', '.join(_KEYS)} ({error!r}).") from error
        if not (0 <= beta < 1 and eps > 0):
            raise InputError(f"beta must lie in [0, 1) and eps be positive, but they are {beta} and {eps}.")
        self.beta, self.eps, self.beta_cumprod = beta, eps, cumprod
        self.ema_sq_norm, self.ema_var, self.gradient_noise_scale = sq_norm, variance, scale


_KEYS = ("beta", "eps", "ema_sq_norm", "ema_var", "beta_cumprod", "gradient_noise_scale")
