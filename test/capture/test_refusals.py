"""What curv must refuse, and that the error names the cause."""

import random

import pytest
import torch
import torch.nn.functional as F
from loop import Net, normal, squared_error
from torch import nn

import curv

CALLS = pytest.mark.parametrize("call", [curv.per_example_grads, curv.per_example_sq_norms, curv.analyze])


def around(module):
    return Net(lambda m, x: m.last(m.middle(m.first(x))), first=nn.Linear(4, 4), middle=module, last=nn.Linear(4, 4))


def function(forward):
    return Net(lambda m, x: forward(x))


class Hidden(torch.autograd.Function):
    @staticmethod
    def forward(ctx, layer, x):
        return layer(x)

    @staticmethod
    def backward(ctx, gradient):
        return None, gradient


OWN_GENERATOR = random.Random(0)
MIXING = {
    "batch norm": lambda: nn.BatchNorm1d(4),
    "batch norm without parameters": lambda: nn.BatchNorm1d(4, affine=False),
    "batch norm without statistics": lambda: nn.BatchNorm1d(4, track_running_stats=False).eval(),
    "detached mean": lambda: function(lambda x: x - x.mean(0).detach()),
    "maximum": lambda: function(lambda x: x / x.max()),
    "running sum": lambda: function(lambda x: x.cumsum(0)),
    "neighbours": lambda: function(lambda x: x + x.view(-1, 2, 4).flip(1).view_as(x)),
    "recurrence over the batch": lambda: Net(lambda m, x: m.rnn(x)[0], rnn=nn.GRU(4, 4)),
}


@CALLS
@pytest.mark.parametrize("name", MIXING)
def test_interaction_names_the_module(call, name):
    with pytest.raises(curv.CurvError, match=r"examples interact.*`middle"):
        call(around(MIXING[name]()), (normal(8, 4), normal(8, 4)), squared_error)


def test_batch_norm_in_training_is_refused_without_the_check_too():
    with pytest.raises(curv.CurvError, match=r"`middle` \(BatchNorm1d\).*model.eval"):
        curv.per_example_grads(around(nn.BatchNorm1d(4)), (normal(8, 4), normal(8, 4)), squared_error, check=False)


@pytest.mark.parametrize(
    ("middle", "message"),
    [
        (lambda: function(lambda x: x * OWN_GENERATOR.random()), "`middle`.*from one run to the next"),
        (lambda: function(lambda x: x.log()), "NaN or infinite values first appear in the output of `middle`"),
        (lambda: function(lambda x: (x * 0).sqrt()), "backward pass, at `first"),
        (lambda: Net(lambda m, x: Hidden.apply(m.inner, x), inner=nn.Linear(4, 4)), "`middle.inner`.*custom autograd"),
    ],
)
@CALLS
def test_faults_inside_the_model(call, middle, message):
    with pytest.raises(curv.CurvError, match=message):
        call(around(middle()), (normal(8, 4), normal(8, 4)), squared_error)


def dice(output, y):
    return 1 - 2 * (output.sigmoid() * y.sigmoid()).sum() / (output.sigmoid().sum() + y.sigmoid().sum())


@CALLS
@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (dice, "couples"),
        (lambda o, y: F.mse_loss(o, y).sqrt(), "couples"),
        (lambda o, y: F.cross_entropy(o @ o.flip(1).T, torch.arange(len(o)), reduction="none"), "couples"),
        (lambda o, y: F.cross_entropy(o @ y.T, torch.arange(len(o))), "neither a mean nor a sum"),
        (lambda o, y: (o - y).norm(), "neither a mean nor a sum"),
        (lambda o, y: (o - y) ** 2, r"not shape \(8, 4\)"),
        (lambda o, y: 1.0, "must return a tensor"),
        (lambda o, y: o.detach().mean(), "does not depend"),
        (lambda o, y: (o - 100).log().mean(), "first appear in the loss"),
        (nn.MSELoss, "must be a callable such as"),
        (None, "Pass `loss`"),
    ],
)
def test_losses(call, loss, message):
    with pytest.raises(curv.CurvError, match=message):
        call(nn.Linear(4, 4).double(), (normal(8, 4), normal(8, 4)), loss)


X, Y = torch.ones(4, 2), torch.zeros(4, dtype=torch.long)


@CALLS
@pytest.mark.parametrize(
    ("batch", "options", "message"),
    [
        ((X[:0], Y[:0]), {}, "empty"),
        ((X, Y[:3]), {}, "different lengths: 4 and 3"),
        ((X, Y - 100), {}, "All targets are ignored"),
        ((X / 0, Y), {}, "first appear in the inputs"),
        ((X, X, Y), {}, "tuple of length 3"),
        (X, {}, "not a Tensor"),
        ((X, Y), {"params": ["weight", "wieght"]}, "'wieght' matches no parameter"),
        ((X, Y), {"params": []}, "`params` is empty"),
    ],
)
def test_bad_input(call, batch, options, message):
    with pytest.raises(curv.CurvError, match=message):
        call(nn.Linear(2, 3), batch, nn.CrossEntropyLoss(), **options)


def test_a_broken_parameter_is_named():
    model = around(nn.Linear(4, 4))
    model.middle.bias.data[0] = torch.nan
    with pytest.raises(curv.CurvError, match=r"`middle.bias` holds them"):
        curv.analyze(model, (normal(8, 4), normal(8, 4)), squared_error)


def test_what_cannot_fit_is_refused_before_it_runs():
    model, batch = nn.Linear(1000, 1000), (torch.zeros(1, 1000).expand(10**6, -1), torch.zeros(10**6).long())
    with pytest.raises(curv.CurvError, match=r"4,004.0 GB.*per_example_sq_norms"):
        curv.per_example_grads(model, batch, nn.CrossEntropyLoss())

    class Endless:
        def __len__(self):
            return 10**7

        def __iter__(self):
            yield batch[0][:4], batch[1][:4]
            raise AssertionError("read on although the first batch showed that it cannot fit")

    with pytest.raises(curv.CurvError, match="memory"):
        curv.analyze(model, Endless(), nn.CrossEntropyLoss())


def test_interaction_behind_a_weight_of_zero():
    model = around(MIXING["recurrence over the batch"]())
    nn.init.zeros_(model.last.weight)
    with pytest.raises(curv.CurvError, match=r"examples interact.*`middle"):
        curv.per_example_grads(model, (normal(8, 4), normal(8, 4)), squared_error)


def test_analyze_refuses_an_infinite_input_that_only_a_frozen_weight_multiplies():
    model, x = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 2)), torch.randn(4, 2)
    x[3, 0] = torch.inf
    with pytest.raises(curv.CurvError, match="first appear in the inputs"):
        curv.analyze(model, (x, torch.zeros(4).long()), nn.CrossEntropyLoss(), params="*.bias")
