"""Gauss-Newton results for losses on a vocabulary that are not one cross-entropy."""

import oracle
import pytest
import torch
import torch.nn.functional as F
from loop import normal
from torch import nn

import curv


def distillation(logits, teacher, temperature=2):
    log_p = (logits / temperature).log_softmax(-1).flatten(0, 1)
    return F.kl_div(log_p, (teacher / temperature).softmax(-1).flatten(0, 1), reduction="batchmean") * temperature**2


def cross_entropy(logits, teacher):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), teacher[:, 1:].argmax(2).flatten())


LOSSES = {
    "distillation": distillation,
    "distillation and cross-entropy": lambda z, t: 0.3 * distillation(z, t) + cross_entropy(z, t),
    "z-loss": lambda z, t: cross_entropy(z, t) + 0.1 * z.logsumexp(2).square().mean(),
    "negative z-loss": lambda z, t: F.cross_entropy(z.mT, t.argmax(2)) + 0.02 * (z - 9).logsumexp(2).square().mean(),
    "distillation and squares": lambda z, t: distillation(z, t) + z.square().mean(),
}


def problem(classes):
    model = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, classes)).double()
    return model, (normal(4, 3, 2), normal(4, 3, classes))


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("as_step", [False, True])
def test_exact_and_sampled_rows(name, as_step, monkeypatch):
    monkeypatch.setattr("curv._capture.roots.autograd_root._MAX_DENSE_OUTPUTS", 10)
    (model, batch), loss = problem(5), LOSSES[name]
    form = {"training_step": lambda batch: loss(model(batch[0]), batch[1])} if as_step else {"loss": loss}
    expected = oracle.gauss_newton(model, batch, loss)
    total = curv.analyze(model, batch, method="exact", **form).total
    assert total["H_fro"] == pytest.approx(float(expected.norm()), rel=1e-9)
    if not as_step:
        sampled = curv.curvature(model, batch, samples=200, **form) @ torch.eye(len(expected)).double()
        assert (sampled - expected).norm() < 0.15 * expected.norm()


def test_a_wide_vocabulary():
    model, batch = problem(1000)
    loss, names = LOSSES["distillation and cross-entropy"], ["0.weight"]
    vector = normal(6)

    def logits(weight):
        return torch.func.functional_call(model, {"0.weight": weight.view(3, 2)}, batch[0])

    z, pushed = torch.autograd.functional.jvp(logits, model[0].weight.detach().flatten(), vector)
    expected = (pushed * torch.autograd.functional.hvp(lambda z: loss(z, batch[1]), z, pushed)[1]).sum()
    assert vector @ (curv.curvature(model, batch, loss, params=names) @ vector) == pytest.approx(float(expected))
    assert curv.analyze(model, batch, loss, params=names).total.method == "exact-sampled"
    with pytest.raises(curv.CurvError, match="must add up from"):
        curv.analyze(model, batch, lambda z, t: (z - t).square().sum(2).square().mean())
