"""Fits the critical batch size to the steps that each size needed, and the best rate to the branches' losses."""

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


def lowest_point(losses: Mapping[float, float], best: float) -> tuple[float, float]:
    """The minimum of the parabola through the three evenly spaced points nearest `best`, and its value."""
    near = sorted(sorted(losses, key=lambda x: abs(x - best))[:3])
    if len(near) < 3 or not all(math.isfinite(losses[x]) for x in near):
        return best, losses[best]
    (below, at, above), space = (losses[x] for x in near), near[1] - near[0]
    slope, curvature, offset = (above - below) / 2, below - 2 * at + above, (best - near[1]) / space
    # Losses rise steeply at too high a rate. That would pull the minimum far to the left, and far below the points.
    x = float(np.clip(-slope / curvature if curvature > 0 else 2 * offset, offset - 0.25, offset + 0.5))
    dip = max(at + slope * x + curvature * x**2 / 2 - losses[best], (losses[best] - sorted((below, at, above))[1]) / 8)
    return near[1] + space * x, losses[best] + dip
