"""What an operator does with eigenvectors: warm starts, the weights' coordinates, the gradient and the loss."""

import copy

import oracle
import pytest
import torch
from operator_cases import classifier, cut, trained
from torch import nn
from torch.testing import assert_close

import curv


def quadratic(values):
    """An operator with these eigenvalues, along the coordinate axes."""
    model = nn.Linear(len(values), 1, bias=False).double()
    return curv.curvature(
        model, torch.ones(2), training_step=lambda x: (x * (model.weight**2 @ values) / 2).mean(), kind="hessian"
    )


def test_a_warm_start_takes_fewer_products():
    values = 1 / torch.arange(1, 301).double() ** 0.2
    earlier, later = quadratic(values).eigenpairs(2), quadratic(values * 1.01)
    cold, warm = later.eigenpairs(2, tol=1e-3), later.eigenpairs(2, tol=1e-3, start=earlier)
    assert_close(warm.values, 1.01 * values[:2], rtol=1e-4, atol=0)
    assert warm.products < 0.8 * cold.products


def test_a_warm_start_finds_an_eigenvalue_that_has_overtaken_it():
    values = 1 / torch.arange(1, 301).double() ** 0.2
    earlier = quadratic(values).eigenpairs(1)
    values[7] = 1.05
    assert float(quadratic(values).eigenpairs(1, tol=1e-4, start=earlier).values) == pytest.approx(1.05)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("adam", [False, True])
def test_the_gradient_and_the_loss_along_eigenvectors(adam, reduction):
    (model, batch, mean_loss), loss = classifier(), nn.CrossEntropyLoss(reduction=reduction)
    optimizer, scale = trained(model, batch, loss) if adam else (None, torch.ones(39).double())
    op = curv.curvature(model, cut(batch, 6), loss, kind="hessian", optimizer=optimizer)
    pairs, H, before = op.eigenpairs(2), oracle.hessian(model, batch, loss), copy.deepcopy(model)
    directions, gradient = op.to_weights(pairs), oracle.gradient_matrix(model, batch, loss).mean(0)
    assert_close(scale[:, None] ** 2 * (H @ directions), directions * pairs.values, rtol=0, atol=1e-5)
    assert_close(op.alignment(pairs), torch.cosine_similarity(pairs.vectors.T, scale * gradient) ** 2)

    def loss_at(shift):
        moved = copy.deepcopy(before)
        nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(moved.parameters()) + shift, moved.parameters())
        return mean_loss(moved(batch[0]), batch[1]).item()

    expected = [[loss_at(t * direction) for t in (-1e-3, 0, 0.5)] for direction in directions.T]
    assert_close(op.loss_along(pairs, [-1e-3, 0, 0.5]), torch.tensor(expected, dtype=torch.float64))
    measured, parabola, *_ = op.plot_loss(pairs, [-1e-4, 0, 1e-4]).axes[0].lines
    assert measured.get_ydata() == pytest.approx(parabola.get_ydata(), abs=1e-9)
    assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert_close(op @ pairs.vectors, pairs.vectors * pairs.values, rtol=0, atol=1e-6)


def test_bad_arguments_are_named():
    op = curv.curvature(*classifier())
    pairs = op.eigenpairs()
    for call, message in (
        (lambda: op.eigenpairs(start=torch.ones(3)), "shape"),
        (lambda: op.loss_along(pairs, 1.0), "`distances`"),
        (lambda: op.plot_loss(pairs.vectors), "result of `eigenpairs`"),
        (lambda: curv.curvature(*classifier(), kind="kron").alignment(pairs), "keeps no data"),
    ):
        with pytest.raises(curv.CurvError, match=message):
            call()


def test_densities_share_one_labelled_plot():
    small, large = (quadratic(torch.linspace(0.5, 1, 8).double() * top).density(probes=2) for top in (1, 1000))
    ax = small.plot(label="early").axes[0]
    large.plot(ax=ax, label="_late $")
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["early", "_late $"]
    assert ax.get_xlim()[0] < 0.5 and ax.get_xlim()[1] > 1000
    for line, top in zip((ax.lines[0], ax.lines[-1]), (1, 1000), strict=True):
        assert 0.5 * top <= line.get_xdata()[line.get_ydata().argmax()] <= top
