import math
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import curv
from curv._snr.samples import jackknifed_snr

pytestmark = pytest.mark.filterwarnings("ignore:The noise of")  # most samples here are pure noise


@given(st.integers(2, 9), st.integers(1, 7), st.sampled_from([0, 1e4]), st.booleans())
def test_equals_the_definition(count, size, offset, unbiased):
    samples = torch.randn(count, size) + offset
    before = samples.clone()
    exact = samples.double().numpy()
    var = exact.var(0, ddof=unbiased).sum()
    mean = (exact.mean(0) ** 2).sum() - unbiased * var / count
    assert curv.gradient_snr(samples, unbiased=unbiased) == pytest.approx((mean / (var + 1e-8), mean, var), 1e-9)
    assert torch.equal(samples, before)


def test_every_form_of_gradient_gives_the_same():
    samples = torch.randn(5, 6, dtype=torch.float64)
    expected = curv.gradient_snr(samples.clone())
    forms = [
        samples.numpy(),
        samples.tolist(),
        torch.view_as_complex(samples.view(5, 3, 2)),
        samples.view(5, 2, 3),
        [(g[:2], None, g[2:].view(2, 2).to_sparse()) for g in samples],
        [dict([("a", g[:3]), ("b", g[3:])][:: (-1) ** i]) for i, g in enumerate(samples)],
        ((part for part in g.split(2)) for g in samples),
    ]
    for form in forms:
        assert curv.gradient_snr(form) == pytest.approx(expected, rel=1e-12)


def test_a_stream_is_not_kept_and_may_reuse_its_buffer():
    samples, buffer, seen = torch.randn(20, 3).double(), torch.empty(3).double(), []

    def fresh():
        for sample in samples:
            assert sum(reference() is not None for reference in seen) <= 1
            seen.append(weakref.ref(copy := sample.clone()))
            yield copy

    assert curv.gradient_snr(fresh()) == curv.gradient_snr(buffer.copy_(sample) for sample in samples)


def test_the_unbiased_form_sees_below_one_over_s():
    samples = torch.randn(16, 200_000) + 0.1
    assert curv.gradient_snr(samples).snr > 1 / 16
    assert curv.gradient_snr(samples, unbiased=True).snr == pytest.approx(0.01, rel=0.06)


def test_without_noise():
    assert curv.gradient_snr(torch.ones(3, 2), eps=0).snr == math.inf
    assert math.isnan(curv.gradient_snr(torch.zeros(3, 2), eps=0).snr)


@pytest.mark.parametrize(
    ("gradients", "message"),
    [
        ([], "at least 2"),
        (torch.ones(1, 3), "at least 2"),
        (torch.ones(3), "this is one"),
        (np.ones(3), "this is one"),
        (None, "not a NoneType"),
        ([[("weight", torch.ones(3))]] * 2, "holds a tuple"),
        ([torch.ones(3), torch.ones(1)], "Gradient 2 has other"),
        ([(torch.ones(3), None), (None, torch.ones(3))], "Gradient 2 has other"),
        ([[None], [None]], "no tensors"),
        (torch.tensor([[1.0], [2.0], [math.inf]]), "Gradient 3 is not finite"),
    ],
)
def test_bad_input(gradients, message):
    with pytest.raises(curv.CurvError, match=message):
        curv.gradient_snr(gradients)


def test_the_jackknife_interval_covers_the_truth():
    generator, covered = np.random.default_rng(0), 0
    scales = 1 / np.arange(1, 21)
    for _ in range(400):
        samples = torch.from_numpy(generator.normal(0.3, scales, (64, 20)))
        mean = samples.mean(0)
        *_, snr = jackknifed_snr(float(mean @ mean), (samples - mean).square().sum(1), (samples - mean) @ mean)
        covered += snr.low <= 20 * 0.09 / (scales**2).sum() <= snr.high
    assert snr.value == pytest.approx(curv.gradient_snr(samples, eps=0, unbiased=True).snr)
    assert 0.91 < covered / 400 < 0.98


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("scale", "mean", "remedy"), [(1e-6, 1, {"eps": 0}), (1, 0, {"unbiased": True})])
def test_a_default_that_decides_the_result_gets_a_warning(scale, mean, remedy):
    gradients = scale * (mean + torch.randn(20, 50))
    with pytest.warns(RuntimeWarning, match="Pass {}={}".format(*next(iter(remedy.items())))):
        curv.gradient_snr(gradients)
    curv.gradient_snr(gradients, **remedy)
