"""Where `auto` cannot decompose H, its sharpness and step sizes are still those of the exact H."""

import copy
import math

import oracle
import pytest
import torch
import torch.nn.functional as F
from problems import ClassesFirst, cut, mlp, normal, with_loss
from torch import nn

import curv
from curv._analyze import analysis_plan
from curv_experiments.digits import load_digits

ALONG_GRADIENT = ["grad_curv", "step_openai", "regret_gradient"]
MEASURED = [*ALONG_GRADIENT, "H_l2", "H_erank", "step_div_inf", "step_div_1", "batch_openai", "batch_jain_simple"]


@pytest.fixture
def small_limit(monkeypatch):
    monkeypatch.setattr(analysis_plan, "MAX_EXACT_SIDE", 8)


def convolutional():
    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Tanh(), nn.Flatten(), nn.Linear(12, 4)).double()
    return with_loss(model, normal(11, 2, 3, 3), "class_weights")


def tagger():
    model = nn.Sequential(nn.Embedding(9, 3), nn.Tanh(), nn.Linear(3, 3), ClassesFirst()).double()
    return with_loss(model, torch.randint(6, (7, 3)), "ignore_index")


def many_examples():
    return with_loss(mlp([4, 6, 3], nn.Tanh), normal(90, 4), "mse")


@pytest.mark.usefixtures("small_limit")
@pytest.mark.parametrize("make", [convolutional, tagger, many_examples])
def test_each_block_and_the_total_against_the_oracle(make, tmp_path):
    model, batch, loss = problem = make()
    report, expected = curv.analyze(model, cut(batch, 5), loss), oracle.analyze(*problem)
    assert (report["0.weight"].method, report.total.method) == ("kron", "block-diagonal")
    for name, block in [*report.items(), ("total", report.total)]:
        for key in MEASURED:
            estimated = key == "batch_openai" and make is many_examples
            assert block[key] == pytest.approx(expected[name][key], rel=0.1 if estimated else 1e-3), (name, key)
        assert block["H_l2"] <= block["H_fro"]
        assert set(block.rough).isdisjoint(MEASURED)
        assert ("newton_fro" in block.rough) == (block.method != "exact")
    assert "Warning" not in str(report)
    report.save(tmp_path / "report.npz")
    assert curv.load_report(tmp_path / "report.npz").total.rough == report.total.rough


@pytest.mark.usefixtures("small_limit")
def test_a_dead_layer_has_no_step_size():
    model, batch, loss = with_loss(mlp([4, 6, 3]), normal(9, 4), "cross_entropy")
    model[0].bias.data -= 100
    block = curv.analyze(model, batch, loss)["0.weight"]
    assert (block.method, block["H_l2"], block.reasons["step_div_inf"]) == ("kron", 0, "the curvature is zero")


@pytest.mark.parametrize("method", ["kron", "ekfac"])
def test_an_explicit_approximation_warns(method):
    report = curv.analyze(*convolutional(), method=method)
    assert set(MEASURED) <= set(report.total.rough)
    assert "can destroy training" in " ".join(str(report).split())
    assert f"~{report.total['step_div_inf']:.4g}" in str(report)


@pytest.mark.usefixtures("small_limit")
def test_a_total_whose_blocks_are_partly_sampled():
    """The PReLU has no Kronecker factors, and from 410 examples on it has too many exact rows, so it is sampled."""
    model = nn.Sequential(nn.Linear(3, 9), nn.PReLU(9), nn.Linear(9, 6)).double()
    problem = with_loss(model, normal(410, 3), "cross_entropy")
    report, expected = curv.analyze(*problem), oracle.analyze(*problem)["total"]
    assert (report["0.weight"].method, report["1.weight"].method) == ("kron", "exact-sampled")
    assert report.total["grad_curv"] == pytest.approx(expected["grad_curv"], rel=1e-9)
    assert 0.8 < report.total["H_l2"] / expected["H_l2"] < 1.25


@pytest.mark.parametrize("make", [convolutional, tagger, many_examples])
def test_with_sampled_labels_the_total_curvature_along_the_gradient_is_exact(make):
    model, batch, loss = problem = make()
    report, expected = curv.analyze(model, cut(batch, 4), loss, samples=1), oracle.analyze(*problem)["total"]
    assert [report.total[key] for key in ALONG_GRADIENT] == pytest.approx([expected[key] for key in ALONG_GRADIENT])
    assert set(MEASURED) - set(report.total.rough) == set(ALONG_GRADIENT)
    assert "grad_curv" in report["0.weight"].rough


def test_the_exact_product_repeats_the_dropout_masks():
    model, batch, loss = with_loss(mlp([4, 9, 3], nn.Tanh).insert(2, nn.Dropout(0.5)), normal(12, 4), "cross_entropy")
    exact, sampled = (curv.analyze(model, cut(batch, 6), loss, samples=samples).total for samples in (None, 1))
    assert sampled["grad_curv"] == pytest.approx(exact["grad_curv"])


def test_without_a_second_derivative_grad_curv_is_marked_rough():
    class Margins(nn.Module):
        def forward(self, x):
            return x * nn.functional.multi_margin_loss(x, torch.zeros(len(x)).long(), p=2, reduction="none")[:, None]

    problem = with_loss(mlp([4, 3]).append(Margins()), normal(6, 4), "cross_entropy")
    assert "grad_curv" in curv.analyze(*problem, samples=2).total.rough


def test_the_step_sizes_of_a_cnn_hold_in_training():
    (images, labels), _ = load_digits(width=8, train_size=512)
    features = nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3, stride=2), nn.ReLU(), nn.Flatten()
    model = nn.Sequential(*features, nn.Linear(64, 10))

    def descend(model, rate, steps, momentum=0.0):
        optimizer, losses = torch.optim.SGD(model.parameters(), rate, momentum), []
        for _ in range(steps):
            optimizer.zero_grad()
            (loss := F.cross_entropy(model(images), labels)).backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    descend(model, 0.05, 60, momentum=0.9)
    report = curv.analyze(model, (images, labels), F.cross_entropy)
    total, operator = report.total, curv.curvature(model, (images, labels), F.cross_entropy)
    assert (report["2.weight"].method, total.method) == ("kron", "block-diagonal")
    assert total["H_l2"] == pytest.approx(float(operator.top_eigenvalues(1)), rel=0.01)

    below, above = (descend(copy.deepcopy(model), share * total["step_div_inf"], 12) for share in (0.9, 2.5))
    assert max(below) == below[0] > below[-1]
    assert max(above) > 2 * above[0]
    before, after = descend(copy.deepcopy(model), total["step_openai"], 2)
    assert before - after == pytest.approx(total["regret_gradient"], rel=0.25)


def test_the_exact_product_under_a_training_step():
    model, batch, loss = problem = tagger()
    report = curv.analyze(model, cut(batch, 4), training_step=lambda b: loss(model(b[0]), b[1]), samples=1)
    assert report.total["grad_curv"] == pytest.approx(oracle.analyze(*problem)["total"]["grad_curv"])


def test_labels_that_miss_the_curvature_give_no_step_beyond_the_exact_bound():
    model, inputs = nn.Linear(1, 2, bias=False).double(), torch.ones(2, 1, dtype=torch.float64)
    with torch.no_grad():
        model.weight.copy_(torch.tensor([[10.0], [0.0]]))
    total = curv.analyze(model, (inputs, torch.ones(2).long()), nn.CrossEntropyLoss(), samples=1).total
    rare = 1 / (1 + math.exp(10))
    assert total["H_l2"] == pytest.approx(2 * rare * (1 - rare))  # H has rank one, along the gradient
    assert total["step_div_inf"] == pytest.approx(1 / (rare * (1 - rare)))
