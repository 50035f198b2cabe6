"""`drowned-term`, and the gradients of a loss's terms."""

import pytest
import torch
import torch.nn.functional as F
from followed import following, verdict_on
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn

from curv._logs.history import read_history
from curv._logs.probe_tags import TERMS
from curv._record.readers import time_share_monitor


@pytest.fixture(autouse=True)
def _without_the_monitor(monkeypatch):
    monkeypatch.setattr(time_share_monitor, "_FIRST_TRIAL_STEP", 10**6)


def train(folder, model, loss, steps, rate=1e-2):
    with following(folder, probes=True):
        optimizer = torch.optim.Adam(model.parameters(), rate)
        for _ in range(steps):
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()
    return verdict_on(folder).runs[0]


SPELLINGS = [
    lambda errors, sizes, a, b: a * errors.mean() + b * sizes.mean(),
    lambda errors, sizes, a, b: (errors.mean(1) * a + b * sizes.mean(1)).mean() / 4,
    lambda errors, sizes, a, b: 1024 * torch.stack([a * errors.sum() / errors.numel(), b * sizes.mean()]).sum(),
    lambda errors, sizes, a, b: a * errors.mean() - sum(-b * each.mean() / 5 for each in sizes),
]


@pytest.mark.parametrize("spelling", SPELLINGS)
@settings(max_examples=3, phases=[Phase.generate])
@given(a=st.floats(0.01, 100), b=st.floats(0.01, 100))
def test_weights_values_and_ratios_do_not_depend_on_the_spelling(tmp_path_factory, spelling, a, b):
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2)).double()
    x, y, folder = torch.randn(5, 3).double(), torch.randn(5, 2).double(), tmp_path_factory.mktemp("log")

    def parts():
        return (model(x) - y).square(), model[0](x).square()

    train(folder, model, lambda: spelling(*parts(), a, b), steps=2, rate=0)
    values = [weight * part.mean() for weight, part in zip((a, b), parts(), strict=True)]
    shared = [torch.autograd.grad(value, list(model[0].parameters())) for value in values]
    norms = [torch.cat([each.flatten() for each in gradient]).norm().item() for gradient in shared]
    terms = sorted(read_history(folder).details[TERMS]["terms"], key=lambda term: not term["has_target"])
    assert [term["has_target"] for term in terms] == [True, False]
    assert [term["weight"] for term in terms] == pytest.approx([a, b])
    assert [term["readings"][0]["value"] for term in terms] == pytest.approx([value.item() for value in values])
    assert [term["readings"][0]["ratio"] for term in terms] == pytest.approx([norms[1] / norms[0], norms[0] / norms[1]])


@pytest.mark.parametrize("reduction", ["mean", "sum", "small weight"])
def test_a_mean_beside_a_sum_is_drowned_unless_its_weight_says_so(tmp_path, reduction):
    model, basis = nn.ModuleList([nn.Linear(200, 8), nn.Linear(4, 200)]), torch.randn(3, 200) / 3

    def loss():
        x = torch.randn(32, 3) @ basis
        mean, log_variance = model[0](x).chunk(2, 1)
        error = (model[1](mean + torch.randn_like(mean) * (log_variance / 2).exp()) - x).square()
        divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum(1).mean() / 2
        return divergence + (error.sum(1) if reduction == "sum" else error * 1).mean() * (
            0.1 if " " in reduction else 1
        )

    run = train(tmp_path, model, loss, steps=130)
    found = [each for each in run.findings if each.check == "drowned-term"]
    assert len(found) == (reduction == "mean") and ("drowned-term" in run.clean) == (not found)
    assert all("test_terms.py:" in each.source for each in found)


def test_label_smoothing_is_one_term(tmp_path):
    model = nn.Linear(3, 4)
    train(
        tmp_path, model, lambda: F.cross_entropy(model(torch.randn(5, 3)), torch.arange(5) % 4, label_smoothing=0.1), 2
    )
    assert read_history(tmp_path).details[TERMS]["terms"] == []
