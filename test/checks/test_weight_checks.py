"""The checks of which weights train, how they start, and whether their updates land."""

import copy
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from followed import followed
from torch import nn

from curv._checks import run_checks
from curv._logs.model_tags import GAINS


def mlp(*widths, activation=nn.ReLU):
    layers = [nn.Linear(first, second) for first, second in pairwise(widths)]
    return nn.Sequential(*[each for layer in layers for each in (layer, activation())][:-1])


def train(forward, optimizer, steps=8, each_step=lambda step: None, loss=F.cross_entropy):
    for step in range(steps):
        each_step(step)
        x = torch.randn(32, 8)
        optimizer.zero_grad()
        loss(forward(x), x[:, :4].argmax(1)).backward()
        optimizer.step()


def adam(*modules, rate=1e-3):
    return torch.optim.Adam([value for module in modules for value in module.parameters()], rate)


def found_in(folder, script):
    return [(found.check, found.layer) for found in run_checks(followed(folder, script)).findings]


class Net(nn.Module):
    def __init__(self, **members):
        super().__init__()
        self.body, self.head = mlp(8, 32, 32), nn.Linear(32, 4)
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x, between=lambda hidden: hidden):
        return self.head(between(self.body(x).relu()))


def in_a_list():
    model = Net(blocks=[nn.Linear(32, 32)])
    train(lambda x: model(x, model.blocks[0]), adam(model))


def plain_tensor():
    model = Net(gain=torch.ones(32, requires_grad=True))
    train(lambda x: model(x) * model.gain.mean(), adam(model))


def forgotten_module():
    encoder, decoder = mlp(8, 32, 32), nn.Linear(32, 4)
    train(lambda x: decoder(encoder(x)), adam(encoder))


def replaced_head():
    optimizer = adam(model := Net())
    model.head = nn.Linear(32, 4)
    train(model, optimizer)


def other_copy():
    model = Net()
    train(copy.deepcopy(model), adam(model))


def trained():
    model = Net()
    for value in [*model.parameters()] * 4:
        value.detach().mul_(1.01)
    return model


def unfrozen_later():
    model = trained()
    model.body.requires_grad_(False)
    train(model, adam(model.head), 12, lambda step: model.body.requires_grad_(step > 3))


@pytest.mark.parametrize(
    ("script", "layer"),
    [
        (in_a_list, "blocks[0]"),
        (plain_tensor, "gain"),
        (forgotten_module, "Linear"),
        (replaced_head, "head"),
        (other_copy, "body.0"),
        (unfrozen_later, "body.0"),
    ],
)
def test_parameters_that_no_optimizer_holds(tmp_path, script, layer):
    assert found_in(tmp_path, script) == [("not-in-optimizer", layer)]


def frozen():
    model = Net()
    model.body.requires_grad_(False)
    train(model, adam(model))


def trained_and_left_out():
    model = trained()
    train(model, adam(model.head))


def loaded_and_left_out():
    model, state = Net(), Net().state_dict()
    heavy_tails = {name: value * torch.randn_like(value) for name, value in state.items()}
    model.load_state_dict(heavy_tails)
    train(model, adam(model.head))


def held_by_a_waiting_optimizer():
    model = Net()
    waiting = adam(model.body)
    train(model, adam(model.head))
    return [waiting]


def updated_by_hand():
    model = Net()
    train(model, adam(model.head), each_step=lambda step: [value.data.mul_(0.99) for value in model.body.parameters()])


def differentiated_by_its_inputs():
    model = Net(points=torch.randn(32, 8, requires_grad=True))
    train(lambda x: model(x.requires_grad_()) + model(model.points), adam(model))


def master_weights_that_wait():
    model = Net()
    optimizer = adam(master := copy.deepcopy(model), rate=0)
    for _ in range(8):
        model(torch.randn(4, 8)).sum().backward()
        for value, kept in zip(model.parameters(), master.parameters(), strict=True):
            kept.grad, value.grad = value.grad, None
        optimizer.step()
        optimizer.zero_grad()


def test_master_weights_are_not_a_stale_copy(tmp_path):
    assert "not-in-optimizer" in run_checks(followed(tmp_path, master_weights_that_wait)).not_checked


def unused_head():
    train(model := Net(spare=nn.Linear(32, 2)), adam(model))


def unused_pooler():
    model = Net()
    body, model.body = model.body, nn.ModuleDict({"layers": model.body, "pooler": nn.Linear(32, 32)})
    train(lambda x: model.head(body(x)), adam(model))


@pytest.mark.parametrize(
    "script",
    [
        frozen,
        trained_and_left_out,
        loaded_and_left_out,
        held_by_a_waiting_optimizer,
        updated_by_hand,
        differentiated_by_its_inputs,
        unused_head,
        unused_pooler,
    ],
)
def test_weights_that_are_meant_to_stay(tmp_path, script):
    assert found_in(tmp_path, script) == []


def test_a_head_whose_term_was_added_as_a_number_gets_no_gradient(tmp_path):
    model = Net(value=nn.Linear(4, 1))

    def loss(output, labels):
        return F.cross_entropy(output, labels) + model.value(output).square().mean().item()

    assert found_in(tmp_path, lambda: train(model, adam(model), loss=loss)) == [("no-gradient", "value")]


def test_an_operation_with_no_slope_is_named(tmp_path):
    model = Net()
    (found,) = run_checks(followed(tmp_path, lambda: train(lambda x: model(x, torch.round), adam(model)))).findings
    assert (found.check, found.layer) == ("no-gradient", "body.2") and "round()" in found.advice


@pytest.mark.parametrize(
    ("between", "words"), [(torch.detach, "outside the loss's graph"), (lambda x: 0 * x, "exactly zero")]
)
def test_a_cut_graph_is_told_from_a_gradient_of_zero(tmp_path, between, words):
    model = Net()
    (found,) = run_checks(followed(tmp_path, lambda: train(lambda x: model(x, between), adam(model)))).findings
    assert found.layer == "body.2" and words in found.evidence


def matrices(model):
    return [layer.weight for layer in model[::2]]


@pytest.mark.parametrize(
    ("change", "layer"),
    [
        (lambda model: [nn.init.normal_(weight) for weight in matrices(model)], "4"),
        (lambda model: [nn.init.normal_(weight, std=0.4) for weight in matrices(model)], "4"),
        (lambda model: nn.init.uniform_(model[2].weight, 0, 2), "2"),
        (lambda model: [nn.init.constant_(value, 0.01) for value in model.parameters()], "0"),
        (lambda model: [nn.init.zeros_(value) for value in model.parameters()], "0"),
        (lambda model: [nn.init.kaiming_normal_(weight) for weight in matrices(model)], None),
        (lambda model: [nn.init.zeros_(value) for value in model[6].parameters()], None),
        (lambda model: [nn.init.normal_(weight, std=0.02) for weight in matrices(model)], None),
    ],
)
def test_initial_weights(tmp_path, change, layer):
    model = mlp(8, 32, 128, 32, 4)
    change(model)
    assert found_in(tmp_path, lambda: train(model, adam(model))) == ([("bad-init", layer)] if layer else [])


def test_a_tied_head_of_unit_variance_is_too_large_even_behind_a_norm(tmp_path):
    model = nn.ModuleDict({"embed": nn.Embedding(4, 64), "body": nn.Sequential(nn.Linear(8, 64), nn.LayerNorm(64))})

    def script():
        train(lambda x: F.linear(model.body(x), model.embed.weight), adam(model))

    assert found_in(tmp_path, script) == [("bad-init", "embed")]


@pytest.mark.parametrize("scale", [1, 30])
def test_a_loss_that_holds_derivatives_does_not_transpose_a_layer(tmp_path, scale):
    model = mlp(1, 64, 1, activation=nn.Tanh)
    model[2].weight.data *= scale

    def script():
        optimizer = adam(model, rate=1e-2)
        for _ in range(60):
            x = torch.randn(16, 1, requires_grad=True)
            (slope,) = torch.autograd.grad((u := model(x)).sum(), x, create_graph=True)
            optimizer.zero_grad()
            (slope + u).square().mean().backward()
            optimizer.step()

    history = followed(tmp_path, script)
    assert {each["layer"]: each["fan_in"] for each in history.details[GAINS]["layers"]} == {"0": 1, "2": 64}
    found = [each.layer for each in run_checks(history).findings if each.check == "bad-init"]
    assert found == ["2"] * (scale > 1)


def test_weights_too_small_to_carry_a_signal(tmp_path):
    model = mlp(8, 32, 32, 32, 32, 4)
    for weight in matrices(model):
        nn.init.normal_(weight, std=0.01)
    assert found_in(tmp_path, lambda: train(model, torch.optim.SGD(model.parameters(), 0.1), 60)) == [("bad-init", "0")]


class Carrying(torch.optim.SGD):
    """Kahan's summation: what rounding drops is added to the next update."""

    @torch.no_grad()
    def step(self):
        for value in self.param_groups[0]["params"]:
            wanted = value.float() + self.state[value].get("rest", 0) - 5e-4 * value.grad.sign()
            self.state[value]["rest"] = wanted - value.copy_(wanted)


@pytest.mark.parametrize(
    ("dtype", "optimizer", "is_found"),
    [
        (torch.bfloat16, lambda values: torch.optim.Adam(values, 5e-4), True),
        (torch.bfloat16, lambda values: torch.optim.Adam(values, 1e-2), False),
        (torch.bfloat16, Carrying, False),
        (torch.float32, lambda values: torch.optim.Adam(values, 5e-4), False),
    ],
)
def test_updates_in_half_precision(tmp_path, dtype, optimizer, is_found):
    model = nn.Sequential(nn.Linear(8, 32), nn.LayerNorm(32), nn.Linear(32, 4)).to(dtype)
    found = found_in(tmp_path, lambda: train(lambda x: model(x.to(dtype)).float(), optimizer(model.parameters()), 50))
    assert [check for check, _ in found] == ["updates-rounded-away"] * is_found
