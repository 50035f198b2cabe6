"""`Estimate`, a number with its 95% interval, and the intervals for a mean and for a ratio."""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import cache
from operator import mul
from typing import TYPE_CHECKING, SupportsFloat

import numpy as np

from curv._html import html_table

if TYPE_CHECKING:
    import pandas as pd

NO_INTERVAL = "an interval needs at least two independent samples"


@dataclass(frozen=True)
class Estimate:
    """An estimated `value`, with the ends `low` and `high` of its 95% interval.

    It is `resolved` when the interval is bounded. For a ratio whose denominator may be zero, `high` is infinite and
    only the lower bound `low` is informative. Where a number is NaN, `reason` says why.

    >>> print(Estimate(120.0, 95.2, 161.0, True))
    120 (95%: 95.2 to 161)
    """

    value: float
    low: float
    high: float
    resolved: bool
    reason: str = ""

    def __float__(self) -> float:
        return self.value

    def __str__(self) -> str:
        if math.isnan(self.value):
            return f"undefined: {self.reason}"
        if math.isnan(self.low):
            return f"{rounded(self.value)} ({self.reason})"
        if not self.resolved:
            has_bound = not self.reason or math.isinf(self.high)  # else the interval is all that is possible
            return f"not resolved (at least {rounded(self.low)})" if has_bound else f"not resolved: {self.reason}"
        if self.low == self.high:
            return f"{rounded(self.value)} (no sampling error)"
        return f"{rounded(self.value)} (95%: {rounded(self.low)} to {rounded(self.high)})"

    def _repr_html_(self) -> str:
        numbers = [rounded(x) for x in (self.value, self.low, self.high)]
        status = "yes" if self.resolved else f"no: {self.reason}" if self.reason else "no"
        return html_table(["value", "low (95%)", "high (95%)", "resolved"], [[*numbers, status]])

    def to_pandas(self) -> "pd.DataFrame":
        """One row, with a column for each field."""
        import pandas as pd

        return pd.DataFrame([asdict(self)])


def columns_of(**estimates: Estimate) -> dict[str, float]:
    """One row of a table: each estimate's value under its name, and its interval under `{name}_low` and `_high`."""
    return {
        name + suffix: number
        for name, estimate in estimates.items()
        for suffix, number in (("", estimate.value), ("_low", estimate.low), ("_high", estimate.high))
    }


def undefined(reason: str) -> Estimate:
    return Estimate(math.nan, math.nan, math.nan, False, reason)


def exact(value: float) -> Estimate:
    return Estimate(value, value, value, True)


def mean_estimate(samples: Iterable[SupportsFloat], *, offset: float = 0.0) -> Estimate:
    """`offset` plus the mean of independent samples, with Student's interval."""
    values = np.array(list(map(float, samples)))
    if not len(values) or not np.isfinite(values).all():
        return undefined("the samples are not finite" if len(values) else "there are no samples")
    mean = offset + float(values.mean())
    if len(values) < 2:
        return Estimate(mean, math.nan, math.nan, False, NO_INTERVAL)
    radius = student_quantile(len(values)) * float(values.std(ddof=1)) / math.sqrt(len(values))
    return Estimate(mean, mean - radius, mean + radius, True)


def ratio_estimate(
    numerator: float,
    denominator: float,
    numerator_replicates: Iterable[SupportsFloat],
    denominator_replicates: Iterable[SupportsFloat],
    *,
    covariance_scale: float = 1.0,
    quantile: float | None = None,
) -> Estimate:
    """The ratio of two quantities whose true values are not negative, with Fieller's (1954) interval.

    Replicate k is the quantity computed with group k left out; only differences between replicates matter.
    The interval holds each r for which `numerator − r · denominator` is within t jackknife errors of zero.
    `covariance_scale` multiplies the jackknife's covariance, as a finite-population correction. `quantile` replaces t.
    """
    # Plain Python is faster than NumPy here: the Monitor calls this once a step, with cold CPU caches.
    tops, bottoms = list(map(float, numerator_replicates)), list(map(float, denominator_replicates))
    groups = len(tops)
    if not (math.isfinite(numerator) and math.isfinite(denominator)):
        return undefined("the gradients are not finite")
    if numerator == 0 and denominator == 0:
        return undefined("there is no gradient")
    value = numerator / denominator if denominator > 0 else math.inf
    if covariance_scale == 0 and denominator > 0:
        return exact(value)
    if groups < 2 or not math.isfinite(sum(tops) + sum(bottoms)):
        return Estimate(value, math.nan, math.nan, False, NO_INTERVAL)

    unit = max(abs(numerator), abs(denominator))  # fourth powers follow, which could underflow
    tops, bottoms = _centred(tops, unit), _centred(bottoms, unit)
    width = (quantile or student_quantile(groups)) ** 2 * covariance_scale * (groups - 1) / groups
    # The truth is not negative, so a denominator below zero is no stronger evidence than one at zero.
    top, bottom = numerator / unit, max(denominator, 0.0) / unit
    a = bottom * bottom - width * sum(map(mul, bottoms, bottoms))  # the interval is where a r² − 2 b r + c ≤ 0
    b = top * bottom - width * sum(map(mul, tops, bottoms))
    c = top * top - width * sum(map(mul, tops, tops))
    root = math.sqrt(max(b * b - a * c, 0.0))
    if a > 0:
        low, high = min((b - root) / a, value), max((b + root) / a, value)
        return Estimate(value, max(low, 0.0) if value >= 0 else low, high, True)
    low = c / (b + root) if numerator > 0 and c > 0 and b + root > 0 else 0.0
    return Estimate(value, min(low, value), math.inf, False)


def rounded(number: float) -> str:
    """Format with three significant digits, or as a whole number between a thousand and ten million."""
    return f"{number:,.0f}" if 999.5 <= abs(number) < 1e7 else f"{number:.3g}"


def _centred(values: list[float], unit: float) -> list[float]:
    mean = math.fsum(values) / len(values)
    return [(value - mean) / unit for value in values]


@cache
def student_quantile(samples: int) -> float:
    """The 97.5% quantile of Student's t for a mean of this many samples."""
    from scipy.special import stdtrit

    return float(stdtrit(samples - 1, 0.975))
