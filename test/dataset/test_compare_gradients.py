"""`compare_gradients` against dense float64 gradients, and its intervals against known populations."""

import math

import oracle
import pytest
import torch
import torch.nn.functional as F
from operator_cases import classifier, cut, trained
from problems import mlp, normal
from torch import nn

import curv


def unbiased_product(first, second):
    """The mean inner product of two rows from different groups, where row i is in group i mod 17."""
    apart = torch.arange(len(first))[:, None] % 17 != torch.arange(len(second)) % 17
    return float((first @ second.T)[apart].mean())


def assert_matches(found, gradients, rel=1e-9):
    for name, rows in gradients.items():
        variance = float(rows.var(0).sum())
        assert found.variance[name].value == pytest.approx(variance, rel=rel, abs=1e-12)
        assert found.norm[name].value ** 2 == pytest.approx(
            float(rows.mean(0).square().sum()) - variance / len(rows), rel
        )
    (a, first), (b, second) = gradients.items()
    cosine = (
        unbiased_product(first, second) / (unbiased_product(first, first) * unbiased_product(second, second)) ** 0.5
    )
    assert found.cosine[a, b].value == found.cosine[b, a].value == pytest.approx(cosine, rel)


def two_sources():
    model, (x, _), loss = classifier(70)
    labels = (torch.arange(70) % 7 == 0).long()
    return model, {"a": (x[:40] + 1, labels[:40]), "b": (x[40:] + 1, 2 - labels[40:])}, loss


@pytest.mark.parametrize("weight", [None, [2, 1, 3]], ids=["even", "uneven"])
def test_sources_match_the_dense_estimates(weight):
    model, sources, _ = two_sources()
    loss = nn.CrossEntropyLoss(weight and torch.tensor(weight).double())
    found = curv.compare_gradients(model, {"a": iter(cut(sources["a"], 9)), "b": sources["b"]}, loss)
    assert_matches(found, {name: oracle.gradient_matrix(model, batch, loss) for name, batch in sources.items()})
    layer = {name: oracle.gradient_matrix(model, batch, loss, ["0.weight"]) for name, batch in sources.items()}
    assert_matches(found.per_parameter["0.weight"], layer)
    assert found.examples == {"a": 40, "b": 30}


def test_an_optimizer_scales_the_gradients():
    model, sources, loss = two_sources()
    optimizer, scale = trained(model, sources["a"], loss)
    found = curv.compare_gradients(model, sources, loss, optimizer=optimizer)
    assert_matches(found, {name: oracle.gradient_matrix(model, batch, loss) * scale for name, batch in sources.items()})


def test_sketches_leave_norms_and_variances_exact():
    model, loss = nn.Linear(6000, 3).double(), nn.CrossEntropyLoss()
    sources = {name: (normal(20, 6000) / 80 + 0.01, torch.full((20,), label)) for name, label in (("a", 0), ("b", 1))}
    found = curv.compare_gradients(model, sources, loss)
    gradients = {name: oracle.gradient_matrix(model, batch, loss) for name, batch in sources.items()}
    assert_matches(found, gradients, rel=0.01)
    assert found.variance["a"].value == pytest.approx(float(gradients["a"].var(0).sum()), rel=1e-9)


@pytest.mark.parametrize("as_step", [False, True], ids=["loss", "step"])
@pytest.mark.parametrize("second", ["mean", "sum", "penalty"])
def test_terms_are_compared_as_the_step_returns_them(second, as_step):
    model, sources, loss = two_sources()
    batch = sources["a"]

    def terms(output, y):
        other = model[2].bias.square().sum() if second == "penalty" else getattr(output.square().sum(1), second)()
        return {"task": loss(output, y), "other": other, "logits": output, "accuracy": (output.argmax(1) == y).sum()}

    given = {"training_step": lambda batch: terms(model(batch[0]), batch[1])} if as_step else {"loss": terms}
    found = curv.compare_gradients(model, cut(batch, 20), **given)
    other = oracle.gradient_matrix(model, batch, lambda output, y: output.square().sum(1))
    if second == "penalty":
        other = F.pad(2 * model[2].bias.detach(), (36, 0)).expand(40, -1)
    other = other * (20 if second == "sum" else 1)
    assert_matches(found, {"task": oracle.gradient_matrix(model, batch, loss), "other": other})


def test_interacting_examples_are_compared_by_whole_batches():
    _, sources, loss = two_sources()
    model = nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Linear(4, 3)).double()
    batches = {name: cut(batch, 5) for name, batch in sources.items()}
    found = curv.compare_gradients(model, batches, loss)
    assert not model[1].num_batches_tracked and "whole batches" in found.notes[0]
    means = [torch.autograd.grad(loss(model(x), y), list(model.parameters())) for x, y in batches["a"]]
    means = torch.stack([nn.utils.parameters_to_vector(parts) for parts in means])
    assert found.variance["a"].value == pytest.approx(5 * float(means.var(0).sum()))
    assert found.norm["a"].value ** 2 == pytest.approx(unbiased_product(means, means))
    single = curv.compare_gradients(model, sources, loss)
    assert "not corrected" in str(single.cosine["a", "b"]) and math.isnan(single.variance["a"].value)


class Repeats(nn.ModuleList):
    """Each layer is an independent trial, in which an example's gradient is its input."""

    def forward(self, x):
        return sum(layer(part) for layer, part in zip(self, x.unbind(1), strict=True))


@pytest.mark.parametrize("shared", [False, True], ids=["independent", "the same noise"])
def test_intervals_cover_the_truth_where_noise_halves_the_plain_cosine(shared):
    layers = Repeats(nn.Linear(64, 1, bias=False) for _ in range(100))
    a, b = F.pad(torch.tensor([[1, 0], [-0.6, 0.8]]), (0, 62))
    noise, other = torch.randn(2, 68, len(layers), 64)
    sources = {"a": (noise + a, None), "b": ((noise if shared else other) + b, None)}
    repeats = curv.compare_gradients(layers, sources, lambda output, _: output, check=False).per_parameter.values()
    cosines = [each.cosine["a", "b"] for each in repeats]
    norms, variances = [each.norm["a"] for each in repeats], [each.variance["b"] for each in repeats]
    for estimates, truth in ((cosines, -0.6), (norms, 1), (variances, 64)):
        assert sum(each.low <= truth <= each.high for each in estimates) >= 0.9 * len(layers)
    assert torch.tensor([each.value for each in cosines]).nanmedian() == pytest.approx(-0.6, abs=0.07)
    assert sum(each.high < 0 for each in cosines) > len(layers) / 3  # the intervals are not just wide


def test_a_mean_gradient_that_is_noise_has_no_cosine():
    model, x = nn.Linear(50, 1, bias=False).double(), normal(100, 50)
    sources = {"noise": [x - x.mean(0)], "signal": [x + 1]}
    found = curv.compare_gradients(model, sources, training_step=lambda x: model(x).mean())
    cosine = found.cosine["noise", "signal"]
    assert not cosine.resolved and "'noise' cannot be told from zero" in str(cosine)
    assert found.norm["noise"].low == 0 and "No conflict is shown" in str(found)


def test_it_prints_the_answers_and_converts():
    model, x = mlp([2, 1], bias=False), normal(200, 2)
    sources = {"<a>": [0.1 * x + 1], "b": [x.flip(0) - 3]}
    found = curv.compare_gradients(model, sources, training_step=lambda x: model(x).mean())
    text = " ".join(str(found).split())
    assert "'<a>' and 'b' conflict" in text
    assert "'b' has the largest mean gradient" in text and "'b' has the largest variance, 100 times" in text
    assert "<a>" not in found._repr_html_()
    frame = found.to_pandas()
    assert frame.loc[("total", "b"), "cosine_<a>_high"] == found.cosine["<a>", "b"].high
    assert frame.loc[("0.weight", "b"), "norm"] == found.per_parameter["0.weight"].norm["b"].value
    assert found.per_parameter["0.weight"].to_pandas().equals(frame.loc["0.weight"])
    assert found.cosine["b", "b"].low == frame.loc[("0.weight", "b"), "cosine_b"] == 1


@pytest.mark.parametrize("index", [1, 9])
def test_a_nan_example_is_named(index):
    model, (x, y), loss = classifier()
    broken = x.index_fill(0, torch.tensor(index), math.nan)
    with pytest.raises(curv.CurvError, match=f"the inputs.* index {index} in the source 'b'"):
        curv.compare_gradients(model, {"a": (x, y), "b": cut((broken, y), 4)}, loss)


def test_bad_arguments_are_named():
    model, sources, loss = two_sources()
    for data in (sources["a"], {"a": sources["a"]}):
        with pytest.raises(curv.CurvError, match="two or more"):
            curv.compare_gradients(model, data, loss)
    with pytest.raises(curv.CurvError, match="'b' holds no batches"):
        curv.compare_gradients(model, sources | {"b": []}, loss)
    with pytest.raises(curv.CurvError, match="put it in a list"):
        curv.compare_gradients(model, {"a": normal(4, 5), "b": normal(4, 5)}, training_step=lambda x: model(x).mean())


def test_predictions_are_no_terms_and_detached_terms_are_named():
    model, sources, loss = two_sources()

    def terms(output, y):
        task, size = loss(output, y), output.square().mean()
        return {"loss": task + size, "task": task, "size": size.detach(), "prediction": output[:, 0]}

    found = curv.compare_gradients(model, sources["a"], terms)
    assert list(found.norm) == ["loss", "task"] and "lack of a gradient: 'size'." in str(found)
    with pytest.raises(curv.CurvError, match=r"nothing to compare.*'task', 'size'"):
        curv.compare_gradients(model, sources["a"], lambda output, y: terms(output, y) | {"task": 0.5})
