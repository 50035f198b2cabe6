"""A check that has passed is not paid for again, until something that it depends on changes."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from loop import Net, assert_close, gradients, normal, sq_norms, squared_error
from torch import nn

import curv

N = 6


class Middle(nn.Module):
    centred = False

    def forward(self, x):
        return x - x.mean(0) if self.centred or not self.training else x


def problem():
    """What mixes the examples before the first layer leaves no trace in the graph."""
    model = nn.Sequential(Middle(), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)).double()
    return model, (normal(N, 4), normal(N, 4))


def test_a_second_call_runs_the_model_once_and_leaves_nothing_on_it():
    (model, batch), calls = problem(), []
    model.register_forward_pre_hook(lambda module, args, count=calls.append: count(len(args[0])))
    attributes = [set(vars(module)) for module in model.modules()]
    for _ in range(2):
        calls.clear()
        found = curv.per_example_sq_norms(model, batch, lambda output, y: F.mse_loss(output, y))
    assert calls == [N]
    assert [set(vars(module)) for module in model.modules()] == attributes
    assert_close(found, sq_norms(gradients(model, squared_error(model(batch[0]), batch[1]) / 4)))
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


CHANGES = {
    "mode": lambda model: model.eval(),
    "attribute": lambda model: setattr(model[0], "centred", True),
    "module": lambda model: model.__setitem__(0, Net(lambda m, x: x.cumsum(0))),
    "hook": lambda model: model[1].register_forward_pre_hook(lambda layer, args: args[0].cumsum(0)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_of_the_model_is_checked_afresh(name):
    model, batch = problem()
    curv.per_example_sq_norms(model, batch, squared_error)
    CHANGES[name](model)
    with pytest.raises(curv.CurvError, match="interact"):
        curv.per_example_sq_norms(model, batch, squared_error)


def test_a_change_of_the_loss_is_checked_afresh():
    model, batch = problem()

    def loss_with(axis):
        return lambda output, y: squared_error(output - output.mean(axis, keepdim=True).detach(), y)

    curv.per_example_sq_norms(model, batch, loss_with(1))
    with pytest.raises(curv.CurvError, match="couples"):
        curv.per_example_sq_norms(model, batch, loss_with(0))


def test_a_change_of_shape_and_a_call_without_the_check_are_no_pass():
    model = Net(lambda m, x: m.a(x.cumsum(0) if len(x) > N else x), a=nn.Linear(4, 4))
    curv.per_example_sq_norms(model, (normal(N, 4), normal(N, 4)), squared_error)
    batch = normal(8, 4), normal(8, 4)
    curv.per_example_sq_norms(model, batch, squared_error, check=False)
    with pytest.raises(curv.CurvError, match="interact"):
        curv.per_example_sq_norms(model, batch, squared_error)


def test_an_interaction_behind_a_weight_that_was_zero_is_found_once_it_matters():
    model = Net(lambda m, x: m.a(x) + m.c(m.b(x.cumsum(0)) * m.gate), gate=torch.zeros(4), **dict.fromkeys("abc"))
    model.a, model.b, model.c = (nn.Linear(4, 4, bias=False).double() for _ in range(3))
    model.gate.requires_grad_(False)
    batch = normal(N, 4), normal(N, 4)
    curv.per_example_sq_norms(model, batch, squared_error)
    model.gate += 1
    with pytest.raises(curv.CurvError, match="interact"):
        curv.per_example_sq_norms(model, batch, squared_error)


@pytest.mark.parametrize(
    "pick", [lambda h, order: h[order], lambda h, order: torch.stack([h[k] for k in order.tolist()])]
)
def test_a_layout_that_depends_on_the_data_is_always_checked(pick):
    model = Net(lambda m, x: pick(m.a(x[(order := x[:, 0].argsort())]), order.argsort()), a=nn.Linear(4, 4))
    x, y = normal(N, 4), normal(N, 4)
    for inputs in (x[x[:, 0].argsort()], x):
        expected = sq_norms(gradients(model, squared_error(model(inputs), y)))
        assert_close(curv.per_example_sq_norms(model, (inputs, y), squared_error), expected)
