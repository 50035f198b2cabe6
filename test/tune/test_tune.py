"""`tune` on small problems: its advice against theory, and what it leaves behind."""

import copy
import itertools
import math
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import curv
from curv._tune import averaged_weights, branch_trainer

MSE = nn.MSELoss()
SCALES = torch.arange(1, 25.0) ** -0.75


@pytest.fixture(autouse=True)
def _steps_take_equally_long(monkeypatch):
    """The sizes that are tried depend on the timings."""
    monkeypatch.setattr(branch_trainer.time, "perf_counter", itertools.count().__next__)


def stream(size, seed=0, noise=0.3):
    generator = torch.Generator().manual_seed(seed)
    while True:
        x = torch.randn(size, 24, generator=generator) * SCALES
        yield x, x.sum(1, True) + noise * torch.randn(size, 1, generator=generator)


def linear():
    model = nn.Linear(24, 1, bias=False)
    nn.init.zeros_(model.weight)
    return model


def tuned(rate=0.3, data=None, loss=MSE, make=torch.optim.SGD, **options):
    model = linear()
    return curv.tune(
        model, data or stream(4), loss, optimizer=make(model.parameters(), rate), **{"steps": 20} | options
    )


def curves(result, size=None):
    size = size or result.own_batch_size
    return {branch.learning_rate: branch.losses for branch in result.branches if branch.batch_size == size}


def simulated(size, rates, steps):
    """The mean excess loss of SGD on `stream` at averaged weights, (steps, rates), over 16 runs in NumPy."""
    scales, generator = SCALES.double().numpy(), np.random.default_rng(0)
    error = average = -np.ones((len(rates), 16, 24))
    losses = []
    for step in range(1, steps + 1):
        x = generator.normal(size=(16, size, 24)) * scales
        residual = np.einsum("rsd,sbd->rsb", error, x) - 0.3 * generator.normal(size=(16, size))
        error = error - rates[:, None, None] * min(step / 10, 1) * 2 / size * np.einsum("rsb,sbd->rsd", residual, x)
        average = average + (error - average) * 8 / (step + 7)
        losses.append(np.square(average * scales).sum(-1).mean(-1))
    return np.array(losses)


def test_advice_agrees_with_a_sweep():
    result, rates = tuned(steps=60, horizon=120), np.geomspace(0.05, 1.6, 11)
    goal = simulated(4, rates, 120)[-1].min()
    reached = {size: simulated(size, rates, 120) <= goal for size in (4, 16, 64)}
    fewest = {size: 1 + there.any(1).argmax() for size, there in reached.items()}
    ratio = fewest[4] / fewest[64]
    assert 0.5 < result.critical.value / ((ratio - 1) / (1 / 4 - ratio / 64)) < 2
    advised = {cost.batch_size: cost.learning_rate for cost in result.sizes}
    for size in (4, 16):
        assert 0.5 < advised[size] / rates[reached[size][fewest[size] - 1]].mean() < 2


def test_a_best_rate_just_under_divergence_is_found():
    """The mean dynamics diverge from a rate of 1, and are quickest just below it."""
    result = tuned(0.6, stream(64), steps=40)
    assert next(cost.learning_rate for cost in result.sizes if cost.batch_size == 64) == pytest.approx(0.6 * 2**0.5)


def test_a_rate_that_arrives_during_its_warm_up_and_then_diverges_is_not_advised():
    x = torch.ones(1, 24) / 24**0.5  # one curvature, for which SGD diverges from a rate of 1

    def noisy():
        generator = torch.Generator().manual_seed(0)
        while True:
            yield x.expand(4, -1), 1 + torch.randn(4, 1, generator=generator)

    assert tuned(0.3, noisy(), steps=40).learning_rate < 1


@pytest.mark.parametrize("factor", [1 / 32, 32])
def test_a_rate_far_off_finds_the_same(factor):
    near, far = tuned(0.3), tuned(0.3 * factor)
    assert far.level == near.level
    assert far.sizes == near.sizes
    assert any(branch.diverged for branch in far.branches)


def test_the_horizon_scales_the_critical_size_and_widens_its_interval():
    short, long = tuned(horizon=20), tuned(horizon=2000)
    assert long.critical.value / short.critical.value == pytest.approx(10, rel=0.3)
    assert long.critical.low / long.critical.value < short.critical.low / short.critical.value / 1.3
    assert "only 4 has been checked" in " ".join(long.notes)
    assert next(cost.steps for cost in long.sizes if cost.batch_size == 4) == pytest.approx(2000)


def test_a_branch_is_plain_training_evaluated_at_the_average():
    model, batches = linear(), list(itertools.islice(stream(4), 400))
    result = curv.tune(model, batches, MSE, optimizer=torch.optim.Adam(model.parameters(), 0.1), steps=20, clip=0.5)
    model, path = model.double(), []
    optimizer = torch.optim.Adam(model.parameters())
    for step, (x, y) in enumerate(batches[20:40], 1):
        optimizer.param_groups[0]["lr"] = 0.1 * min(step / 10, 1)
        optimizer.zero_grad()
        MSE(model(x.double()), y.double()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        path.append(model.weight.detach().clone())
    shares = torch.tensor([math.comb(step + averaged_weights.AVERAGING - 1, step) for step in range(20)]).double()
    average = (torch.cat(path) * shares[:, None]).sum(0) / shares.sum()
    x, y = (torch.cat(part).double() for part in zip(*batches[:20], strict=True))
    assert curves(result)[0.1][-1] == pytest.approx(float(MSE(x @ average, y[:, 0])), rel=1e-4)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_accumulating_equals_joining(reduction):
    def step(batch):
        return nn.functional.mse_loss(model(batch["x"]).sum(1), batch["y"], reduction=reduction)

    def padded(widths):
        for (x, y), width in zip(itertools.islice(stream(4), 8), itertools.cycle(widths), strict=False):
            yield {"x": nn.functional.pad(x[:, None], (0, 0, 0, width)), "y": y}

    model = linear()
    options = {"optimizer": torch.optim.SGD(model.parameters(), 0.05), "training_step": step, "steps": 20}
    whole, parts = (curv.tune(model, padded(widths), batch_size=8, **options) for widths in ([0], [0, 1, 2]))
    assert curves(parts)[0.05] == pytest.approx(curves(whole)[0.05], rel=1e-4)
    assert {cost.passes for cost in whole.sizes} == {1}
    assert parts.sizes[-1].passes > 1
    assert "accumulated" in " ".join(parts.notes)
    assert "not the same" not in " ".join(parts.notes)


def test_memory_makes_it_accumulate_and_say_what_that_changes():
    model = nn.Sequential(nn.Linear(24, 32), nn.BatchNorm1d(32), nn.Linear(32, 1))
    options = {"optimizer": torch.optim.SGD(model.parameters(), 0.05), "steps": 20}
    with pytest.raises(curv.CurvError, match=r"copies of the weights.*offload=True"):
        curv.tune(model, stream(8), MSE, memory_limit=10_000, **options)
    result = curv.tune(model, list(itertools.islice(stream(8), 4)), MSE, memory_limit=40_000, **options)
    assert result.sizes[-1].passes > 1
    assert "BatchNorm sees one pass at a time" in " ".join(result.notes)


def test_running_out_of_memory_halves_the_pass():
    def loss(output, y):
        if len(y) > 8 and output.requires_grad:
            raise torch.OutOfMemoryError
        return MSE(output, y)

    assert next(cost.passes for cost in tuned(loss=loss).sizes if cost.batch_size == 16) == 2


def test_a_loss_that_takes_derivatives_on_batches_that_cannot_be_cut():
    def step(batch):
        x = batch["time first"].T.requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return MSE(model(x), batch["y"]) + 1e-3 * (slope - 1).square().mean()

    model = linear()
    data = ({"y": y, "time first": x.T} for x, y in stream(4))
    result = curv.tune(model, data, training_step=step, optimizer=torch.optim.SGD(model.parameters(), 0.3), steps=20)
    assert [(cost.batch_size, cost.passes) for cost in result.sizes][:2] == [(4, 1), (16, 4)]


@pytest.mark.parametrize("make", [torch.optim.Adagrad, lambda p, lr: torch.optim.LBFGS(p, lr, max_iter=1)])
def test_unusual_optimizers(make):
    result = tuned(make=make)
    assert result.level < result.branches[0].losses[0] / 2


def test_groups_of_several_optimizers_keep_their_proportion():
    model, seen = nn.Sequential(nn.Linear(24, 4), nn.Linear(4, 1)), []
    first, second = torch.optim.SGD(model[0].parameters(), 0.1), torch.optim.Adam(model[1].parameters(), 0.01)
    second.register_step_post_hook(lambda *_: seen.append(second.param_groups[0]["lr"] / first.param_groups[0]["lr"]))
    torch.optim.lr_scheduler.LambdaLR(first, lambda step: step / 100)  # it starts at zero
    torch.optim.lr_scheduler.LambdaLR(second, lambda step: step / 100)
    assert curv.tune(model, stream(4), MSE, optimizer=[first, second], steps=20).own_learning_rate == 0.1
    assert (min(seen), max(seen)) == pytest.approx((0.1, 0.1))


@pytest.mark.parametrize("once", [False, True])
def test_tiny_data_is_repeated_and_caps_the_size(once):
    batches = list(itertools.islice(stream(4), 6))
    result = tuned(data=iter(batches) if once else batches, steps=40)
    assert max(branch.batch_size for branch in result.branches) <= 24
    assert "ends after 24 examples" in " ".join(result.notes)
    assert "training loss" in " ".join(result.notes)


def test_no_progress_gives_no_advice():
    result = tuned(data=((x, 0 * y) for x, y in stream(4)))
    assert math.isnan(result.learning_rate)
    assert str(result).startswith("No advice: no rate lowered the loss")


@pytest.mark.parametrize("failure", [None, KeyboardInterrupt, ZeroDivisionError])
def test_everything_is_left_as_found(failure):
    model = nn.Sequential(nn.Linear(24, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 1))
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    x, y = next(stream(400))
    loader = DataLoader(TensorDataset(x, y), 8, shuffle=True, generator=torch.Generator())
    MSE(model(x), y).backward()
    optimizer.step()
    calls = itertools.count()

    def loss(output, y):
        random.random(), np.random.rand()
        if failure and next(calls) > 60 and not output.requires_grad:  # while the weights are the averaged ones
            raise failure
        return MSE(output, y)

    def state():
        grads = [parameter.grad for parameter in model.parameters()]
        generators = (
            torch.get_rng_state(),
            loader.generator.get_state(),
            random.getstate()[1],
            np.random.get_state()[1:],
        )
        return copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"], grads, generators])

    before, groups, described = state(), optimizer.param_groups, repr(optimizer)
    if failure:
        with pytest.raises(failure):
            curv.tune(model, loader, loss, optimizer=optimizer, steps=20)
    else:
        curv.tune(model, loader, loss, optimizer=optimizer, steps=20, offload=True)
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert optimizer.param_groups is groups
    assert repr(optimizer) == described


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"steps": 5}, "`steps` must be an integer of at least 20"),
        ({"horizon": 10}, "`horizon`"),
        ({"clip": -1}, "`clip`"),
        ({"seconds": "ten"}, "`seconds`"),
        ({"rate": 0.0}, "positive `lr`"),
        ({"make": lambda *_: None}, "Pass `optimizer=`"),
        ({"make": lambda *_: torch.optim.SGD}, "must be a torch optimizer"),
        ({"make": lambda *_: torch.optim.SGD(linear().parameters(), 0.1)}, "none of this model's"),
        ({"data": iter([])}, "no batch"),
        ({"loss": lambda output, y: MSE(output, y) / 0}, "before any training"),
    ],
)
def test_bad_input(options, words):
    with pytest.raises(curv.CurvError, match=words):
        tuned(**options)
