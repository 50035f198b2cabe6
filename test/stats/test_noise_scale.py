import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import curv
from curv._rows.norms import sq_norm
from curv._stats.noise_scale import two_batch


@given(st.integers(2, 30), st.integers(0, 1000))
def test_single_examples_give_the_sample_variance(n, seed):
    g = 1 + torch.randn(n, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    signal, variance = two_batch(g.square().sum(1).mean(), g.mean(0).square().sum(), 1, n)
    torch.testing.assert_close(variance, g.var(0).sum())
    torch.testing.assert_close(signal, (g @ g.T)[~torch.eye(n, dtype=torch.bool)].mean())


def test_averages_are_taken_before_the_ratio_and_debiased():
    scale = curv.GradientNoiseScale(beta=0.5)
    for signal, variance in [(1, 8), (4, 2)]:
        value = scale.update(signal + variance / 2, signal + variance / 8, 2, 8)
    assert scale.get_stats() == pytest.approx((3, 4))
    assert value == scale.get_gns() == pytest.approx(4 / 3)


def test_everything_is_nan_before_an_update():
    scale = curv.GradientNoiseScale()
    assert all(map(math.isnan, [scale.get_gns(), *scale.get_stats()]))


def test_a_negative_average_is_floored():
    assert curv.GradientNoiseScale(beta=0, eps=0.01).update(4, 1, 1, 2) == pytest.approx(600)


@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_an_overflow_changes_nothing(bad):
    scale = curv.GradientNoiseScale()
    scale.update(torch.tensor(9.0), torch.tensor(3.0), 1, 4)
    before = scale.state_dict()
    assert scale.update(bad, bad, 1, 4) == pytest.approx(8)
    assert scale.state_dict() == before
    assert {type(value) for value in before.values()} == {float}


@pytest.mark.parametrize("arguments", [(2, 1, 4, 4), (2, 1, 8, 4), (2, 1, 0, 4), (-2, 1, 1, 4)])
def test_impossible_measurements_are_refused(arguments):
    with pytest.raises(curv.CurvError):
        curv.GradientNoiseScale().update(*arguments)


def test_a_k_diffusion_checkpoint_resumes():
    state = {
        "beta": 0.5,
        "eps": 1e-8,
        "ema_sq_norm": 0.5,
        "ema_var": 4.0,
        "beta_cumprod": 0.5,
        "gradient_noise_scale": 8.0,
    }
    scale = curv.GradientNoiseScale()
    scale.load_state_dict(state)
    for broken in [{"beta": 0.1}, {**state, "beta": 1}, {**state, "ema_var": None}]:
        with pytest.raises(curv.CurvError, match="beta"):
            scale.load_state_dict(broken)
    assert scale.state_dict() == state
    assert scale.update(5, 4.25, 2, 8) == pytest.approx(4 / 3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("size", [0, 7, 3_000_001])
def test_sq_norm_stays_accurate_and_does_not_overflow(dtype, size):
    x = (300 + torch.rand(size)).to(dtype)
    assert float(sq_norm(x)) == pytest.approx(float(x.double().square().sum()), rel=1e-6)
