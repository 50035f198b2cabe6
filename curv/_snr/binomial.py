"""The moments of an example's policy gradient over the binomial number of its right draws.

With p the probability of the right label y, q the distribution of the wrong labels and q̂ the histogram of
the wrong draws, the logit gradient is −a(k)(e_y − q) − b(k)(q̂ − q) for k right draws. docs/snr.md derives it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from curv._snr.advantages import ESTIMATORS, Advantage, advantages


class RolloutMoments(NamedTuple):
    """Each field is (estimators, examples)."""

    mean: Tensor  # E[a]
    variance: Tensor  # Var(a)
    label_noise: Tensor  # E[b² / (N − k)]


def binomial_grid(log_odds: Tensor, rollouts: int, *, every: bool = False) -> tuple[Tensor, Tensor]:
    """Counts k and their weights, both (examples, at most 137), that stand for Binomial(rollouts, p).

    They span Np ± (8σ + 20) in steps of 1, or of under σ/2. The error of such a sum falls as
    exp(−2π²σ²/step²) for a smooth summand, far below rounding. With `every`, the step is always 1.
    """
    log_odds = log_odds.clamp(-1e3, 1e3)[:, None]  # exp(−1000) is 0 already, and 0 · inf is not
    mean = rollouts * log_odds.sigmoid()
    sigma = (mean * (-log_odds).sigmoid()).sqrt()
    step = (sigma / 2 - 1).floor().clamp(min=1, max=1 if every else None)
    half = int(((8 * sigma + 20) / step).max().ceil())
    width = min(2 * half, rollouts) + 1
    first = (mean.round() - half * step).minimum(rollouts - (width - 1) * step).clamp(min=0)
    counts = first + step * torch.arange(width, dtype=step.dtype, device=step.device)
    log_weights = (counts - first) * log_odds - (counts + 1).lgamma() - (rollouts + 1 - counts).lgamma()
    return counts.clamp(max=rollouts), log_weights.softmax(1)  # past N, lgamma's poles give weight 0


def rollout_moments(log_odds: Tensor, rollouts: int, estimators: Sequence[Advantage]) -> RolloutMoments:
    """The moments for examples whose right label has these float64 log-odds."""
    counts, weights = binomial_grid(log_odds, rollouts)
    moments = _sums(log_odds, rollouts, estimators, counts, weights)
    for index, estimator in enumerate(estimators):
        if estimator in ESTIMATORS.values():
            continue
        # A user's advantage may jump or bend between grid points. Half of the grid then gives another answer.
        halved = weights[:, ::2] / weights[:, ::2].sum(1, keepdim=True)
        coarse = _sums(log_odds, rollouts, [estimator], counts[:, ::2], halved)[:, 0]
        rough = ~torch.isclose(coarse, moments[:, index], rtol=2e-5, atol=0).all(0)
        for example in (rough & (counts[:, 1] - counts[:, 0] > 1)).nonzero():
            grid = binomial_grid(log_odds[example], rollouts, every=True)
            moments[:, index, example] = _sums(log_odds[example], rollouts, [estimator], *grid)[:, 0]
    return RolloutMoments(*moments)


def _sums(log_odds: Tensor, rollouts: int, estimators: Sequence[Advantage], counts: Tensor, weights: Tensor) -> Tensor:
    """The three moments over this grid, as (3, estimators, examples)."""
    mean_reward = counts / rollouts
    wrong_share = (rollouts - counts) / rollouts
    per_right = mean_reward * (-log_odds).sigmoid()[:, None]
    per_wrong = wrong_share * log_odds.sigmoid()[:, None]
    noise_weights = weights * wrong_share / rollouts
    moments = []
    for estimator in estimators:
        right, wrong = advantages(estimator, mean_reward)
        a = (right * per_right).addcmul_(wrong, per_wrong, value=-1)
        mean = (weights * a).sum(1)
        variance = a.sub_(mean[:, None]).square_().mul_(weights).sum(1)
        moments.append(torch.stack([mean, variance, wrong.square().mul_(noise_weights).sum(1)]))
    return torch.stack(moments, 1)
