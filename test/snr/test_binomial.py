import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom

from curv._snr.advantages import advantage_of, grpo, maxrl, rloo
from curv._snr.binomial import binomial_grid, rollout_moments

DENOMINATORS = {rloo: lambda m: 1, grpo: lambda m: np.sqrt(m * (1 - m)) + 1e-6, maxrl: lambda m: m + 1e-6}


@given(st.lists(st.floats(-15, 15), min_size=1, max_size=4), st.sampled_from([2, 3, 64, 65, 137, 300, 2**14]))
def test_moments_equal_the_sum_over_every_count(log_odds, n):
    log_odds = torch.tensor(log_odds, dtype=torch.float64)
    k = np.arange(n + 1)
    pmf = binom.pmf(k, n, log_odds.sigmoid().numpy()[:, None])
    moments = rollout_moments(log_odds, n, list(DENOMINATORS))
    for i, denominator in enumerate(DENOMINATORS.values()):
        w = k / n * (1 - k / n) / denominator(k / n)
        mean = pmf @ w
        np.testing.assert_allclose(moments.mean[i], mean, rtol=1e-8)
        np.testing.assert_allclose(moments.variance[i], (pmf * (w - mean[:, None]) ** 2).sum(1), rtol=1e-8)
        np.testing.assert_allclose(moments.label_noise[i], pmf[:, :-1] @ (w[:-1] ** 2 / (n - k[:-1])), rtol=1e-8)


@pytest.mark.parametrize("n", [1, 7, 2**10, 2**26, 2**32])
def test_the_grid_stays_small_and_has_the_binomial_mean_and_variance(n):
    log_odds = torch.linspace(-40, 40, 801, dtype=torch.float64)
    counts, weights = binomial_grid(log_odds, n)
    assert counts.shape[1] <= 137
    mean = (weights * counts).sum(1)
    variance = (weights * (counts - mean[:, None]) ** 2).sum(1)
    torch.testing.assert_close(mean, n * log_odds.sigmoid(), rtol=2e-5, atol=0)
    inner = log_odds < 20  # above, the mean of the counts rounds to n
    expected = n * log_odds.sigmoid() * (-log_odds).sigmoid()
    torch.testing.assert_close(variance[inner], expected[inner], rtol=2e-5, atol=0)


@pytest.mark.parametrize("n", [256, 4096])
@pytest.mark.parametrize("advantage", [lambda r, m: (r - m) * (m < 0.5), lambda r, m: (r - m).clamp(-0.5, 0.5)])
def test_an_advantage_that_jumps_or_bends_is_summed_exactly(advantage, n):
    log_odds = torch.linspace(-0.5, 0.5, 41, dtype=torch.float64)
    p, m = log_odds.sigmoid()[:, None], torch.arange(n + 1).double() / n
    pmf = torch.from_numpy(binom.pmf(np.arange(n + 1), n, p))
    a = m * advantage(1, m) * (1 - p) - (1 - m) * advantage(0, m) * p
    mean = (pmf * a).sum(1)
    moments = rollout_moments(log_odds, n, [rloo, advantage_of(advantage)])
    np.testing.assert_allclose(moments.mean[1], mean, rtol=1e-4, atol=1e-14)
    np.testing.assert_allclose(moments.variance[1], (pmf * (a - mean[:, None]) ** 2).sum(1), rtol=1e-4, atol=1e-14)


def test_certain_outcomes_have_no_gradient():
    for moment in rollout_moments(torch.tensor([-torch.inf, torch.inf]).double(), 2**26, list(DENOMINATORS)):
        assert not moment.any()
