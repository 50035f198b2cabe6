"""Fits the critical batch size to the steps that each batch size needed."""

import math
from collections.abc import Mapping

import numpy as np

from curv._stats.estimate import Estimate

GROWTH, GROWTH_ERROR = 0.5, 0.2  # B grows as the run's length to this power, with this error (Bergsma et al. 2025)
LEAST_ERROR = 0.12  # the smallest standard error of log(steps); the data order alone causes this much


def fitted(steps: Mapping[int, float], error: float = 0.0) -> Estimate:
    """B in steps = S_min (1 + B / size), by least squares on the logarithms, with its profile interval.

    `error` is the standard error of each logarithm. The misfit takes its place where that is larger.
    """
    sizes, counts = np.array(list(steps.items())).T
    candidates = np.geomspace(sizes.min() / 64, sizes.max() * 64, 2001)
    misfit = np.log(counts / (1 + candidates[:, None] / sizes)).var(axis=1) * len(sizes)
    variance = max(LEAST_ERROR**2, error**2, misfit.min() / max(len(sizes) - 2, 1))
    plausible = misfit <= misfit.min() + 4 * variance
    low = 0.0 if plausible[0] else float(candidates[plausible][0])
    high = math.inf if plausible[-1] else float(candidates[plausible][-1])
    return Estimate(float(candidates[misfit.argmin()]), low, high, high < math.inf)


def extrapolated(critical: Estimate, stretch: float, growth_error: float = GROWTH_ERROR) -> Estimate:
    """The size for a run `stretch` times as long, with an interval that widens with the stretch."""
    value, spread = critical.value * stretch**GROWTH, growth_error * math.log(stretch)
    below = math.log(critical.value / critical.low) if critical.low else math.inf
    above = math.log(critical.high / critical.value)
    low, high = value / math.exp(math.hypot(below, spread)), value * math.exp(math.hypot(above, spread))
    return Estimate(value, low, high, critical.resolved)


def vertex(below: float, at: float, above: float) -> float:
    """Where the parabola through three losses, at -1, 0 and 1, is lowest; kept within half a unit."""
    curvature = below - 2 * at + above
    return float(np.clip((below - above) / (2 * curvature), -0.5, 0.5)) if 0 < curvature < math.inf else 0.0
