"""`influence` against the dense float64 formula, and against retraining."""

import weakref

import oracle
import pytest
import torch
import torch.nn.functional as F
from operator_cases import classifier, cut, expected_matrix
from problems import ClassesFirst, normal
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import curv
from curv._dataset.influence import _products
from curv._linalg.kronecker import KroneckerBasis


def convolutional():
    model = nn.Sequential(nn.Conv1d(2, 3, 2), nn.Tanh(), nn.Flatten(), nn.Linear(9, 3)).double()
    return model, (normal(12, 2, 4), torch.arange(12) % 3), nn.CrossEntropyLoss()


def many_positions():
    """More positions than channels, so that the formed gradients are rotated. The runs are long, then short."""
    layers = nn.Conv1d(2, 4, 2, groups=2), nn.Tanh(), nn.Conv1d(4, 2, 2, 2), nn.Flatten(), nn.Linear(10, 2)
    return nn.Sequential(*layers).double(), (normal(8, 2, 11), torch.arange(8) % 2), nn.CrossEntropyLoss()


def language_model():
    model = nn.Sequential(nn.Embedding(4, 3), nn.LayerNorm(3), nn.Linear(3, 4), ClassesFirst()).double()
    x, y = torch.randint(4, (2, 9, 5))
    y[::2, 2:] = -100
    return model, (x, y), nn.CrossEntropyLoss()


def query_gradients(model, query, loss):
    return torch.cat([oracle.gradient_matrix(model, each, loss) for each in cut(query, 1)])


@pytest.fixture
def keep_no_rows(monkeypatch):
    return lambda: monkeypatch.setattr("curv._curvature.block_diagonal._KEPT_SHARE", 0)


def batch_sizes(model):
    """A list that gets the size of each batch that the model runs."""
    sizes = []
    model.register_forward_hook(lambda module, args, output: sizes.append(len(output)))
    return sizes


@pytest.mark.parametrize("queries", [1, 4])
@pytest.mark.parametrize("problem", [classifier, convolutional, many_positions, language_model])
def test_it_is_the_dense_formula(problem, queries, keep_no_rows):
    model, batch, loss = problem()
    query = cut(batch, queries)[1]
    H = expected_matrix("ekfac", model, batch, loss, "expand")
    inverse = torch.linalg.inv(H + 0.03 * torch.eye(len(H), dtype=H.dtype))
    expected = query_gradients(model, query, loss) @ inverse @ oracle.gradient_matrix(model, batch, loss).T
    loader = DataLoader(TensorDataset(*batch), 4, shuffle=True)
    assert_close(curv.influence(model, loader, loss, query=cut(query, 2), damping=0.03), expected)
    keep_no_rows()
    assert_close(curv.influence(model, loader, loss, query=cut(query, 2), damping=0.03), expected)


@pytest.mark.parametrize(("queries", "rotated_back"), [(1, True), (30, False)])
def test_many_queries_stay_in_the_eigenbasis(queries, rotated_back, monkeypatch):
    model, batch, loss = classifier()
    query, sizes, rotate = classifier(queries)[1], [], KroneckerBasis.rotate

    def noting(basis, vectors, back=False):
        sizes.append(back and vectors.shape[-1])
        return rotate(basis, vectors, back)

    monkeypatch.setattr(KroneckerBasis, "rotate", noting)
    H = expected_matrix("ekfac", model, batch, loss) + 0.03 * torch.eye(39, dtype=torch.float64)
    expected = query_gradients(model, query, loss) @ H.inverse() @ oracle.gradient_matrix(model, batch, loss).T
    assert_close(curv.influence(model, cut(batch, 4), loss, query=query, damping=0.03), expected)
    assert (model[0].weight.numel() in sizes) == rotated_back


@pytest.mark.parametrize(("memory_limit", "passes"), [(None, 1), (6e5, 3)])
def test_the_model_runs_once_if_the_rows_fit(memory_limit, passes):
    model, batch, loss = classifier(1200)
    sizes = batch_sizes(model)
    curv.influence(model, cut(batch, 100), loss, query=cut(batch, 2)[0], memory_limit=memory_limit)
    assert sizes.count(100) == 12 * passes


def test_a_batch_without_targets_keeps_its_place():
    model, (x, y), loss = language_model()
    y[3:6], query = -100, (x[:2], y[:2])
    found, others = curv.influence(model, cut((x, y), 3), loss, query=query), [0, 1, 2, 6, 7, 8]
    assert not found[:, 3:6].any()
    assert_close(found[:, others] / 9, curv.influence(model, (x[others], y[others]), loss, query=query) / 6)


@pytest.mark.parametrize("through_data", [False, True])
def test_rows_that_a_later_batch_overwrites_are_not_reused(through_data):
    model, batch, loss = classifier(12)
    options, scratch = {"query": cut(batch, 4)[0], "check": False}, torch.zeros(4, 5, dtype=torch.float64)
    expected = curv.influence(model, cut(batch, 4), loss, **options)

    class Refilling(nn.Sequential):
        def forward(self, x):
            (scratch.data if through_data else scratch)[: len(x)] = x
            return super().forward(scratch[: len(x)])

    assert_close(curv.influence(Refilling(*model), cut(batch, 4), loss, **options), expected)


@pytest.mark.parametrize("check", [True, False])
def test_a_model_may_refill_a_numpy_array(check):
    model, batch, loss = classifier(12)
    scratch, G = torch.zeros(12, 5, dtype=torch.float64).numpy(), oracle.gradient_matrix(model, batch, loss)
    H = expected_matrix("ekfac", model, batch, loss) + 0.03 * torch.eye(39, dtype=torch.float64)

    class Refilling(nn.Sequential):
        def forward(self, x):
            scratch[: len(x)] = x.detach().numpy()
            return super().forward(torch.from_numpy(scratch[: len(x)]))

    found = curv.influence(Refilling(*model), cut(batch, 4), loss, query=batch, damping=0.03, check=check)
    assert_close(found, G @ H.inverse() @ G.T)


def test_the_layers_may_have_different_types():
    model, (x, y), loss = many_positions()
    H, G = expected_matrix("ekfac", model, (x, y), loss, "expand"), oracle.gradient_matrix(model, (x, y), loss)
    model[0].float().register_forward_hook(lambda module, args, output: output.double())
    found = curv.influence(model, (x.float(), y), loss, query=(x.float(), y), damping=0.03)
    assert_close(found, G @ (H + 0.03 * torch.eye(len(H), dtype=H.dtype)).inverse() @ G.T, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("keeps_rows", [True, False])
def test_one_parameters_products_are_held_at_a_time(keeps_rows, keep_no_rows, monkeypatch):
    (model, batch, loss), made, alive = classifier(), [], []

    def noting(rows, vectors):
        alive.append(sum(reference() is not None for reference in made))
        made.append(weakref.ref(products := _products(rows, vectors)))
        return products

    monkeypatch.setattr("curv._dataset.influence._products", noting)
    if not keeps_rows:
        keep_no_rows()
    curv.influence(model, batch, loss, query=batch)
    assert alive == [0, 0, 0, 0]


def test_it_predicts_leaving_one_example_out():
    x, query = normal(200, 3), (normal(2, 3), normal(2, 1))
    y, model = x.sum(1, keepdim=True) + normal(200, 1), nn.Linear(3, 1, bias=False).double()

    def query_losses(kept):
        model.weight.data = torch.linalg.lstsq(x[kept], y[kept]).solution.T
        return (model(query[0]) - query[1]).square().detach()

    without = torch.cat([query_losses(torch.arange(200) != index) for index in range(200)], 1)
    rises = without - query_losses(slice(None))
    predicted = curv.influence(model, (x, y), F.mse_loss, query=query, damping=1e-9) / 200
    assert (predicted - rises).norm() < 0.05 * rises.norm()


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("top", [3, 50])
def test_top_keeps_the_extremes(top, largest):
    model, batch, loss = classifier()
    expected = curv.influence(model, batch, loss, query=batch).topk(min(top, 11), largest=largest)
    assert_close(
        tuple(curv.influence(model, cut(batch, 4), loss, query=batch, top=top, largest=largest)), tuple(expected)
    )


@pytest.mark.parametrize("keeps_rows", [True, False])
def test_queries_that_do_not_fit_together_take_several_passes(keeps_rows, keep_no_rows):
    model, loss = nn.Sequential(nn.Linear(40, 40), nn.Tanh(), nn.Linear(40, 2)).double(), nn.CrossEntropyLoss()
    data, query = (normal(12, 40), torch.arange(12) % 2), (normal(90, 40), torch.arange(90) % 2)
    expected, sizes = curv.influence(model, data, loss, query=query), batch_sizes(model)
    if not keeps_rows:
        keep_no_rows()
    assert_close(curv.influence(model, data, loss, query=cut(query, 20), memory_limit=1.2e6), expected)
    assert sizes.count(20) > 4  # a batch of queries that two groups share runs for each
    # Without kept rows: two passes for the curvature, and one for each group of queries.
    assert sizes.count(12) == 1 if keeps_rows else sizes.count(12) > 3


def test_a_result_that_does_not_fit_is_refused_in_favour_of_top():
    model, batch, loss = classifier(600)
    options = {"query": cut(batch, 100), "memory_limit": 2.5e6}
    with pytest.raises(curv.CurvError, match="Pass `top="):
        curv.influence(model, cut(batch, 30), loss, **options)
    assert curv.influence(model, cut(batch, 30), loss, top=2, **options).indices.shape == (600, 2)


def test_a_large_parameter_without_factors_gets_its_diagonal(monkeypatch):
    monkeypatch.setattr("curv._curvature.block_diagonal._MAX_DENSE", 4)
    model, batch, loss = language_model()
    model[2].weight = model[0].weight
    model[1].requires_grad_(False), model[2].bias.requires_grad_(False)
    H, G = oracle.gauss_newton(model, batch, loss), oracle.gradient_matrix(model, batch, loss)
    expected = query_gradients(model, batch, loss) / (H.diag() + 0.03) @ G.T
    assert_close(curv.influence(model, cut(batch, 5), loss, query=batch, damping=0.03), expected)
    own = (query_gradients(model, batch, loss).square() / (H.diag() + 0.03)).sum(1)
    assert_close(curv.example_scores(model, cut(batch, 5), loss, damping=0.03)["self_influence"], own)


def test_the_top_examples_convert():
    model, batch, loss = classifier()
    top = curv.influence(model, batch, loss, query=cut(batch, 2)[0], top=3)
    frame = top.to_pandas()
    assert len(frame) == 6 and frame.loc[1].to_dict("list") == {
        "example": top.indices[1].tolist(),
        "influence": top.values[1].tolist(),
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top": 0}, "`top`"),
        ({"query": []}, "`query` holds no"),
        ({"query": torch.ones(2, 5)}, "`query` must be a batch"),
        ({"query": (torch.ones(5).double(), torch.tensor(0))}, "`query`, which needs a batch axis"),
    ],
)
def test_bad_arguments_are_named(options, message):
    model, batch, loss = classifier()
    with pytest.raises(curv.CurvError, match=message):
        curv.influence(model, batch, loss, **{"query": batch} | options)


@pytest.mark.parametrize("index", [0, 6, 10])
def test_a_nan_example_is_named(index):
    model, (x, y), loss = classifier()
    broken = cut((x.index_fill(0, torch.tensor(index), torch.nan), y), 4)
    with pytest.raises(curv.CurvError, match=f"the inputs.* index {index} in `data`"):
        curv.influence(model, broken, loss, query=(x, y))
    with pytest.raises(curv.CurvError, match=f"^NaN.* index {index} in `query`"):
        curv.influence(model, (x, y), loss, query=broken)


@pytest.mark.parametrize("self_influence", [True, False])
def test_an_example_with_a_finite_loss_and_a_nan_gradient_is_named(self_influence):
    class Root(nn.Module):
        def forward(self, x):
            return x.abs().sqrt()

    model, (x, y) = nn.Sequential(nn.Linear(5, 4, bias=False), Root(), nn.Linear(4, 3)).double(), classifier()[1]
    x[7] = 0
    with pytest.raises(curv.CurvError, match="index 7 in `data`"):
        curv.example_scores(model, cut((x, y), 4), nn.CrossEntropyLoss(), self_influence=self_influence)


def test_the_pieces_shrink_to_leave_room_for_the_curvature(monkeypatch):
    model, loss = nn.Sequential(nn.Linear(60, 60), nn.Tanh(), nn.Linear(60, 2)).double(), nn.CrossEntropyLoss()
    data, query = (normal(100, 60), torch.arange(100) % 2), (normal(2, 60), torch.arange(2))
    expected = curv.influence(model, data, loss, query=query)
    assert_close(curv.influence(model, data, loss, query=query, memory_limit=1.2e6), expected)
    monkeypatch.setattr("curv._curvature.passes.Passes.leave_room", lambda *args: None)
    with pytest.raises(curv.CurvError, match="The blocks"):
        curv.influence(model, data, loss, query=query, memory_limit=1.2e6)
