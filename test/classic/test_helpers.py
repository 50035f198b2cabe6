import math

import oracle
import pytest
import scipy.linalg
import torch
from hypothesis import given
from hypothesis import strategies as st
from problems import assert_spectrum, normal

import autograd_lib
import curv


def test_least_squares_sums_over_outputs_and_averages_over_examples():
    assert curv.least_squares(torch.ones(2, 3, 4), torch.full((2, 3, 4), 3.0)) == 24
    assert curv.least_squares(torch.tensor([1.0, 3.0]), torch.zeros(2)) == 2.5


def test_least_squares_refuses_to_broadcast():
    with pytest.raises(curv.CurvError, match=r"\(4, 1\).*\(4,\)"):
        curv.least_squares(torch.ones(4, 1), torch.ones(4))


@given(st.integers(1, 7), st.integers(1, 9), st.integers(2, 9))
def test_lyapunov_agrees_with_the_oracle(P, rows, n):
    V, G = normal(rows, P), normal(n, P)
    expected = oracle.statistics(V.T @ V, G, torch.zeros(P))
    rho, erank, values = curv.truncated_lyapunov_rho(V.T @ V, G.T.cov(correction=0).reshape(P, P))
    assert [rho, erank] == pytest.approx([expected["rho"], expected["lyap_erank"]])
    assert_spectrum(values, expected["spectra"]["lyap"], 1e-8, "lyap")


def test_lyapunov_agrees_with_scipy():
    H, sigma = normal(5, 20).cov(), normal(5, 3).cov()
    X = scipy.linalg.solve_continuous_lyapunov(H.numpy(), 2 * sigma.numpy())
    assert_spectrum(curv.truncated_lyapunov_rho(H, sigma)[2], sorted(scipy.linalg.eigvalsh(X))[::-1], 1e-9, "X")


def test_rho_is_one_when_noise_matches_curvature():
    H = torch.randn(4, 20).cov()
    assert curv.truncated_lyapunov_rho(H, 3 * H)[0] == pytest.approx(1, rel=1e-5)


@pytest.mark.parametrize("zero", [0, 1])
def test_rho_of_a_zero_matrix_is_nan(zero):
    matrices = [torch.eye(3), torch.eye(3)]
    matrices[zero] *= 0
    assert all(math.isnan(value) for value in curv.truncated_lyapunov_rho(*matrices)[:2])


@pytest.mark.parametrize(
    ("H", "sigma", "cause"),
    [
        (torch.eye(3), torch.eye(2), "square"),
        (torch.ones(2, 3), torch.ones(2, 3), "square"),
        (torch.eye(2), torch.full((2, 2), math.nan), "finite"),
        (torch.tensor([[1.0, 1], [0, 1]]), torch.eye(2), "symmetric"),
    ],
)
def test_bad_matrices_are_refused(H, sigma, cause):
    with pytest.raises(curv.CurvError, match=cause):
        curv.truncated_lyapunov_rho(H, sigma)


def test_the_supported_layers_are_those_that_get_grad1():
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.ReLU(), torch.nn.LayerNorm(4), torch.nn.PReLU())
    autograd_lib.add_hooks(model)
    autograd_lib.mark_expensive(model[3])
    model(torch.randn(5, 3)).square().mean().backward()
    autograd_lib.compute_grad1(model)
    supported = [layer for layer in model.modules() if autograd_lib.is_supported(layer)]
    assert supported == [model[0], model[2]]
    for parameter in torch.nn.ModuleList(supported).parameters():
        torch.testing.assert_close(parameter.grad1.mean(0), parameter.grad)
