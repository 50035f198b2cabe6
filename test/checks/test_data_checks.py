"""The checks of the data, which see it only through the loss and the gradients."""

import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from followed import by_step, followed, following
from torch import nn

from curv._checks import run_checks
from curv._checks.registry import FAILED
from curv._logs.history import History, Series, read_history
from curv._logs.model_tags import LOSS_FORM, TOP_CLASS, TOP_CLASS_EXCESS


def train(model, batches, loss=F.cross_entropy, optimizer=torch.optim.Adam, rate=1e-2):
    trainer = optimizer(model.parameters(), rate)
    for x, y in batches:
        trainer.zero_grad()
        loss(model(x), y).backward()
        trainer.step()


def logged(folder, *arguments, **options):
    return followed(folder, lambda: train(*arguments, **options))


def names(history):
    results = run_checks(history)
    assert not [reason for reason in results.not_checked.values() if reason.startswith(FAILED)]
    return [found.check for found in results.findings]


def mlp(outputs, *between, bias=True):
    return nn.Sequential(nn.Linear(8, 32), *between or [nn.ReLU()], nn.Linear(32, outputs, bias))


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.cell, self.head = kind(2, 16, batch_first=True), nn.Linear(16, 4)

    def forward(self, x):
        return self.head(self.cell(x.view(-1, 4, 2))[0][:, -1])


def convolutional(*between):
    layers = nn.Conv1d(1, 8, 3), nn.MaxPool1d(2), *between, nn.GELU(), nn.Flatten(), nn.Linear(24, 4)
    return nn.Sequential(nn.Unflatten(1, (1, 8)), *layers)


def scaled(scale, steps=6):
    return [(scale * x, x[:, :4].argmax(1)) for x in torch.randn(steps, 32, 8)]


@pytest.mark.parametrize("scale", [1, 300])
@pytest.mark.parametrize(
    "model",
    [lambda: mlp(4), lambda: mlp(4, nn.Tanh()), lambda: nn.Linear(8, 4), convolutional, lambda: Recurrent(nn.LSTM)],
)
def test_large_inputs(tmp_path, model, scale):
    found = run_checks(logged(tmp_path, model(), scaled(scale), rate=1e-3)).findings
    assert [each.check for each in found] == ["input-scale"] * (scale > 1)
    for each in found:
        size = float(re.search(r"about ([\d,.]+),", each.evidence)[1].replace(",", ""))
        assert scale / 2.5 < size < scale * 2.5


def test_tiny_inputs(tmp_path):
    (found,) = run_checks(logged(tmp_path, mlp(4), scaled(1e-3))).findings
    assert found.title == "The inputs of `0` are too small"


@pytest.mark.parametrize(
    "model", [lambda: convolutional(nn.BatchNorm1d(8)), lambda: mlp(4, nn.LayerNorm(32), nn.ReLU())]
)
def test_a_norm_after_the_first_layer_makes_the_scale_harmless(tmp_path, model):
    results = run_checks(logged(tmp_path, model(), scaled(300), rate=1e-3))
    assert results.findings == [] and "input-scale" in results.clean


def test_a_first_layer_without_a_bias_is_not_checked(tmp_path):
    model = nn.Sequential(nn.Linear(8, 16, bias=False), nn.ReLU(), nn.Linear(16, 4))
    assert "input-scale" in run_checks(logged(tmp_path, model, scaled(300, steps=2))).not_checked


@pytest.mark.parametrize("model", [lambda: nn.Sequential(nn.Linear(8, 1)), lambda: mlp(1, nn.Tanh())])
def test_a_bias_gradient_that_cancels_by_symmetry_is_no_large_input(tmp_path, model):
    model, x = model(), torch.randn(64, 8)
    for layer in model[::2]:
        nn.init.zeros_(layer.bias)
    x = torch.cat([x, -x])
    history = logged(tmp_path, model, [(x, 100 * x[:, :1])] * 6, F.mse_loss, torch.optim.SGD, 1e-4)
    assert "input-scale" in run_checks(history).clean


def classes(labels, size=16, epochs=1):
    x = torch.randn(int(labels.max()) + 1, 8)[labels] / 2 + torch.randn(len(labels), 8)
    return list(zip(x.split(size), labels.split(size), strict=True)) * epochs


def binary(output, labels):
    return F.binary_cross_entropy_with_logits(output[:, 0], labels.float())


def test_the_logged_excess_is_the_labels_share_less_the_mean_prediction(tmp_path):
    model, batches = mlp(5), classes(torch.randint(5, (48,)))
    history = logged(tmp_path, model, batches, rate=0.0)
    for step, (x, y) in enumerate(batches):
        excess = (F.one_hot(y, 5) - model(x).double().softmax(1)).mean(0).detach()
        assert by_step(history, TOP_CLASS)[step] == excess.argmax()
        assert by_step(history, TOP_CLASS_EXCESS)[step] == pytest.approx(excess.max().item(), abs=1e-6)


@pytest.mark.parametrize("is_sorted", [True, False])
@pytest.mark.parametrize(
    ("count", "each", "epochs", "bias"), [(4, 400, 1, True), (2, 600, 1, True), (30, 40, 1, True), (4, 400, 1, False)]
)
def test_classes_in_order(tmp_path, count, each, epochs, bias, is_sorted):
    labels = torch.arange(count).repeat_interleave(each)
    batches = classes(labels if is_sorted else labels[torch.randperm(len(labels))], epochs=epochs)
    model, loss = (mlp(1), binary) if count == 2 else (mlp(count, bias=bias), F.cross_entropy)
    assert names(logged(tmp_path, model, batches, loss)) == ["sorted-data"] * is_sorted


@pytest.mark.parametrize("count", [2, 4])
def test_a_run_that_ends_within_its_first_class(tmp_path, count):
    assert names(logged(tmp_path, mlp(count), classes(torch.zeros(1600, dtype=torch.long)))) == ["sorted-data"]


@pytest.mark.parametrize(("size", "weight"), [(16, None), (16, torch.tensor([1.0, 50, 50])), (1, None)])
def test_rare_classes_and_tiny_batches_are_not_sorted(tmp_path, size, weight):
    labels = torch.tensor([0.96, 0.02, 0.02]).multinomial(100 * size, replacement=True)
    history = logged(tmp_path, mlp(3), classes(labels, size), nn.CrossEntropyLoss(weight))
    assert "sorted-data" in run_checks(history).clean


def test_actions_weighted_by_their_returns_are_no_labels(tmp_path):
    def policy_gradient(output, actions):
        return (F.cross_entropy(output, actions, reduction="none") * torch.rand(len(actions))).mean()

    history = logged(tmp_path, mlp(2), classes(torch.arange(2).repeat_interleave(32)), policy_gradient)
    assert "weights each example" in run_checks(history).not_checked["sorted-data"]


def regression(count=800, order=None, epochs=3):
    x = torch.randn(count, 8)
    y = x[:, :1] + torch.randn(count, 1) / 2
    rows = y[:, 0].argsort() if order else torch.arange(count)
    return list(zip(x[rows].split(16), y[rows].split(16), strict=True)) * epochs


def test_targets_in_order(tmp_path):
    assert names(logged(tmp_path, mlp(1), regression(order=True), F.mse_loss)) == ["sorted-data"]


def test_targets_that_are_renewed_now_and_then_are_not_sorted(tmp_path):
    batches = [(x, y / 10 + step // 40 + 1) for step, (x, y) in enumerate(regression())]
    assert "sorted-data" in run_checks(logged(tmp_path, mlp(1), batches, F.mse_loss)).clean


@pytest.mark.parametrize(
    ("value", "optimizer"), [(-999, torch.optim.Adam), (-99999, torch.optim.SGD), (torch.nan, torch.optim.Adam)]
)
def test_one_bad_target(tmp_path, value, optimizer):
    batches = regression(epochs=2)
    batches[37][1][5] = value
    history = logged(tmp_path, mlp(1), batches, F.mse_loss, optimizer)
    (found,) = run_checks(history).findings
    assert (found.check, found.step) == ("bad-example", 37)


def test_the_trial_run_names_the_example(tmp_path):
    batches, model = regression(epochs=1), mlp(1)
    batches[37][1][5] = -999
    with following(tmp_path, probes=True):
        train(model, batches, F.mse_loss)
    assert "example 5 of that batch" in run_checks(read_history(tmp_path)).findings[0].evidence


def test_nan_from_a_logarithm_is_not_blamed_on_the_batch(tmp_path):
    steps = iter(range(50))

    def loss(output, y):
        return F.mse_loss(output, y) + 1e-3 * (output.abs() + (1 if next(steps) < 37 else -1)).log().mean()

    (found,) = run_checks(logged(tmp_path, mlp(1), regression(epochs=1), loss)).findings
    assert found.check == "blow-up" and "This run uses log:" in found.advice


@pytest.mark.parametrize("seed", range(10))
def test_heavy_tails_and_hard_batches_are_no_bad_example(seed):
    random = np.random.default_rng(seed)
    heavy = (random.lognormal(0, 1, (2000, 32)) ** 2).mean(1)
    converged = 2.3 * 0.98 ** np.arange(2000) + 1e-4 + (random.random(2000) < 0.01) * random.random(2000)
    for losses in (heavy, converged, converged[500:]):
        history = History({"train/loss": Series(np.arange(len(losses)), losses)})
        history.details[LOSS_FORM] = {"fragile": [], "is_opaque": False, "classes": 10, "is_plain_mean": True}
        assert not {"bad-example", "sorted-data"} & set(names(history))
