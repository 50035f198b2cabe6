"""The matrix-free solvers and estimators, against dense linear algebra."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from curv import CurvError
from curv._linalg import hutchinson
from curv._linalg.lanczos import lanczos
from curv._linalg.matrix import Matrix, norm
from curv._linalg.minres import solve


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def with_spectrum(values, dtype=torch.float64, **options):
    values = torch.as_tensor(values, dtype=torch.float64)
    basis = torch.linalg.qr(torch.randn(len(values), len(values), dtype=torch.float64, generator=seeded(9))).Q
    dense = basis * values @ basis.T
    rounded = dense.to(dtype)
    return Matrix(lambda v: v @ rounded, len(values), dtype, dense.device, **options), dense


def pairs_of(matrix, k, largest=True, tol=1e-9, max_products=5000):
    return lanczos(matrix, k, largest=largest, tol=tol, max_products=max_products, generator=seeded())


@settings(max_examples=60)
@given(
    st.lists(st.integers(-4, 4), min_size=1, max_size=90),
    st.floats(0, 1),
    st.booleans(),
    st.sampled_from([torch.float32, torch.float64]),
    st.sampled_from([1e-20, 1.0, 1e20]),
)
@example([0] * 80, 0.02, True, torch.float32, 1.0)
@example([3] * 80, 0.02, False, torch.float64, 1.0)
@example([1, 2, 2, 2, 0], 1.0, True, torch.float64, 1.0)
def test_eigenpairs_with_repeats_and_any_k(spectrum, share, largest, dtype, scale):
    values = scale * torch.tensor(spectrum, dtype=torch.float64)
    matrix, dense = with_spectrum(values, dtype)
    k = max(1, round(share * len(values)))
    pairs = pairs_of(matrix, k, largest)
    vectors, atol = pairs.vectors.double(), 200 * matrix.eps
    assert pairs.converged
    assert_close(pairs.values.double(), values.sort(descending=largest).values[:k], rtol=0, atol=atol * scale)
    assert_close(vectors.T @ vectors, torch.eye(k).double(), rtol=0, atol=atol)
    assert_close(dense @ vectors, vectors * pairs.values, rtol=0, atol=max(atol, 1e-8) * scale)


@pytest.mark.parametrize(("k", "capacity"), [(1, 6), (1, 1000), (3, 18), (3, 25), (4, 1000)])
def test_restarts_keep_the_eigenpairs_and_their_residuals(k, capacity):
    values = torch.linspace(-1, 1, 150).double() ** 3
    matrix, dense = with_spectrum(values, capacity=capacity)
    pairs = pairs_of(matrix, k, tol=1e-7)
    assert pairs.converged
    assert_close(pairs.values, values.flip(0)[:k])
    true_residuals = (dense @ pairs.vectors - pairs.vectors * pairs.values).norm(dim=0)
    assert_close(pairs.residuals, true_residuals, rtol=1e-3, atol=1e-13)


def test_lanczos_says_when_it_ran_out_of_products():
    matrix, dense = with_spectrum(torch.linspace(0, 1, 200))
    pairs = pairs_of(matrix, 2, max_products=11)
    assert not pairs.converged
    assert pairs.products == 10
    assert_close(pairs.residuals, (dense @ pairs.vectors - pairs.vectors * pairs.values).norm(dim=0))


def test_an_outlier_above_a_flat_spectrum_is_found():
    diagonal = torch.ones(1_000_000)
    diagonal[7] = 1.05
    matrix = Matrix(lambda v: v * diagonal, len(diagonal), diagonal.dtype, diagonal.device)
    assert pairs_of(matrix, 1, tol=1e-4).values.item() == pytest.approx(1.05, rel=1e-5)


def test_long_float32_norms_keep_their_digits():
    assert norm(torch.full((20_000_000,), 0.1)) == pytest.approx(0.1 * 20_000_000**0.5, rel=2e-5)


@given(st.lists(st.integers(-30, 30), min_size=1, max_size=60), st.sampled_from([0.01, 0.5]))
@example([-1, 1], 0.0)
def test_solve_with_an_indefinite_matrix(spectrum, damping):
    matrix, dense = with_spectrum(spectrum)
    target = torch.randn(matrix.size, dtype=torch.float64)
    expected = torch.linalg.solve(dense + damping * torch.eye(matrix.size).double(), target)
    assert_close(solve(matrix, target, damping, tol=1e-11, max_products=1000), expected)
    assert not solve(matrix, 0 * target, damping, tol=1e-11, max_products=1000).any()


@pytest.mark.parametrize(
    ("spectrum", "damping", "max_products"),
    [([0, 0, 0], 0, 100), ([0, 1, 2], 0, 100), ([-2, 1, 3], 2, 100), (range(1, 99), 0, 5)],
)
def test_solve_raises_if_it_does_not_converge(spectrum, damping, max_products):
    matrix, _ = with_spectrum(list(spectrum))
    with pytest.raises(CurvError, match="did not converge"):
        solve(matrix, torch.randn(matrix.size), damping, tol=1e-8, max_products=max_products)


TERMS = [
    (hutchinson.trace_sample, torch.trace),
    (hutchinson.sq_norm_sample, lambda dense: dense.square().sum()),
    (hutchinson.diagonal_sample, torch.diag),
]


@pytest.mark.parametrize(("term", "truth"), TERMS)
def test_intervals_cover_about_95_percent(term, truth):
    index = torch.arange(1, 101)
    matrix, dense = with_spectrum(torch.where(index % 3 == 0, -1, 1) / index)
    runs = [hutchinson.deflated_sum(matrix, term, 24, seeded(seed)) for seed in range(200)]
    covered = torch.stack([(value - truth(dense)).abs() <= margin for value, margin in runs])
    assert 0.90 <= covered.double().mean() <= 0.99


@pytest.mark.parametrize(("term", "truth"), TERMS)
@pytest.mark.parametrize("spectrum", [[5, -3, 1] + [0] * 60, [0] * 40, range(20)])
def test_low_rank_and_small_matrices_are_summed_exactly(term, truth, spectrum):
    matrix, dense = with_spectrum(list(spectrum))
    value, margin = hutchinson.deflated_sum(matrix, term, 20, seeded())
    assert_close(value, truth(dense))
    assert margin.max() < 1e-12


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("spectrum", [[0] * 5, [2], [-1] * 10 + [0] * 60 + [5] * 30, range(-20, 80)])
def test_quadrature_matches_the_moments_of_its_probes(spectrum, dtype):
    matrix, dense = with_spectrum(list(spectrum), dtype)
    nodes, weights, _ = hutchinson.quadrature(matrix, 11, 30, seeded())
    probes = matrix.signs(11, seeded()).double()
    for power in range(6):
        expected = (probes @ dense.matrix_power(power) * probes).mean(1)
        assert_close((weights * nodes**power).sum(1), expected, rtol=1000 * matrix.eps, atol=1e-12)


def test_solvers_refuse_when_their_vectors_do_not_fit():
    matrix, _ = with_spectrum(range(50), capacity=3)
    for call in (
        lambda: pairs_of(matrix, 1),
        lambda: solve(matrix, torch.ones(50), 1, tol=1e-3, max_products=9),
        lambda: hutchinson.quadrature(matrix, 1, 5, seeded()),
        lambda: hutchinson.deflated_sum(matrix, hutchinson.trace_sample, 20, seeded()),
    ):
        with pytest.raises(CurvError, match="memory_limit"):
            call()
