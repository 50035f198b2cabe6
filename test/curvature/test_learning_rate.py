"""`max_learning_rate`, by running each optimizer just under and just over it on a quadratic."""

import copy

import pytest
import torch
from torch import nn, optim

import curv

pytestmark = pytest.mark.filterwarnings("ignore:.*too young")


def groups(model):
    return [{"params": [model.weight], "lr": 0.002}, {"params": [model.bias], "lr": 0.01, "momentum": 0.3}]


OPTIMIZERS = {
    "sgd": lambda m: optim.SGD(m.parameters()),
    "momentum": lambda m: optim.SGD(m.parameters(), momentum=0.8),
    "nesterov": lambda m: optim.SGD(m.parameters(), momentum=0.8, nesterov=True),
    "dampening and decay": lambda m: optim.SGD(m.parameters(), momentum=0.6, dampening=0.3, weight_decay=2),
    "groups": lambda m: optim.SGD(groups(m), momentum=0.8),
    "weight only": lambda m: optim.SGD([m.weight]),
    "adam": lambda m: optim.Adam(m.parameters(), betas=(0.7, 0.99)),
    "adam with decay": lambda m: optim.Adam(m.parameters(), betas=(0.7, 0.99), weight_decay=2),
    "adamw": lambda m: optim.AdamW(m.parameters(), betas=(0.7, 0.99), weight_decay=0.5),
    "rmsprop": lambda m: optim.RMSprop(m.parameters(), momentum=0.5),
}


def distance_after(model, optimizer, batch, loss, rate):
    """From the minimum at zero, in units of the distance at the start."""
    model, optimizer = copy.deepcopy((model, optimizer))
    fastest = max(group["lr"] for group in optimizer.param_groups)
    for group in optimizer.param_groups:
        group["lr"] *= rate / fastest
        if "betas" in group:  # hold D fixed
            group["betas"] = group["betas"][0], 1 - 1e-15
        group["alpha"] = 1.0
    for state in optimizer.state.values():
        if "exp_avg_sq" in state:
            state["exp_avg_sq"] /= 1 - 0.99 ** state["step"].item()
            state["step"] += 1e18
    moved = [p for group in optimizer.param_groups for p in group["params"]]
    start = nn.utils.parameters_to_vector(moved).norm().item()
    for _ in range(250):
        optimizer.zero_grad()
        loss(model(batch[0]), batch[1]).backward()
        optimizer.step()
        if (distance := nn.utils.parameters_to_vector(moved).norm().item() / start) > 100:
            break
    return distance


@pytest.mark.parametrize(
    ("name", "reduction"), [*((name, "mean") for name in OPTIMIZERS), ("sgd", "sum"), ("adam", "sum")]
)
def test_training_converges_just_under_it_and_diverges_just_over(name, reduction):
    model, loss = nn.Linear(3, 1).double(), nn.MSELoss(reduction=reduction)
    batch = torch.randn(12, 3).double() + 0.5, torch.zeros(12, 1).double()
    if name == "weight only":
        nn.init.zeros_(model.bias)
    optimizer = OPTIMIZERS[name](model)
    loss(model(batch[0]), batch[1]).backward()
    optimizer.step()
    rate = curv.curvature(model, batch, loss, kind="hessian", optimizer=optimizer).max_learning_rate()
    assert distance_after(model, optimizer, batch, loss, 0.98 * rate) < 0.1
    assert distance_after(model, optimizer, batch, loss, 1.02 * rate) > 100


def quadratic():
    return nn.Linear(3, 1).double(), (torch.randn(12, 3).double() + 0.5, torch.zeros(12, 1).double()), nn.MSELoss()


def stepped(model, batch, loss, optimizer, steps=1):
    for _ in range(steps):
        optimizer.zero_grad()
        loss(model(batch[0]), batch[1]).backward()
        optimizer.step()
    return optimizer


def rate_of(problem, optimizer, **options):
    return curv.curvature(*problem, **{"kind": "hessian", **options}, optimizer=optimizer).max_learning_rate()


@pytest.mark.parametrize("build", [optim.SGD, optim.Adam, optim.AdamW])
def test_maximizing_the_negative_loss_is_stable_up_to_the_same_rate(build):
    model, batch, loss = quadratic()

    def reward(output, targets):
        return -loss(output, targets)

    optimizer = stepped(model, batch, reward, build(model.parameters(), weight_decay=0.5, maximize=True))
    rate = rate_of((model, batch, reward), optimizer)
    if build is optim.SGD:
        assert distance_after(model, optimizer, batch, reward, 0.98 * rate) < 0.1
        assert distance_after(model, optimizer, batch, reward, 1.02 * rate) > 100
    with pytest.raises(curv.CurvError, match="has no maximum"):
        rate_of((model, batch, loss), optimizer, kind="ggn")
    optimizer.param_groups[0]["maximize"] = False
    assert rate == pytest.approx(rate_of((model, batch, loss), optimizer))


def test_groups_that_pull_in_both_directions_need_params():
    model, _, _ = problem = quadratic()
    optimizer = optim.SGD([{"params": [model.weight], "maximize": True}, {"params": [model.bias]}])
    with pytest.raises(curv.CurvError, match="Choose one side"):
        rate_of(problem, optimizer)
    assert rate_of(problem, optimizer, params="bias") == pytest.approx(1)


def test_with_params_the_rate_is_that_of_a_chosen_group():
    model, (x, _), _ = problem = quadratic()
    top = torch.linalg.eigvalsh(2 * x.T @ x / len(x))[-1].item()
    assert rate_of(problem, optim.SGD(groups(model), momentum=0.8), params="weight") == pytest.approx(2 * 1.8 / top)


def test_adamw_decouples_its_decay_although_old_versions_do_not_say_so():
    model, _, _ = problem = quadratic()
    adamw = stepped(*problem, OPTIMIZERS["adamw"](model))
    expected = rate_of(problem, adamw)
    adamw.param_groups[0].pop("decoupled_weight_decay", None)
    assert rate_of(problem, adamw) == expected


@pytest.mark.filterwarnings("error")
def test_a_young_adam_is_warned_of():
    model, _, _ = problem = quadratic()
    adam = stepped(*problem, optim.Adam(model.parameters()), steps=12)
    with pytest.warns(UserWarning, match="too young to trust, after 12 steps"):
        rate_of(problem, adam)
    rate_of(problem, stepped(*problem, adam, steps=88))
    rate_of(problem, stepped(*problem, optim.SGD(model.parameters(), momentum=0.9)))


def test_an_optimizer_without_a_preconditioner_yet_or_of_unknown_kind_is_refused():
    model, batch = nn.Linear(3, 1), (torch.randn(4, 3), torch.randn(4, 1))
    for optimizer, message in ((optim.Adam, "no step yet"), (optim.Adagrad, "Adagrad")):
        with pytest.raises(curv.CurvError, match=message):
            curv.curvature(model, batch, nn.MSELoss(), optimizer=optimizer(model.parameters()))


def test_another_models_optimizer_is_refused():
    batch, optimizer = (torch.randn(4, 3), torch.randn(4, 1)), optim.SGD(nn.Linear(3, 1).parameters())
    with pytest.raises(curv.CurvError, match="holds none"):
        curv.curvature(nn.Linear(3, 1), batch, nn.MSELoss(), optimizer=optimizer)
