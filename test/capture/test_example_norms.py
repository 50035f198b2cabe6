"""Per-example norms of Linear and LayerNorm layers, from `per_example_sq_norms` and the Monitor, against a loop."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from loop import Net, assert_close, gradients, normal, sq_norms, squared_error
from torch import nn
from torch.nn.utils import prune

import curv


def assert_norms(model, inputs, params=None):
    targets = torch.randn_like(model(inputs))
    rows = gradients(model, squared_error(model(inputs), targets))
    rows = {name: each for name, each in rows.items() if params is None or name.endswith(params[1:])}
    found = curv.per_example_sq_norms(model, (inputs, targets), squared_error, params=params, check=False)
    assert_close(found, sq_norms(rows))
    with curv.Monitor(model, params=params) as monitor:
        for _ in range(2):
            model.zero_grad()
            squared_error(model(inputs), targets).mean().backward()
            monitor.step()
    variances = [float(each.var(0).sum()) for each in rows.values()]
    found = [[variance for _, variance in step["moments"]] for step in monitor.state_dict()["window"]]
    assert found == [pytest.approx(variances, rel=1e-8, abs=1e-12)] * 2


def block(norm, bias=True):
    model = nn.Sequential(nn.Linear(24, 30, bias), norm(30), nn.Tanh(), nn.Linear(30, 22)).double()
    nn.init.normal_(model[1].weight)
    return model


@given(st.integers(2, 5), st.integers(1, 11), st.sampled_from([nn.LayerNorm, nn.RMSNorm]), st.booleans())
def test_short_sequences(examples, length, norm, bias):
    assert_norms(block(norm, bias), normal(examples, length, 24))


@pytest.mark.parametrize("shape", [(4, 24), (4, 5, 24), (4, 20, 24), (4, 2, 3, 24)])
@pytest.mark.parametrize("params", [None, "*bias", "*weight"])
def test_chosen_parameters(shape, params):
    assert_norms(block(nn.LayerNorm), normal(*shape), params)


@pytest.mark.parametrize("shape", [(4, 24), (4, 3, 24)])
def test_a_layer_that_runs_twice_keeps_its_cross_terms(shape):
    model = Net(lambda m, x: m.a(m.norm(m.a(m.norm(x)))), a=nn.Linear(24, 24), norm=nn.LayerNorm(24))
    assert_norms(model, normal(*shape))


@pytest.mark.parametrize("shape", [(4, 24), (4, 3, 24)])
def test_a_pruned_layer_has_other_parameters_than_its_weight(shape):
    model = block(nn.LayerNorm)
    for layer in model[:2]:
        prune.random_unstructured(layer, "weight", 0.5)
    batch = normal(*shape), normal(*shape[:-1], 22)
    expected = sq_norms(gradients(model, squared_error(model(batch[0]), batch[1])))
    assert_close(curv.per_example_sq_norms(model, batch, squared_error, check=False), expected)


def test_each_parameter_keeps_its_type():
    model = Net(lambda m, x: m.b(m.a(x.float()).double()), a=nn.Linear(3, 4), b=nn.Linear(4, 2))
    twin, batch = copy.deepcopy(model), (normal(5, 3), normal(5, 2))
    model.a.float()
    found = curv.per_example_sq_norms(model, batch, squared_error, check=False)
    assert [each.dtype for each in found.values()] == [torch.float32] * 2 + [torch.float64] * 2
    assert_close(found, sq_norms(gradients(twin, squared_error(twin.b(twin.a(batch[0])), batch[1]))), rtol=1e-5)


def test_a_bias_whose_backprops_nearly_cancel():
    model = Net(lambda m, x: (h := m.a(x)) - 0.99 * h.mean(1, keepdim=True), a=nn.Linear(24, 24))
    x, y = normal(4, 8, 24), normal(4, 8, 24)
    expected = sq_norms(gradients(model, squared_error(model(x), y)))["a.bias"]
    found = curv.per_example_sq_norms(model.float(), (x.float(), y.float()), squared_error, check=False)["a.bias"]
    torch.testing.assert_close(found.double(), expected, rtol=5e-5, atol=0)


def test_a_nan_is_blamed_on_the_layer_that_meets_it_first():
    model = Net(lambda m, x: (0 * m.a(m.norm(x))).sqrt(), norm=nn.LayerNorm(24), a=nn.Linear(24, 24))
    with pytest.raises(curv.CurvError, match=r"`a\.weight`"):
        curv.per_example_sq_norms(model, (normal(4, 3, 24), normal(4, 3, 24)), squared_error, check=False)


def test_the_results_share_no_memory():
    found = curv.per_example_sq_norms(block(nn.LayerNorm), (normal(4, 24), normal(4, 22)), squared_error, check=False)
    assert len({each.untyped_storage().data_ptr() for each in found.values()}) == len(found)
