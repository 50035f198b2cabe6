import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from curv._html import html_table
from curv._stats.estimate import Estimate, exact, mean_estimate, ratio_estimate, undefined


def ratio_of_means(a, b, **options):
    left_out = [(x.sum() - x) / (len(x) - 1) for x in (a, b)]
    return ratio_estimate(a.mean(), b.mean(), *left_out, **options)


@given(
    st.integers(0, 999),
    st.integers(3, 40),
    st.sampled_from([0.3, 1, 10]),
    st.sampled_from([1e-120, 1, 1e120]),
)
def test_the_intervals_ends_are_where_a_t_test_becomes_significant(seed, groups, mean, unit):
    rng = np.random.default_rng(seed)
    b = mean + rng.normal(size=groups)
    a = 50 + b + rng.normal(size=groups)
    estimate = ratio_of_means(a * unit, b * unit)
    assert estimate.resolved == (stats.ttest_1samp(b, 0, alternative="greater").pvalue < 0.025)
    assert estimate.value == pytest.approx(a.mean() / b.mean() if b.mean() > 0 else math.inf)
    assert math.isinf(estimate.high) != estimate.resolved
    b = b - min(b.mean(), 0)
    for end in [estimate.low, estimate.high][: 1 + estimate.resolved]:
        assert stats.ttest_1samp(a - end * b, 0).pvalue == pytest.approx(0.05)


def test_a_clearly_negative_denominator_still_gives_a_lower_bound():
    estimate = ratio_of_means(np.array([9.0, 10, 11, 10]), np.array([-5.0, -5.1, -4.9, -5.2]))
    assert (estimate.value, estimate.high, estimate.resolved) == (math.inf, math.inf, False)
    assert 0 < estimate.low < math.inf


def test_degenerate_ratios():
    assert ratio_estimate(6, 2, [1, 2], [3, 5], covariance_scale=0) == exact(3)
    assert "no gradient" in ratio_estimate(0, 0, [0, 0], [0, 0]).reason
    assert "not finite" in ratio_estimate(math.nan, 1, [0, 0], [0, 0]).reason
    alone = ratio_estimate(6, 2, [6], [2])
    assert alone.value == 3 and math.isnan(alone.low) and not alone.resolved and alone.reason


def test_mean_has_students_interval():
    samples = np.random.default_rng(0).normal(size=7)
    estimate = mean_estimate(samples, offset=3)
    assert (estimate.low, estimate.high) == pytest.approx(stats.ttest_1samp(samples + 3, 0).confidence_interval())
    assert not mean_estimate([1.0]).resolved
    assert math.isnan(mean_estimate([]).value)


def test_an_estimate_prints_with_its_interval():
    assert str(Estimate(12345.6, 999.7, 2e7, True)) == "12,346 (95%: 1,000 to 2e+07)"
    assert str(Estimate(math.inf, 40, math.inf, False)) == "not resolved (at least 40)"
    assert str(undefined("why")) == "undefined: why"
    assert "<td>no: a &lt;b&gt;</td>" in undefined("a <b>")._repr_html_()
    assert "<th>&lt;</th>" in html_table(["<"], [])
