"""`max_learning_rate(batch_size=)`, against training. benchmarks/stable_rate.py is the long version."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from operator_cases import cut
from torch import nn, optim

import curv
from curv_experiments.digits import load_digits

pytestmark = pytest.mark.filterwarnings("ignore:.*too young")


def train(model, optimizer, data, loss, size, steps):
    """The highest loss on all the data, over what it was at the start."""
    inputs, targets = data
    losses = [loss(model(inputs), targets).item()]
    for step in range(1, steps + 1):
        chosen = torch.randint(len(inputs), (size,))
        optimizer.zero_grad()
        loss(model(inputs[chosen]), targets[chosen]).backward()
        optimizer.step()
        if step % 10 == 0:
            losses.append(loss(model(inputs), targets).item())
    return torch.tensor(losses).nan_to_num(torch.inf).max().item() / losses[0]


def growth(model, data, loss, size, rate):
    model = copy.deepcopy(model)
    return train(model, optim.SGD(model.parameters(), rate, momentum=0.9), data, loss, size, 200)


@pytest.mark.parametrize("size", [8, 64, 512])
def test_on_digits_it_lies_within_0_4_to_1_5_of_the_rate_that_doubles_the_loss(size):
    data, loss = load_digits(train_size=2048)[0], F.cross_entropy
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
    optimizer = optim.SGD(model.parameters(), 0.02, momentum=0.9)
    train(model, optimizer, data, loss, 32, 150)
    rate = curv.curvature(model, data, loss, optimizer=optimizer).max_learning_rate(batch_size=size)
    assert growth(model, data, loss, size, rate / 1.5) < 2 < growth(model, data, loss, size, rate / 0.4)


def limit(top, noise):
    return 2 / math.hypot(top, 1.4 * noise)


def regression(outputs=3):
    model = nn.Linear(4, outputs, bias=False).double()
    x, y = torch.randn(50, 4).double(), torch.randn(50, outputs).double()
    return model, (x, y), torch.linalg.eigvalsh(2 * x.T @ x / 50)


@pytest.mark.parametrize("kind", ["hessian", "ggn"])
@pytest.mark.parametrize(
    ("options", "gain", "drift"),
    [
        ({}, 1, 1),
        ({"momentum": 0.8}, 1 / 1.8, 5),
        ({"momentum": 0.8, "nesterov": True}, 2.6 / 1.8, 5),
        ({"momentum": 0.8, "dampening": 0.5}, 0.5 / 1.8, 2.5),
    ],
)
def test_each_square_of_a_squared_error_is_a_term(kind, options, gain, drift):
    model, batch, values = regression()  # H has each of `values` / 3 three times
    optimizer = optim.SGD(model.parameters(), **options)
    operator = curv.curvature(model, cut(batch, 20), nn.MSELoss(), kind=kind, optimizer=optimizer)
    expected = limit(gain * values[-1] / 3, drift * values.sum() / (3 * 7))
    assert operator.max_learning_rate(batch_size=7) == pytest.approx(expected)


def test_a_summed_loss_is_that_of_batch_size_examples():
    model, batch, _ = regression(outputs=1)
    mean, summed = (curv.curvature(model, batch, nn.MSELoss(reduction=name)) for name in ("mean", "sum"))
    assert summed.max_learning_rate(batch_size=7) == pytest.approx(mean.max_learning_rate(batch_size=7) / 7)


def test_adams_noise_is_in_its_coordinates():
    model, (x, y), _ = regression(outputs=1)
    adam = optim.Adam(model.parameters(), eps=0)
    F.mse_loss(model(x), y).backward()
    adam.step()
    scale = model.weight.grad[0].abs().rsqrt()
    values = torch.linalg.eigvalsh(scale[:, None] * (2 * x.T @ x / 50) * scale)
    rate = curv.curvature(model, (x, y), F.mse_loss, optimizer=adam).max_learning_rate(batch_size=7)
    assert rate == pytest.approx(limit(values[-1] / 19, values.sum() / 7))


def test_a_sequence_counts_as_its_positions_without_the_ignored_ones():
    model, x, y = nn.Linear(4, 3).double(), torch.randn(400, 8, 4).double(), torch.randint(3, (400, 8))
    y[:, 5:] = -100

    def loss(logits, targets):
        return F.cross_entropy(logits.flatten(0, -2), targets.flatten())

    sequences = curv.curvature(model, (x, y), loss, kind="hessian")
    positions = curv.curvature(model, (x[:, :5].flatten(0, 1), y[:, :5].flatten()), loss, kind="hessian")
    rate = sequences.max_learning_rate(batch_size=1)
    assert rate == pytest.approx(positions.max_learning_rate(batch_size=5), rel=0.02)
    assert rate < 0.8 * sequences.max_learning_rate()


def test_a_loss_that_cannot_double_counts_its_examples():
    model, batch, values = regression(outputs=1)
    operator = curv.curvature(model, batch, lambda output, y: F.mse_loss(output, y) - 100, kind="hessian")
    assert operator.max_learning_rate(batch_size=7) == pytest.approx(limit(values[-1], values.sum() / 7))


@pytest.mark.parametrize("kind", ["hessian", "ggn"])
def test_a_training_step_gives_the_rate_of_its_loss(kind):
    model = nn.Sequential(nn.Embedding(9, 4), nn.Tanh(), nn.Linear(4, 9)).double()
    ids = torch.randint(9, (30, 5))

    def step(batch):
        return F.cross_entropy(model(batch["ids"][:, :-1]).mT, batch["ids"][:, 1:])

    adam = optim.AdamW(model.parameters())
    step({"ids": ids % 6}).backward()  # three tokens stay unseen
    adam.step()
    options = {"kind": kind, "optimizer": adam}
    by_step = curv.curvature(model, [{"ids": part} for part in ids.split(20)], training_step=step, **options)
    by_loss = curv.curvature(
        model, cut((ids[:, :-1], ids[:, 1:]), 20), lambda z, y: F.cross_entropy(z.mT, y), **options
    )
    for size in (None, 2):
        assert by_step.max_learning_rate(batch_size=size) == pytest.approx(by_loss.max_learning_rate(batch_size=size))


@pytest.mark.parametrize("through_module", [False, True])
def test_a_step_that_shows_no_outer_loss_counts_its_examples(through_module):
    class Errors(nn.Linear):
        def forward(self, x, y):
            return (super().forward(x) - y).square()

    _, batch, values = regression(outputs=1)
    model = Errors(4, 1, bias=False).double()
    errors = model if through_module else model.forward
    operator = curv.curvature(model, batch, training_step=lambda batch: errors(*batch).mean(), kind="hessian")
    assert operator.max_learning_rate(batch_size=7) == pytest.approx(limit(values[-1], values.sum() / 7))


def test_refusals():
    model, batch, _ = regression()
    for kind, size, message in [("ggn", 0, "at least 1"), ("ggn", 2.5, "integer"), ("kron", 8, "keeps no data")]:
        with pytest.raises(curv.CurvError, match=message):
            curv.curvature(model, batch, nn.MSELoss(), kind=kind).max_learning_rate(batch_size=size)
