"""Signal-to-noise ratios of sampled gradients."""

import math
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from curv._errors import InputError, from_signal_handler
from curv._options import number
from curv._stats.estimate import Estimate, ratio_estimate
from curv._torch import in_float64


class GradientSNR(NamedTuple):
    snr: float
    mean_sq_norm: float
    var_sum: float


def ratio(signal: float, noise: float) -> float:
    """Infinite for a signal without noise, and NaN where there is neither."""
    return signal / noise if noise else math.inf if signal else math.nan


def gradient_snr(gradients: Tensor | Iterable[Any], *, eps: float = 1e-8, unbiased: bool = False) -> GradientSNR:
    """Return `(snr, mean_sq_norm, var_sum)` of S gradient samples: `snr = ‖mean‖² / (Σ variance + eps)`.

    `gradients` is an (S, D) tensor or any iterable of gradients, read once (Welford 1962) in memory that does
    not grow with S. A gradient is a tensor, or a sequence or mapping of tensors, in which None is skipped.

    By default the variance divides by S, and ‖mean‖² holds 1/S of the noise, so the ratio cannot fall much
    below 1/S. With `unbiased`, the variance divides by S − 1 and that share is taken off ‖mean‖², which can
    then come out negative. `eps` is absolute: pass 0 for small gradients. A warning says when either matters.

    >>> gradient_snr(torch.tensor([[1.0, 2.0], [3.0, 2.0]]), eps=0)
    GradientSNR(snr=8.0, mean_sq_norm=8.0, var_sum=1.0)
    """
    eps = number("eps", eps)
    if isinstance(gradients, Mapping) or getattr(gradients, "ndim", 2) < 2:
        raise InputError("gradient_snr takes several gradients, as an (S, D) tensor or an iterable; this is one.")
    if not isinstance(gradients, Iterable):
        raise InputError(f"gradient_snr takes an (S, D) tensor or an iterable, not a {type(gradients).__name__}.")
    count, squares, mean, first_layout = 0, 0.0, torch.zeros(0), None
    for count, gradient in enumerate(gradients, 1):
        layout, flat = _flattened(gradient)
        if count == 1:
            mean, first_layout = flat.clone(), layout
        if layout != first_layout:
            raise InputError(
                f"Gradient {count} has other parts or shapes than the first. Pass zeros, not None, "
                "for a parameter that only some samples use."
            )
        deviation = flat.sub_(mean)
        squares += float(deviation @ deviation) * (count - 1) / count
        if not math.isfinite(squares):
            raise InputError(f"Gradient {count} is not finite.")
        mean.add_(deviation, alpha=1 / count)
    if count < 2:
        raise InputError(f"A variance needs at least 2 gradients, not {count}.")
    noise = squares / (count - 1 if unbiased else count)
    signal = float(mean @ mean) - (noise / count if unbiased else 0)
    if 0 < noise < 100 * eps:
        message = f"`eps` ({eps:g}) lowers the SNR by over 1%, since the variance is only {noise:.2g}. Pass eps=0."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    if not unbiased and signal * (count - 1) < 2 * noise:
        message = (
            f"The noise of {count} samples makes up over half of ‖mean‖², so the SNR is too high. Pass unbiased=True."
        )
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return GradientSNR(ratio(signal, noise + eps), signal, noise)


def _flattened(gradient: Any) -> tuple[dict[Any, torch.Size], Tensor]:
    """The shapes of a gradient's parts, and a float64 copy of them all."""
    if not isinstance(gradient, Mapping):
        several = isinstance(gradient, Iterable) and not hasattr(gradient, "shape")
        gradient = dict(enumerate(gradient if several else [gradient]))
    parts = {key: _real(gradient[key]) for key in sorted(gradient) if gradient[key] is not None}
    if not parts:
        raise InputError("A gradient holds no tensors. Was backward() called?")
    flat = torch.cat([in_float64(part.flatten()) for part in parts.values()])
    return {key: part.shape for key, part in parts.items()}, flat


def _real(part: Any) -> Tensor:
    try:
        tensor = part.detach().to_dense() if isinstance(part, Tensor) else torch.from_numpy(np.array(part))
    except (TypeError, ValueError, RuntimeError) as error:
        if from_signal_handler(error):
            raise
        raise InputError(f"A gradient must consist of tensors, but it holds a {type(part).__name__}.") from error
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def jackknifed_snr(mean_sq_norm: float, sq_norms: Tensor, products: Tensor) -> tuple[float, float, Estimate]:
    """Unbiased signal and noise of S samples, and their ratio with an interval from leaving each one out.

    `sq_norms` and `products` hold ‖d‖² and ⟨d, mean⟩ for each sample's deviation d from the samples' mean.
    """
    count = len(sq_norms)
    noise = float(sq_norms.sum()) / (count - 1)
    signal = mean_sq_norm - noise / count
    noises = (sq_norms.sum() - sq_norms * count / (count - 1)) / (count - 2)
    signal_changes = (sq_norms / (count - 1) - 2 * products - noises) / (count - 1)
    return signal, noise, ratio_estimate(signal, noise, signal_changes, noises)
