"""Exact statistics against the oracle, and the invariances of every method."""

import oracle
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from problems import (
    LOSSES,
    ClassesFirst,
    Scaled,
    as_expected,
    assert_block,
    assert_report,
    cut,
    half_squared_error,
    mlp,
    normal,
    with_loss,
)
from torch import nn

import curv

METHODS = ["exact", "kron", "ekfac"]
few = settings(max_examples=3)


@st.composite
def problems(draw, losses=tuple(LOSSES), activations=(nn.Tanh, nn.ReLU), sizes=(2, 14)):
    torch.manual_seed(draw(st.integers(0, 2**16)))
    widths = draw(st.lists(st.integers(2, 5), min_size=2, max_size=4))
    model = mlp(widths, draw(st.sampled_from(activations)), bias=draw(st.booleans()))
    return with_loss(model, normal(draw(st.integers(*sizes)), widths[0]), draw(st.sampled_from(losses)))


smooth_problems = problems(activations=[nn.Tanh], sizes=(6, 12))


@settings(max_examples=20)
@given(problems(), st.sampled_from(["exact", "auto"]))
def test_exact_statistics(problem, method):
    report = curv.analyze(*problem, method=method)
    assert {report[name].method for name in report} | {report.total.method} == {"exact"}
    assert_report(report, oracle.analyze(*problem))


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("per_position", [False, True])
def test_every_loss(loss, per_position):
    model, inputs = mlp([3, 4, 3], nn.Tanh), normal(5, 3)
    if per_position:
        model, inputs = model.append(ClassesFirst()), normal(4, 2, 3)
    model, batch, loss = problem = with_loss(model, inputs, loss)
    report = curv.analyze(model, cut(batch, 3), Scaled(loss) if per_position else loss)
    assert_report(report, oracle.analyze(*problem))


@few
@given(problems())
def test_layer_statistics(problem):
    model, batch, loss = problem
    report = curv.analyze(model, cut(batch, 5), loss)
    for name in report:
        expected = oracle.layer_statistics(*problem, name)
        assert {key: report[name][key] for key in expected} == pytest.approx(expected, rel=1e-9, abs=1e-14)


def test_layer_statistics_are_taken_before_an_inplace_activation():
    problem = with_loss(mlp([3, 6, 2], lambda: nn.SiLU(inplace=True)), normal(8, 3), "mse")
    block = curv.analyze(*problem)["0.weight"]
    expected = oracle.layer_statistics(*problem, "0.weight")
    assert {key: block[key] for key in expected} == pytest.approx(expected)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("rcond", "lmb"), [(0.05, 0.5), (1e-9, 1e-5)])
def test_cutoff_and_damping(method, rcond, lmb):
    problem = with_loss(mlp([3, 4, 3], nn.Tanh), normal(9, 3), "cross_entropy")
    report = curv.analyze(*problem, method=method, rcond=rcond, lmb=lmb)
    expected = oracle.analyze(*problem, method, rcond=rcond, lmb=lmb)
    assert_report(report, expected, block_diagonal=method != "exact")


def test_total_covers_the_chosen_parameters():
    problem = with_loss(mlp([3, 4, 4, 3], nn.Tanh), normal(6, 3), "cross_entropy")
    report = curv.analyze(*problem, params=["4.*", "0.weight"])
    assert_report(report, oracle.analyze(*problem, names=["0.weight", "4.weight", "4.bias"]))


def test_block_of_a_relu_network_is_the_true_hessian():
    problem = with_loss(mlp([3, 5, 5, 3]), normal(7, 3), "cross_entropy")
    report = curv.analyze(*problem)
    for name in report:
        assert report[name]["H_fro"] == pytest.approx(oracle.hessian(*problem, [name]).norm().item())


@pytest.mark.parametrize(("n", "rows"), [(3, 6), (30, 20)])
def test_spectra_omit_structural_zeros(n, rows):
    block = curv.analyze(*with_loss(mlp([10, 2]), normal(n, 10), "mse"))["0.weight"]
    lengths = {name: len(spectrum) for name, spectrum in block.spectra.items()}
    assert lengths == {"hess": rows, "sigma": min(n, 20), "lyap": block["H_rank"]}


def test_small_noise_on_a_large_gradient_survives_float32():
    model = mlp([3, 2]).float()
    inputs = 1 + torch.randn(8, 3) / 1000
    problem = model, (inputs, torch.full((8, 2), 30.0)), nn.MSELoss()
    expected = oracle.analyze(*problem)["0.weight"]
    assert curv.analyze(*problem)["0.weight"]["sigma_l2"] == pytest.approx(expected["sigma_l2"], rel=1e-4)


@pytest.mark.parametrize("method", METHODS)
@few
@given(smooth_problems, st.integers(1, 5))
def test_the_split_into_batches_changes_nothing(method, problem, size):
    model, batch, loss = problem
    whole = as_expected(curv.analyze(*problem, method=method))
    assert_report(curv.analyze(model, iter(cut(batch, size)), loss, method=method), whole)


@pytest.mark.parametrize("method", METHODS)
@few
@given(smooth_problems)
def test_example_order_changes_nothing(method, problem):
    model, (inputs, targets), loss = problem
    order = torch.randperm(len(inputs))
    shuffled = curv.analyze(model, (inputs[order], targets[order]), loss, method=method)
    assert_report(shuffled, as_expected(curv.analyze(*problem, method=method)))


@pytest.mark.parametrize("method", METHODS)
@few
@given(smooth_problems)
def test_a_duplicated_batch_changes_nothing(method, problem):
    model, batch, loss = problem
    twice = curv.analyze(model, [batch, batch], loss, method=method)
    assert_report(twice, as_expected(curv.analyze(*problem, method=method)))


# The power of the loss's scale in each statistic; 0 where not listed.
POWERS = {
    2: ["sigma_l2", "fisher_l2", "sigma"],
    1: [
        *("H_l2", "H_fro", "grad_fro", "grad_curv", "newton_curv", "regret_newton", "regret_gradient"),
        *("noise_variance_pinv", "mean_backprop", "hess", "lyap"),
    ],
    -1: ["iH_l2", "iH_fro", "step_openai", "step_div_inf", "step_div_1", "step_div_1_adjusted"],
}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("loss", "scale"), [("all_options", 1e-12), ("bce", 1e9), ("per_example_log_sum_exp", 3.0)])
def test_a_rescaled_loss_rescales_each_statistic_by_its_units(method, scale, loss):
    model, batch, loss = with_loss(mlp([3, 4, 3], nn.Tanh), normal(8, 3), loss)
    report = curv.analyze(model, batch, loss, method=method)
    scaled = curv.analyze(model, batch, Scaled(loss, scale), method=method, lmb=1e-3 * scale)
    unit = {name: scale**power for power, names in POWERS.items() for name in names}
    for name, block in as_expected(scaled).items():
        spectra = {key: spectrum / unit[key] for key, spectrum in block.pop("spectra").items()}
        restored = {key: value / unit.get(key, 1) for key, value in block.items()}
        assert_block(report.total if name == "total" else report[name], restored | {"spectra": spectra})


@pytest.mark.parametrize(
    "loss",
    [curv.least_squares, lambda output, targets: nn.MSELoss(reduction="sum")(output, targets) / len(output) / 2],
)
def test_a_mean_over_examples_weights_batches_of_different_lengths_by_their_examples(loss):
    model, batches = mlp([3, 2]), [(normal(n, length, 3), normal(n, length, 2)) for n, length in ((3, 2), (2, 5))]
    G = torch.cat([oracle.gradient_matrix(model, batch, half_squared_error) for batch in batches])
    assert curv.analyze(model, batches, loss).total["grad_fro"] == pytest.approx(G.mean(0).norm().item())
