"""Sampled curvature: unbiased, repeatable, and independent of how the data is batched."""

import oracle
import pytest
import torch
from problems import ClassesFirst, as_expected, assert_report, assert_spectrum, cut, mlp, normal, with_loss
from torch import nn

import curv

GRADIENT_ONLY = ["sigma_l2", "sigma_erank", "grad_fro", "fisher_l2", "diversity"]


@pytest.mark.parametrize(
    ("loss", "per_position"),
    [("all_options", False), ("all_options", True), ("weighted_soft_targets", True), ("weighted_bce", True)],
)
def test_sampled_curvature_is_unbiased(loss, per_position):
    """With so few parameters, copies of an example are as good as more draws, and need no further pass."""
    model, inputs = mlp([2, 3]).append(nn.Tanh()).append(nn.Linear(3, 3).double().requires_grad_(False)), normal(4, 2)
    model[2].weight.data *= 3  # far from uniform probabilities, so that wrong draws show
    if per_position:
        model, inputs = model.append(ClassesFirst()), normal(4, 2, 2)
    model, batch, loss = problem = with_loss(model, inputs, loss)
    copies = tuple(torch.cat([tensor] * 1000) for tensor in batch)
    sampled, exact = curv.analyze(model, copies, loss, samples=5).total, oracle.analyze(*problem)["total"]
    assert sampled["H_l2"] != pytest.approx(exact["H_l2"], rel=1e-6)
    assert_spectrum(sampled.spectra["hess"], exact["spectra"]["hess"], 0.04, "hess")
    assert sampled["grad_curv"] == pytest.approx(exact["grad_curv"], rel=0.04)


@pytest.mark.parametrize("method", ["kron", "ekfac"])
def test_many_draws_approach_the_unsampled_approximation(method):
    model, batch, loss = problem = with_loss(mlp([3, 4, 3], nn.Tanh), normal(8, 3), "class_weights")
    copies = tuple(torch.cat([tensor] * 300) for tensor in batch)
    report, expected = curv.analyze(model, copies, loss, method=method, samples=3), oracle.analyze(*problem, method)
    for name in ("0.weight", "2.weight"):
        assert report[name].method == f"{method}-sampled"
        for key in ("H_l2", "H_fro", "step_div_1", "batch_openai"):
            assert report[name][key] == pytest.approx(expected[name][key], rel=0.05)


@pytest.mark.parametrize(("method", "loss"), [("exact", "all_options"), ("kron", "bce"), ("ekfac", "per_example")])
def test_draws_do_not_depend_on_the_split_into_batches(method, loss):
    model = mlp([3, 4, 3], nn.Tanh).append(ClassesFirst())
    model, batch, loss = with_loss(model, normal(7, 2, 3), loss)
    whole = as_expected(curv.analyze(model, batch, loss, method=method, samples=2))
    for sizes in (1, [2, 5]):
        assert_report(curv.analyze(model, cut(batch, sizes), loss, method=method, samples=2), whole)


def test_the_seed_moves_the_curvature_and_nothing_else():
    problem = with_loss(mlp([3, 4, 5], nn.Tanh), normal(7, 3), "cross_entropy")
    state = torch.get_rng_state()
    first, again, other = (curv.analyze(*problem, samples=1, seed=seed).total for seed in (1, 1, 2))
    assert torch.equal(torch.get_rng_state(), state)
    assert first.method == "exact-sampled"
    assert first["H_rank"] == 7
    assert first["H_l2"] == again["H_l2"] != other["H_l2"]
    exact = oracle.analyze(*problem)["total"]
    assert [other[key] for key in GRADIENT_ONLY] == pytest.approx([exact[key] for key in GRADIENT_ONLY])


@pytest.mark.parametrize(("classes", "method"), [(101, "exact"), (102, "exact-sampled")])
def test_auto_samples_above_100_root_rows_an_example(classes, method):
    problem = with_loss(mlp([2, classes]), normal(2, 2), "cross_entropy")
    assert curv.analyze(*problem)["0.weight"].method == method
