"""Every `optimizer=` option, on a batch with a token that Adam has never met."""

import copy

import monitored
import pytest
import torch
import torch.nn.functional as F
from operator_cases import cut, expected_matrix
from torch import nn

import curv

pytestmark = pytest.mark.filterwarnings("ignore:.*too young")

NEW_TOKEN = 5


@pytest.fixture
def case():
    """The model, Adam, a batch that has the new token once, and D^-½ by name, read from a real step on a copy."""
    model = nn.Sequential(nn.Embedding(7, 3), nn.Flatten(), nn.Tanh(), nn.Linear(6, 2)).double()
    adam = torch.optim.Adam(model.parameters())
    ids, labels = torch.randint(3, (16, 2)), torch.zeros(16, dtype=torch.long)
    for _ in range(5):
        step(model, adam, ids, labels)
    ids[11, 0] = NEW_TOKEN
    last, following = scales(model, adam), scales(*step(*copy.deepcopy((model, adam)), ids, labels))
    last["0.weight"][NEW_TOKEN] = following["0.weight"][NEW_TOKEN]
    return model, adam, (ids, labels), {name: scale.flatten() for name, scale in last.items()}


def step(model, adam, ids, labels):
    F.cross_entropy(model(ids), labels).backward()
    adam.step()
    adam.zero_grad()
    return model, adam


def scales(model, adam):
    states = {name: adam.state[parameter] for name, parameter in model.named_parameters()}
    moments = {name: state["exp_avg_sq"] / (1 - 0.999 ** state["step"].item()) for name, state in states.items()}
    return {name: (moment.sqrt() + 1e-8).rsqrt() for name, moment in moments.items()}


def scaled_rows(model, batch, scale):
    return {name: rows * scale[name] for name, rows in monitored.gradients(model, batch).items()}


@pytest.mark.parametrize(("micro_batches", "loss_scale"), [(1, 1), (4, 1), (2, 1024)])
def test_the_monitor(case, micro_batches, loss_scale):
    model, adam, batch, scale = case
    expected = monitored.noise_scale(scaled_rows(model, batch, scale))
    scaler = torch.amp.GradScaler("cpu", init_scale=loss_scale)
    with curv.Monitor(model, optimizer=adam, scaler=scaler) as monitor:
        for ids, labels in zip(*(part.chunk(micro_batches) for part in batch), strict=True):
            scaler.scale(F.cross_entropy(model(ids), labels) / micro_batches).backward()
        monitor.step()
    assert monitor.noise_scale.value == pytest.approx(expected, rel=1e-6)


def test_critical_batch(case):
    model, adam, batch, scale = case
    sizes = curv.critical_batch(model, batch, F.cross_entropy, optimizer=adam)
    assert sizes.simple.value == pytest.approx(monitored.noise_scale(scaled_rows(model, batch, scale)), rel=1e-6)


@pytest.mark.parametrize("kind", ["hessian", "ggn", "diag"])
@pytest.mark.parametrize("batch_size", [16, 5])
def test_the_largest_stable_rate(case, kind, batch_size):
    model, adam, batch, scale = case
    divisors = scale["0.weight"].view(7, 3) ** -2
    usual = divisors[[0, 1, 2, NEW_TOKEN]].square().mean().sqrt()
    scale["0.weight"].view(7, 3)[NEW_TOKEN] = divisors[NEW_TOKEN].clamp_min(usual) ** -0.5
    flat = torch.cat([*scale.values()])
    top = torch.linalg.eigvalsh(flat[:, None] * expected_matrix(kind, model, batch, F.cross_entropy) * flat)[-1]
    operator = curv.curvature(model, cut(batch, batch_size), F.cross_entropy, kind=kind, optimizer=adam)
    expected = 2 / (0.1 / 1.9 * top.item())
    assert operator.max_learning_rate() == pytest.approx(expected, rel=1e-6)


def test_with_half_the_tokens_unseen_the_rate_is_near_that_at_which_training_blows_up():
    model, labels_of = (
        nn.Sequential(nn.Embedding(40, 16), nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 8)),
        torch.randint(8, (40,)),
    )

    def draw(size, tokens=40):
        ids = torch.randint(tokens, (size,))
        return ids, labels_of[ids].where(torch.rand(size) < 0.8, torch.randint(8, (size,)))

    adam, sample = torch.optim.Adam(model.parameters(), 3e-3), draw(2048)
    for _ in range(300):
        step(model, adam, *draw(64, tokens=20))
    rate = curv.curvature(model, sample, F.cross_entropy, optimizer=adam).max_learning_rate(batch_size=64)

    def doubles_the_loss(rate):
        (twin, optimizer), limit = copy.deepcopy((model, adam)), 2 * F.cross_entropy(model(sample[0]), sample[1])
        optimizer.param_groups[0]["lr"] = rate
        return any(
            F.cross_entropy(step(twin, optimizer, *draw(64))[0](sample[0]), sample[1]) > limit for _ in range(100)
        )

    assert doubles_the_loss(4 * rate) and not doubles_the_loss(rate / 2)
