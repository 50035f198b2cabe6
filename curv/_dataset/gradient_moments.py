"""From the sources' group sums to their norms, variances and cosines, with jackknife intervals.

The squared norm of a mean of n gradients is too large by tr Σ / n, so noise shrinks a plain cosine towards zero.
Products of gradients from different groups have no such bias, even if two sources share their examples.
"""

import math
from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import combinations_with_replacement
from operator import add
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from curv._dataset.group_sums import GROUPS, GroupSums
from curv._stats.estimate import NO_INTERVAL, Estimate, columns_of, ratio_estimate, student_quantile, undefined

if TYPE_CHECKING:
    import pandas as pd

_ONE_DRAW = "not corrected for noise, which takes more than one batch or example"
_KEPT = np.concatenate([np.ones((1, GROUPS)), 1 - np.eye(GROUPS)])  # all groups, then each left out in turn


class Comparison(NamedTuple):
    """`cosine[a, b]`, `norm[a]` and `variance[a]`, for sources a and b."""

    cosine: dict[tuple[str, str], Estimate]
    norm: dict[str, Estimate]
    variance: dict[str, Estimate]

    def to_pandas(self) -> "pd.DataFrame":
        """A row for each `source`. The columns are `norm`, `variance`, and `cosine_{other}` for each source, all with
        `_low` and `_high` for their intervals."""
        import pandas as pd

        return pd.DataFrame(table_rows(self)).set_index("source")


def table_rows(comparison: Comparison) -> list[dict[str, object]]:
    cosine, norm, variance = comparison
    return [
        {
            "source": name,
            **columns_of(norm=norm[name], variance=variance[name]),
            **columns_of(**{f"cosine_{other}": cosine[name, other] for other in norm}),
        }
        for name in norm
    ]


class _Moments(NamedTuple):
    """For S sources and G groups. They add over parameters."""

    squares: np.ndarray  # (S, G): Σ ‖g‖² over a group
    products: np.ndarray  # (S, G, S, G): inner products of the groups' sums, perhaps from sketches
    whole: np.ndarray  # (S, S): those of the sums over all groups, always exact


def compared(sums: Mapping[str, GroupSums], factors: Sequence[float]) -> tuple[Comparison, dict[str, Comparison]]:
    """Compares all parameters together, and each alone. A source's gradients are its sums' times its factor."""
    moments = {name: _moments(sums, name, np.array(factors)) for name in next(iter(sums.values())).by_parameter}
    total = _Moments(*(reduce(add, parts) for parts in zip(*moments.values(), strict=True)))
    with np.errstate(divide="ignore", invalid="ignore"):  # too few groups give NaN, which becomes a reason
        return _comparison(total, sums), {name: _comparison(each, sums) for name, each in moments.items()}


def _moments(sums: Mapping[str, GroupSums], name: str, factors: np.ndarray) -> _Moments:
    parts = [source.by_parameter[name] for source in sums.values()]
    by_group = torch.stack([part.by_group for part in parts])
    vectors = by_group[:, :, :-1].flatten(0, 1)
    totals = [part.total if len(part.total) else part.by_group[:, :-1].sum(0) for part in parts]
    whole = torch.stack([first @ second for first in totals for second in totals]).view(len(parts), -1).cpu().numpy()
    products = (vectors @ vectors.T).view(*by_group.shape[:2], -1, GROUPS).cpu().numpy()
    both = np.outer(factors, factors)
    squares = by_group[:, :, -1].cpu().numpy() * factors[:, None] ** 2
    return _Moments(squares, products * both[:, None, :, None], whole * both)


def _comparison(moments: _Moments, sums: Mapping[str, GroupSums]) -> Comparison:
    counts = np.array([each.counts.tolist() for each in sums.values()])
    draws = np.array([each.draws.tolist() for each in sums.values()])
    # Each array has the value from all the data first, and then the jackknife's replicates.
    whole = np.einsum("rj,ajbk,rk->abr", _KEPT, moments.products, _KEPT)
    whole[:, :, 0] = moments.whole
    n = counts @ _KEPT.T
    same_group = np.einsum("ajbj,rj->abr", moments.products, _KEPT)
    between = (whole - same_group) / (n[:, None] * n - np.einsum("aj,bj,rj->abr", counts, counts, _KEPT))
    plain = whole / (n[:, None] * n)

    result, names = Comparison({}, {}, {}), list(sums)
    for a, name in enumerate(names):
        variance = (moments.squares[a] @ _KEPT.T - whole[a, a] / n[a]) / (draws[a] @ _KEPT.T - 1)
        result.norm[name], result.variance[name] = _norm_and_variance(plain[a, a], variance, n[a], draws[a])
    for a, b in combinations_with_replacement(range(len(names)), 2):
        if not (plain[a, a, 0] and plain[b, b, 0]):
            cosine = undefined(f"{names[b if plain[a, a, 0] else a]!r} has no gradient")
        elif a == b:
            cosine = Estimate(1.0, 1.0, 1.0, True)
        elif min(draws[a].sum(), draws[b].sum()) < 2:
            value = plain[a, b, 0] / math.sqrt(plain[a, a, 0]) / math.sqrt(plain[b, b, 0])
            cosine = Estimate(float(value), math.nan, math.nan, False, _ONE_DRAW)
        else:
            weaker = min(a, b, key=lambda each: between[each, each, 0] / plain[each, each, 0])
            cosine = _cosine(between[a, b], between[a, a], between[b, b], draws[[a, b]] > 0, names[weaker])
        result.cosine[names[a], names[b]] = result.cosine[names[b], names[a]] = cosine
    return result


def _radius(replicates: np.ndarray) -> float:
    """Half the width of the jackknife's 95% interval."""
    return student_quantile(len(replicates)) * math.sqrt((len(replicates) - 1) * replicates.var())


def _norm_and_variance(
    plain: np.ndarray, variance: np.ndarray, n: np.ndarray, draws: np.ndarray
) -> tuple[Estimate, Estimate]:
    """`plain` is the squared norm of the sample's mean."""
    length = math.sqrt(max(plain[0], 0))
    if draws.sum() < 2:
        return Estimate(length, math.nan, math.nan, False, _ONE_DRAW), undefined(
            "it takes more than one batch or example"
        )
    spread = max(float(variance[0]), 0.0)  # identical gradients leave a rounding error of either sign

    def corrected(sample_norm: float) -> float:
        return math.sqrt(max(max(sample_norm, 0) ** 2 - spread / n[0], 0))

    if draws.sum() < 3:
        norm, noise = (Estimate(each, math.nan, math.nan, False, NO_INTERVAL) for each in (corrected(length), spread))
        return norm, noise
    # The errors are nearer to normal in the sample's norm than in its square, and in the variance's logarithm.
    margin = _radius((plain - variance / n)[1:][draws > 0])
    radius = min(margin / (2 * length) if length else math.inf, 2 * math.sqrt(margin + spread / n[0]))
    ratio = math.exp(min(_radius(variance[1:][draws > 0]) / spread, 700)) if spread else 1
    norm = Estimate(corrected(length), corrected(length - radius), corrected(length + radius), True)
    return norm, Estimate(spread, spread / ratio, spread * ratio, True)


def _cosine(product: np.ndarray, first: np.ndarray, second: np.ndarray, occupied: np.ndarray, weaker: str) -> Estimate:
    """⟨a, b⟩ / ‖a‖‖b‖ from estimates of that product and of both squared norms. `occupied` is (2, groups)."""
    unresolved = f"the mean gradient of {weaker!r} cannot be told from zero"
    if min(first[0], second[0]) <= 0:
        return Estimate(math.nan, -1.0, 1.0, False, unresolved)
    lengths = math.sqrt(first[0]) * math.sqrt(second[0]) * (first / first[0] + second / second[0]) / 2  # linearised
    shifted, used = product + lengths, occupied.any(0)  # for 1 + cosine, which is not negative
    quantile = student_quantile(int(occupied.sum(1).min()))
    ratio = ratio_estimate(shifted[0], lengths[0], shifted[1:][used], lengths[1:][used], quantile=quantile)
    value, low, high = (float(np.clip(each - 1, -1, 1)) for each in (ratio.value, ratio.low, ratio.high))
    if ratio.resolved or ratio.reason:
        return Estimate(value, low, high, ratio.resolved, ratio.reason)
    return Estimate(value, -1.0, 1.0, False, unresolved)
