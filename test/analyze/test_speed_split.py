"""Splitting a batch for speed never changes the result."""

import math

import pytest
import torch
import torch.nn.functional as F
from loop import Net, normal
from torch import nn

import curv
from curv._analyze import analysis_plan

N, LATE = 24, 0.125


def with_a_hook(m, x):
    hidden = m.a(x)
    hidden.register_hook(lambda gradient: gradient / len(gradient))
    return hidden


def padded_loss(output, y):
    return F.cross_entropy(output, y, ignore_index=0)


def analyzed(function, loss=padded_loss):
    """The total, and the sizes of the batches that the model saw."""
    torch.manual_seed(0)
    model, sizes = Net(function, a=nn.Linear(4, 4)), []
    model.register_forward_pre_hook(lambda module, args: sizes.append(len(args[0])))
    inputs = normal(N, 4)
    inputs[-6, 0] = LATE
    return dict(curv.analyze(model, (inputs, torch.arange(N) % 4), loss, samples=2).total), sizes


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda m, x: m.a(x), id="plain"),
        pytest.param(lambda m, x: m.a(F.dropout(x)), id="dropout"),
        pytest.param(with_a_hook, id="hook"),
        pytest.param(lambda m, x: m.a(x * (2 if len(x) > 8 else 1)), id="other code for large batches"),
        pytest.param(lambda m, x: m.a(x * (len(x) > 8 or x[0, 0] != LATE)), id="only the last piece differs"),
        pytest.param(lambda m, x: m.a(x.view(N, 4) if len(x) > 2 else x), id="a piece raises"),
    ],
)
def test_the_result_is_that_of_the_whole_batch(function, monkeypatch):
    whole, whole_sizes = analyzed(function)
    monkeypatch.setattr(analysis_plan, "_GRAPH_BYTES", 1)
    found, sizes = analyzed(function)
    assert found == pytest.approx(whole, nan_ok=True)
    assert sizes != whole_sizes, "the patch no longer makes `analyze` try to split"


def hardest_eight(output, y):
    losses = F.cross_entropy(output, y, reduction="none")
    return losses * (losses >= losses.detach().topk(min(8, len(y))).values[-1])


@pytest.mark.parametrize(
    ("function", "loss"),
    [(lambda m, x: m.a(x - x.mean(0) if len(x) > 8 else x), padded_loss), (lambda m, x: m.a(x), hardest_eight)],
    ids=["model", "loss"],
)
def test_an_interaction_that_no_piece_shows_is_still_refused(function, loss, monkeypatch):
    monkeypatch.setattr(analysis_plan, "_GRAPH_BYTES", 1)
    with pytest.raises(curv.CurvError, match=r"interact|couples"):
        analyzed(function, loss)


@pytest.mark.parametrize(
    "step",
    [
        lambda output, y: F.cross_entropy(output, y, reduction="none").sum() / (y >= 0).sum(),
        lambda output, y: (F.cross_entropy(output, y, reduction="none") / (y >= 0).double().mean()).mean(),
    ],
    ids=["own mean", "normalised mask"],
)
def test_a_later_batch_with_missing_targets(step, monkeypatch):
    model, labels = nn.Linear(4, 4).double(), torch.arange(N) % 4
    data = [(normal(N, 4), labels), (normal(N, 4), labels.masked_fill(torch.arange(N) < 7, -100))]
    totals = []
    for size in math.inf, 1:
        monkeypatch.setattr(analysis_plan, "_GRAPH_BYTES", size)
        totals.append(dict(curv.analyze(model, data, training_step=lambda b: step(model(b[0]), b[1])).total))
    assert totals[1] == pytest.approx(totals[0], nan_ok=True)
