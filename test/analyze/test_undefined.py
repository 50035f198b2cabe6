"""Degenerate data gives NaN, with a reason, for just the statistics that it leaves undefined."""

import math

import oracle
import pytest
import torch
from problems import NEEDS_X, assert_block, mlp, normal, with_loss
from torch import nn

import curv

pytestmark = pytest.mark.parametrize("method", ["exact", "kron", "ekfac"])

NEEDS_NOISE = NEEDS_X | {"sigma_erank"}
NEEDS_GRADIENT = {"grad_curv", "newton_curv", "step_openai", "regret_gradient", "diversity", "batch_openai"}
NEEDS_CURVATURE = NEEDS_X | NEEDS_GRADIENT - {"grad_curv", "diversity"}
NEEDS_CURVATURE |= {"H_erank", "step_div_inf", "step_div_1", "batch_jain_simple"}


def assert_undefined(block, names, reason):
    assert {name for name, value in block.items() if not math.isfinite(value)} == names == set(block.reasons)
    assert any(reason in text for text in block.reasons.values())


def check(problem, method, name, undefined, reason):
    """The other statistics keep their values."""
    block = curv.analyze(*problem, method=method)[name]
    assert_undefined(block, undefined, reason)
    assert_block(block, oracle.analyze(*problem, method)[name] | dict.fromkeys(undefined, math.nan))


def test_one_example(method):
    problem = with_loss(mlp([3, 4, 3], nn.Tanh), normal(1, 3), "cross_entropy")
    check(problem, method, "0.weight", NEEDS_NOISE, "one example")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_copies_of_one_example(method, dtype):
    batch = normal(1, 3).repeat(7, 1).to(dtype), torch.ones(7, dtype=torch.long)
    report = curv.analyze(mlp([3, 4, 3], nn.Tanh).to(dtype), batch, nn.CrossEntropyLoss(), method=method)
    for block in report.values():
        assert_undefined(block, NEEDS_NOISE, "same gradient")


def test_dead_layer(method):
    model = mlp([3, 4, 3])
    model[0].bias.data -= 100
    problem = with_loss(model, normal(6, 3), "cross_entropy")
    for name in ("0.weight", "2.weight"):
        check(problem, method, name, NEEDS_NOISE | NEEDS_GRADIENT | NEEDS_CURVATURE, "curvature is zero")
    report = curv.analyze(*problem, method=method)
    assert report["0.weight"]["sparsity"] == 1
    assert not report["2.bias"].reasons


def test_unused_parameter(method):
    model = mlp([3, 2])
    model.spare = nn.Parameter(normal(2, 2))
    problem = with_loss(model, normal(6, 3), "mse")
    check(problem, method, "spare", NEEDS_NOISE | NEEDS_GRADIENT | NEEDS_CURVATURE, "gradient is zero")


def test_perfect_fit(method):
    model, inputs = mlp([3, 4, 2], nn.Tanh), normal(6, 3)
    problem = model, (inputs, model(inputs).detach()), nn.MSELoss()
    check(problem, method, "0.weight", NEEDS_NOISE | NEEDS_GRADIENT, "gradient is zero")


def test_gradients_that_cancel(method):
    model, inputs, errors = mlp([3, 2]), normal(4, 3).repeat(2, 1), normal(4, 2)
    problem = model, (inputs, model(inputs).detach() + torch.cat([errors, -errors])), nn.MSELoss()
    check(problem, method, "0.weight", NEEDS_GRADIENT, "gradient is zero")


def test_a_loss_without_curvature(method):
    problem = mlp([3, 2]), (normal(6, 3), normal(6, 2)), nn.L1Loss()
    check(problem, method, "0.weight", NEEDS_CURVATURE, "curvature is zero")


def test_half_precision(method):
    batch = torch.randn(6, 3).bfloat16(), torch.randint(3, (6,))
    block = curv.analyze(mlp([3, 3]).bfloat16(), batch, nn.CrossEntropyLoss(), method=method)["0.weight"]
    needs_pinv = {"newton_curv", "newton_fro", "regret_newton", "noise_variance_pinv"}
    assert_undefined(block, NEEDS_X | needs_pinv, "half precision")
