"""Every kind of `curv.curvature` against dense matrices from the oracle."""

import numpy as np
import oracle
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from operator_cases import KINDS, classifier, cut, dense, expected_matrix, trained
from scipy.integrate import trapezoid
from scipy.sparse.linalg import eigsh
from torch import nn
from torch.testing import assert_close

import curv


def convolutional():
    layers = nn.Conv2d(2, 4, 2, groups=2), nn.GroupNorm(2, 4), nn.GELU(), nn.Flatten(), nn.Linear(16, 3)
    batch = torch.randn(7, 2, 3, 3).double(), torch.arange(7) % 3
    return nn.Sequential(*layers).double(), batch, nn.CrossEntropyLoss(torch.tensor([1, 2, 0.5]).double())


def regression():
    model = nn.Sequential(nn.Linear(2, 20), nn.Tanh(), nn.Linear(20, 1)).double()
    return model, (torch.randn(6, 2).double(), torch.randn(6, 1).double()), nn.MSELoss(reduction="sum")


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.unused, self.head = nn.Embedding(5, 3), nn.Linear(2, 2), nn.Linear(3, 3)

    def forward(self, tokens):
        return self.head(self.embedding(tokens).cumsum(1).tanh()).mT


def tagger():
    labels = torch.randint(3, (6, 4))
    labels[0, 1:] = labels[2] = labels[3] = labels[5, 3] = -100
    return Tagger().double(), (torch.randint(5, (6, 4)), labels), nn.CrossEntropyLoss()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("problem", [classifier, convolutional, regression, tagger])
def test_products_equal_the_dense_matrix_however_the_data_is_cut(problem, kind):
    model, batch, loss = problem()
    expected = expected_matrix(kind, model, batch, loss, "expand" if problem is tagger else "reduce")
    vectors = torch.randn(len(expected), 3).double()
    for data in (batch, cut(batch, 2), iter(cut(batch, 5))):
        op = curv.curvature(model, data, loss, kind=kind)
        assert op.shape == expected.shape
        assert_close(op @ vectors, expected @ vectors)
        assert_close(op @ vectors[:, 0], expected @ vectors[:, 0])
        assert kind == "hessian" or torch.allclose(op.diagonal().value, expected.diag(), rtol=1e-7, atol=1e-12)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("problem", "adam"), [(classifier, False), (classifier, True), (regression, False)])
def test_every_method_equals_dense_linear_algebra(problem, adam, kind):
    model, batch, loss = problem()
    optimizer, scale = trained(model, batch, loss) if adam else (None, torch.ones(1))
    expected = scale[:, None] * expected_matrix(kind, model, batch, loss) * scale
    op = curv.curvature(model, batch, loss, kind=kind, optimizer=optimizer)
    size, values = len(expected), torch.linalg.eigvalsh(expected)

    assert_close(op.top_eigenvalues(3), values.flip(0)[:3])
    pairs = op.eigenpairs(size - 1, which="smallest")
    assert pairs.converged
    assert_close(pairs.values, values[:-1])
    assert_close(expected @ pairs.vectors, pairs.vectors * pairs.values)
    assert_close(pairs.vectors.T @ pairs.vectors, torch.eye(size - 1).double())
    for estimate, truth in ((op.trace(), expected.trace()), (op.frobenius_norm(), expected.norm())):
        assert estimate.low == estimate.value == estimate.high == pytest.approx(float(truth))
    assert_close(op.diagonal().value, expected.diag())
    vectors = torch.randn(size, 2).double()
    assert_close(op.solve(vectors, 0.03), torch.linalg.solve(expected + 0.03 * torch.eye(size).double(), vectors))


@pytest.mark.parametrize("kind", KINDS)
def test_an_estimate_says_whether_it_is_exact(kind):
    model, batch, loss = classifier()
    expected, op = expected_matrix(kind, model, batch, loss), curv.curvature(model, cut(batch, 4), loss, kind=kind)
    for estimate, truth in (
        (op.trace(products=16), expected.trace()),
        (op.frobenius_norm(products=16), expected.norm()),
    ):
        assert (estimate.low < estimate.high) == (kind == "hessian")
        assert estimate.low - 1e-12 <= truth <= estimate.high + 1e-12
    diagonal = op.diagonal(products=16)
    assert diagonal.exact == (kind != "hessian")
    assert (
        (diagonal.low - 1e-12 <= expected.diag()) & (expected.diag() <= diagonal.high + 1e-12)
    ).double().mean() > 0.8


@given(st.integers(1, 5), st.integers(2, 4), st.integers(1, 6), st.sampled_from(KINDS[:3]), st.booleans())
def test_top_eigenvalue_for_any_shape(width, classes, examples, kind, single):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, width), nn.SiLU(), nn.Linear(width, classes))
    batch, loss = (torch.randn(examples, 2), torch.randint(classes, (examples,))), nn.CrossEntropyLoss()
    expected = torch.linalg.eigvalsh(expected_matrix(kind, model, batch, loss))[-1:]
    model, batch = (model, batch) if single else (model.double(), oracle.double(batch))
    found = curv.curvature(model, batch, loss, kind=kind).top_eigenvalues(1)
    assert_close(found, expected.float() if single else expected)


@pytest.mark.parametrize("kind", KINDS)
def test_chosen_parameters(kind):
    model, batch, loss = classifier()
    op = curv.curvature(model, batch, loss, kind=kind, params=["2.bias", "*.weight"])
    names = ["0.weight", "2.weight", "2.bias"]
    assert list(op.parameter_shapes) == names
    assert_close(dense(op), expected_matrix(kind, model, batch, loss, names=names))


@pytest.mark.parametrize("kind", KINDS)
def test_a_zero_operator(kind):
    model, batch, loss = tagger()
    op = curv.curvature(model, batch, loss, kind=kind, params="unused")
    assert op.top_eigenvalues(2).tolist() == [0, 0]
    assert float(op.trace()) == float(op.frobenius_norm()) == 0
    assert op.max_learning_rate() == float("inf")
    assert_close(op.solve(torch.ones(6), 0.5), torch.full((6,), 2.0).double())
    assert op.density().plot().axes[0].get_xscale() == "symlog"
    with pytest.raises(curv.CurvError, match="singular"):
        op.solve(torch.ones(6), 0)


@pytest.mark.parametrize("kind", ["ggn", "kron", "ekfac", "diag"])
def test_sampled_labels_approach_the_exact_matrix_whatever_the_cuts(kind):
    model, batch, loss = classifier()
    few = [dense(curv.curvature(model, data, loss, kind=kind, samples=2)) for data in (batch, cut(batch, 4))]
    assert_close(*few)
    assert not torch.allclose(few[0], dense(curv.curvature(model, batch, loss, kind=kind, samples=2, seed=1)))
    many = curv.curvature(model, batch, loss, kind=kind, samples=150)
    expected = expected_matrix(kind, model, batch, loss)
    assert (dense(many) - expected).norm() < 0.1 * expected.norm() < (few[0] - expected).norm()
    assert float(many.trace()) == pytest.approx(float(dense(many).trace()))


def test_many_classes_are_sampled_by_the_approximations_only():
    model, batch = nn.Linear(2, 120).double(), (torch.randn(3, 2).double(), torch.arange(3))
    ops = {kind: curv.curvature(model, batch, nn.CrossEntropyLoss(), kind=kind) for kind in ("ggn", "kron")}
    assert (ops["ggn"].samples, ops["kron"].samples) == (None, 4)
    expected = oracle.gauss_newton(model, batch, nn.CrossEntropyLoss()).trace()
    trace = ops["ggn"].trace()
    assert trace.low < expected < trace.high < 1.05 * expected


def test_factors_of_a_layer_wider_than_one_panel():
    model = nn.Sequential(nn.Linear(1, 300), nn.Tanh(), nn.Linear(300, 3)).double()
    batch, loss = (torch.randn(4, 1).double(), torch.arange(4) % 3), nn.CrossEntropyLoss()
    left, right = oracle.kronecker_factors(model, batch, loss, "0.weight", "reduce")[0]
    assert_close(dense(curv.curvature(model, batch, loss, kind="kron", params="0.weight")), left * right)


def test_scipy_solvers_take_it():
    model, batch, loss = classifier()
    expected, op = oracle.hessian(model, batch, loss).numpy(), curv.curvature(model, batch, loss, kind="hessian")
    np.testing.assert_allclose(eigsh(op.to_scipy(), k=2, which="LA")[0], np.linalg.eigvalsh(expected)[-2:])
    block = np.random.default_rng(0).normal(size=(len(expected), 2))[::-1]
    np.testing.assert_allclose(op.to_scipy().T @ block, expected @ block)


def test_density_counts_eigenvalues_and_draws_both_signs():
    model, batch, loss = classifier()
    values = torch.linalg.eigvalsh(oracle.hessian(model, batch, loss))
    op = curv.curvature(model, batch, loss, kind="hessian")
    density = op.density(probes=16, steps=20)
    for point in (-0.05, 0.0, 0.2, 100.0):
        share = density.share_below(point)
        assert share.low <= (values < point).double().mean() <= share.high + 1e-12
    fine, coarse = density.share_below(0.2), op.density(probes=16, steps=4).share_below(0.2)
    assert coarse.low < fine.low < fine.high < coarse.high
    (axes,) = density.plot().axes
    x, y = axes.lines[0].get_data()
    assert x[0] < values[0] < 0 < values[-1] < x[-1]
    decades = axes.xaxis.get_transform().transform(x) / axes.xaxis.get_transform().linthresh
    assert trapezoid(y, decades) == pytest.approx(len(values), rel=1e-3)


@pytest.mark.parametrize("kind", ["hessian", "ggn"])
def test_density_has_its_peak_at_zero_where_most_eigenvalues_are(kind):
    model = torch.nn.Sequential(torch.nn.Linear(20, 12), torch.nn.Tanh(), torch.nn.Linear(12, 5)).double()
    batch, loss = (torch.randn(6, 20).double(), torch.randint(5, (6,))), torch.nn.CrossEntropyLoss()
    values = torch.linalg.eigvalsh((oracle.hessian if kind == "hessian" else oracle.gauss_newton)(model, batch, loss))
    assert (values.abs() < 1e-9).double().mean() > 0.5
    density = curv.curvature(model, batch, loss, kind=kind).density(steps=24)
    (axes,) = density.plot().axes
    x, y = axes.lines[0].get_data()
    assert np.interp(0, x, y) > y.max() / 2
    width = 2 * axes.xaxis.get_transform().linthresh
    found = density.share_below(width).value - density.share_below(-width).value
    assert found == pytest.approx(float((values.abs() < width).double().mean()), abs=0.05)


def density_of(values):
    """Of a loss whose Hessian is diagonal, so that random signs add no noise."""
    model = torch.nn.Linear(1, len(values), bias=False).double()
    batch = torch.ones(1, 1).double(), torch.zeros(1)
    operator = curv.curvature(model, batch, lambda output, _: (output.square() * values).sum(1) / 2, kind="hessian")
    return operator.density(probes=1, steps=32)


@pytest.mark.parametrize("lowest", [-0.7, -0.33, -0.05, 0.0])
@pytest.mark.parametrize("cluster", [0, 300])
def test_the_weight_at_zero_is_that_of_a_cluster_there(lowest, cluster):
    values = torch.cat([torch.linspace(lowest, 1, 300), torch.linspace(-1e-4, 1e-4, cluster)]).double()
    density = density_of(values)
    assert float(density.weights[density.nodes == 0].sum()) == pytest.approx(cluster / len(values), abs=0.06)
    assert lowest - 0.05 < density.nodes.min() < density.nodes.max() < 1.05
    for power in range(8):
        assert float((density.weights * density.nodes**power).sum()) == pytest.approx(float((values**power).mean()))


@pytest.mark.parametrize("negative", [0, 200])
def test_a_gap_at_zero_stays_empty(negative):
    density = density_of(torch.cat([torch.linspace(0.2, 1, 300), torch.linspace(-0.6, -0.2, negative)]).double())
    assert density.weights[density.nodes.abs() < 0.15].sum() < 1e-4


def test_it_says_when_it_has_not_converged():
    op = curv.curvature(*classifier(), kind="hessian")
    with pytest.raises(curv.CurvError, match="did not converge in 3 products"):
        op.top_eigenvalues(1, max_products=3)
    with pytest.warns(RuntimeWarning, match="did not converge"):
        assert not op.eigenpairs(1, max_products=3).converged
    with pytest.raises(curv.CurvError, match="did not converge"):
        op.solve(torch.ones(op.shape[0]), 1e-3, max_products=4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda op: op @ torch.ones(3), r"shape \(39,\)"),
        (lambda op: op @ [torch.ones(39)], "parameters_to_vector"),
        (lambda op: op @ torch.full((39,), torch.nan), "finite"),
        (lambda op: op.top_eigenvalues(40), "only 39"),
        (lambda op: op.top_eigenvalues(0), "`k`"),
        (lambda op: op.top_eigenvalues(1.5), "`k`"),
        (lambda op: op.eigenpairs(which="LM"), "`which`"),
        (lambda op: op.solve(torch.ones(39), -1), "`damping`"),
        (lambda op: op.solve(torch.ones(39), 1, tol=float("nan")), "`tol`"),
        (lambda op: op.trace(products=1), "`products`"),
        (lambda op: op.density(steps=0), "`steps`"),
        (lambda op: curv.curvature(*classifier(), kind="kfac"), "`kind`"),
        (lambda op: curv.curvature(*classifier(), kind="fisher", samples=2), "true labels"),
        (lambda op: curv.curvature(*classifier(), samples=0), "`samples`"),
        (lambda op: curv.curvature(nn.Linear(1, 1), iter([]), nn.MSELoss()), "no batches"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message) as error:
        call(curv.curvature(*classifier()))
    assert isinstance(error.value, curv.CurvError)
