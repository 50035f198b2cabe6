"""`example_scores` against each example run alone, in float64."""

import copy

import oracle
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from operator_cases import classifier, cut, expected_matrix, trained
from problems import LOSSES, mlp, normal, with_loss
from torch import nn
from torch.testing import assert_close
from torch.utils import data as loaders
from tqdm import tqdm

import curv
from curv._state import random_state


def alone(model, batch, loss):
    """Each example's loss and flat gradient, from a batch that holds nothing else."""
    losses = [loss(model(x), y).sum() for x, y in cut(batch, 1)]
    gradients = [torch.autograd.grad(each, list(model.parameters()), materialize_grads=True) for each in losses]
    return torch.stack(losses).detach(), torch.stack([nn.utils.parameters_to_vector(each) for each in gradients])


def assert_alone(scores, model, batch, loss):
    losses, gradients = alone(model, batch, loss)
    assert_close(scores["loss"], losses.nan_to_num(0))
    assert_close(scores["grad_norm"], gradients.norm(dim=1).nan_to_num(0))


def tokens(examples=6, length=6):
    """Sequences of different lengths. With as many positions as examples, a mistaken axis would go unnoticed."""
    model = nn.Sequential(nn.Embedding(7, 3), nn.Linear(3, 7)).double()
    x, y = torch.randint(7, (2, examples, length))
    return model, (x, y.masked_fill(torch.arange(length) > torch.arange(examples)[:, None], -100))


def each_token(output, y):
    return F.cross_entropy(output.mT, y, reduction="none")


def token_mean(output, y):
    return F.cross_entropy(output.flatten(0, 1), y.flatten())


TOKEN_LOSSES = {
    "flattened": token_mean,
    "scaled": lambda output, y: 3 * F.cross_entropy(output.mT, y),
    "time first": lambda output, y: F.cross_entropy(output.transpose(0, 1).flatten(0, 1), y.T.flatten()),
    "masked": lambda output, y: each_token(output, y).sum() / (y >= 0).sum(),
    "indexed": lambda output, y: each_token(output, y)[y >= 0].mean(),
    "two counts": lambda output, y: token_mean(output, y) + output.square().mean(),
    "one count": lambda output, y: token_mean(output, y) + token_mean(2 * output, y),
    "weights of mean one": lambda output, y: (
        each_token(output, y).sum(1) * (w := (y >= 0).sum(1)) / w.double().mean()
    ).mean(),
    "constant": lambda output, y: token_mean(output, y) + 1,
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_score_is_that_of_the_example_alone(name):
    model, batch, loss = with_loss(mlp([3, 4, 3], nn.Tanh), normal(7, 3), name)
    assert_alone(curv.example_scores(model, cut(batch, 4), loss, self_influence=False), model, batch, loss)


@pytest.mark.parametrize("as_step", [False, True], ids=["loss", "step"])
@pytest.mark.parametrize("name", TOKEN_LOSSES)
def test_a_sequences_score_ignores_the_others_padding(name, as_step):
    (model, batch), loss = tokens(), TOKEN_LOSSES[name]
    given = {"training_step": lambda batch: loss(model(batch[0]), batch[1])} if as_step else {"loss": loss}
    assert_alone(curv.example_scores(model, batch, self_influence=False, **given), model, batch, loss)


@pytest.mark.parametrize(
    "loss",
    [
        TOKEN_LOSSES["weights of mean one"],
        lambda output, y: each_token(output, y).sum(1) / (y >= 0).sum(1).double().mean(),
    ],
    ids=["scalar", "for each example"],
)
def test_a_first_batch_without_padding_does_not_hide_a_normalised_loss(loss):
    model, (x, y) = tokens()
    batch = x.flip(0), torch.cat([x[:3], y[:3]])
    assert_alone(curv.example_scores(model, cut(batch, 3), loss, self_influence=False), model, batch, loss)


@pytest.mark.parametrize("loss", [token_mean, lambda output, y: F.mse_loss(output.sum(2), y.double())])
def test_common_losses_take_one_pass_for_a_batch(loss):
    (model, batch), sizes = tokens(40), []
    model.register_forward_hook(lambda module, args, output: sizes.append(len(output)))
    curv.example_scores(model, batch, loss, self_influence=False)
    assert len(sizes) < 15


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_penalty_counts_in_full(reduction):
    model, batch, _ = classifier(5)

    def loss(output, y):
        return F.cross_entropy(output, y, reduction=reduction) + model[0].weight.square().sum()

    assert_alone(curv.example_scores(model, batch, loss, self_influence=False), model, batch, loss)
    with pytest.raises(curv.CurvError, match="self_influence=False"):
        curv.example_scores(model, batch, loss)


def test_an_example_that_fails_alone_is_explained():
    model, (x, y) = tokens()
    y[2] = -100
    assert curv.example_scores(model, (x, y), token_mean)["loss"][2] == 0
    with pytest.raises(curv.CurvError, match="fails on its own"):
        curv.example_scores(model, (x, y), TOKEN_LOSSES["masked"], self_influence=False)


@pytest.mark.parametrize("examples", [2, 11], ids=["few rows", "many rows"])
def test_self_influence_uses_the_damped_ekfac(examples):
    model, batch, loss = classifier(examples)
    if examples == 2:  # a Kronecker factor of low rank has no unique eigenvectors, so take the biases
        model = mlp([5, 9, 3], nn.Tanh)
        for layer in model[::2]:
            layer.weight.requires_grad_(False)
    H, G = expected_matrix("ekfac", model, batch, loss), oracle.gradient_matrix(model, batch, loss)
    expected = (G @ torch.linalg.inv(H + 0.1 * H.diag().mean() * torch.eye(len(H))) * G).sum(1)
    assert_close(curv.example_scores(model, cut(batch, 4), loss)["self_influence"], expected)


@pytest.mark.parametrize("name", ["flattened", "masked"])
def test_self_influence_is_the_diagonal_of_influence_without_the_weight_of_the_length(name):
    (model, batch), loss = tokens(), TOKEN_LOSSES[name]
    lengths = (batch[1] >= 0).sum(1).double()
    expected = curv.influence(model, batch, token_mean, query=batch).diag() * lengths.mean() / lengths
    assert_close(curv.example_scores(model, cut(batch, 4), loss)["self_influence"], expected)


def test_an_optimizer_scales_the_gradient_norm():
    model, batch, loss = classifier()
    optimizer, scale = trained(model, batch, loss)
    found = curv.example_scores(model, batch, loss, optimizer=optimizer)["grad_norm"]
    assert_close(found, (oracle.gradient_matrix(model, batch, loss) * scale).norm(dim=1))


def test_it_runs_in_eval_mode_and_leaves_all_as_found(monkeypatch):
    monkeypatch.setattr(random_state, "has_other_threads", lambda: True)  # no generator can then be rewound
    model = nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 3)).double()
    (_, batch, loss), generator = classifier(), torch.Generator()
    loader = loaders.DataLoader(loaders.TensorDataset(*batch), 4, shuffle=True, generator=generator)
    model[3].eval()
    before = copy.deepcopy(model.state_dict()), torch.get_rng_state(), generator.get_state()
    scores = curv.example_scores(model, loader, loss)
    assert_close((model.state_dict(), torch.get_rng_state(), generator.get_state()), before, rtol=0, atol=0)
    assert [layer.training for layer in model] == [True, True, True, False]
    assert all(parameter.grad is None for parameter in model.parameters())
    assert_alone(scores, model.eval(), batch, loss)


class OwnLoop(loaders.DataLoader):
    def __iter__(self):
        return super().__iter__()


class Wrapper:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        yield from self.loader


def collating(data, change, batch_size=4):
    return loaders.DataLoader(data, batch_size, True, collate_fn=lambda items: loaders.default_collate(change(items)))


def by_input(items):
    return sorted(items, key=lambda item: float(item[0][0]))


SHUFFLING = {
    "wrapped, in order": lambda data: Wrapper(loaders.DataLoader(data, 4)),
    "augmenting": lambda data: (batch for batch in loaders.DataLoader(data, 4) if len(torch.randperm(50))),
    "own collate": lambda data: collating(data, lambda items: [items.pop(0) for _ in list(items)]),
    "sorting one example": lambda data: collating(data, by_input, 1),
    "shuffle": lambda data: loaders.DataLoader(data, 4, shuffle=True),
    "drop_last": lambda data: loaders.DataLoader(data, 5, shuffle=True, drop_last=True),
    "buckets": lambda data: loaders.DataLoader(data, batch_sampler=[[7, 8, 9, 10], [3, 1, 2], [0, 4, 5, 6]]),
    "one rank": lambda data: loaders.DataLoader(data, 4, sampler=loaders.DistributedSampler(data, 1, 0)),
    "in a bar": lambda data: tqdm(loaders.DataLoader(data, 4, shuffle=True), disable=True),
    "own loop, in order": lambda data: OwnLoop(data, 4),
}
REFUSED = {
    "subset": lambda data: loaders.DataLoader(data, 4, sampler=loaders.SubsetRandomSampler(range(9))),
    "weighted": lambda data: loaders.DataLoader(data, 4, sampler=loaders.WeightedRandomSampler([1] * 11, 11)),
    "own loop": lambda data: OwnLoop(data, 4, shuffle=True),
}


@pytest.mark.parametrize("name", SHUFFLING)
def test_scores_come_in_the_datasets_order(name):
    model, batch, loss = classifier()
    loader = SHUFFLING[name](loaders.TensorDataset(*batch))
    assert_alone(curv.example_scores(model, loader, loss, self_influence=False), model, batch, loss)


@pytest.mark.parametrize("name", REFUSED)
def test_an_order_that_cannot_be_traced_is_refused(name):
    model, batch, loss = classifier()
    with pytest.raises(curv.CurvError, match="order"):
        curv.example_scores(model, REFUSED[name](loaders.TensorDataset(*batch)), loss)


UNTRACEABLE = {
    "iterator": lambda data: iter(loaders.DataLoader(data, 4, shuffle=True)),
    "wrapper": lambda data: Wrapper(loaders.DataLoader(data, 4, shuffle=True, drop_last=True)),
    "own permutation": lambda data: (data[index] for _ in "1" for index in torch.randperm(11).split(4)),
    "sorting collate": lambda data: collating(data, by_input),
    "dropping collate": lambda data: collating(data, lambda items: items[:3]),
}


@pytest.mark.parametrize("name", UNTRACEABLE)
def test_an_order_that_no_sampler_shows_is_refused(name):
    model, batch, loss = classifier()
    data = loaders.TensorDataset(*batch)
    with pytest.raises(curv.CurvError, match=r"`data`.* could not be traced"):
        curv.example_scores(model, UNTRACEABLE[name](data), loss)
    with pytest.raises(curv.CurvError, match=r"`query`.* could not be traced"):
        curv.influence(model, batch, loss, query=UNTRACEABLE[name](data))


def test_checkpoints_add_up_print_and_convert():
    model, batch, loss = classifier()
    one = curv.example_scores(model, batch, loss)
    total = sum([one, one, one])
    assert_close(dict(total), {name: 3 * values for name, values in one.items()})
    title, _, header, first, *_ = str(total).splitlines()
    assert "3 checkpoints" in title and header.split()[1::2] == ["loss", "grad_norm", "self_influence"]
    assert first.split()[::2] == [str(int(values.argmax())) for values in total.values()]
    assert "<table>" in total._repr_html_()
    for frame in (total.to_pandas(), pd.DataFrame(total)):
        assert frame["grad_norm"].tolist() == total["grad_norm"].tolist()
    with pytest.raises(curv.CurvError, match="same examples"):
        one + curv.example_scores(model, cut(batch, 4)[0], loss)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"damping": 0}, "positive"),
        ({"damping": -1}, "damping"),
        ({"samples": 0}, "samples"),
        ({"data": []}, "no batch"),
    ],
)
def test_bad_arguments_are_named(options, message):
    model, batch, loss = classifier()
    with pytest.raises(curv.CurvError, match=message):
        curv.example_scores(model, loss=loss, **{"data": batch} | options)
